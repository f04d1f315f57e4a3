// What the matcher sees of the runtime. The two are built by different compilers, each with its own
// C++ library, so only plain data and virtual calls cross between them, and no exception does.
#pragma once

#include <atomic>
#include <cmath>
#include <utility>

#include "small_vector.h"

typedef struct _object PyObject;

namespace eagerbackend {

// An owning pointer to a `T` that counts its own `references`.
template <typename T>
class Ref {
 public:
  Ref() = default;
  Ref(T* target) : target_(target) {
    if (target_) target_->references.fetch_add(1, std::memory_order_relaxed);
  }
  Ref(const Ref& other) : Ref(other.target_) {}
  Ref(Ref&& other) noexcept : target_(std::exchange(other.target_, nullptr)) {}
  Ref& operator=(Ref other) noexcept { return std::swap(target_, other.target_), *this; }
  ~Ref() {
    if (target_ && target_->references.fetch_sub(1, std::memory_order_acq_rel) == 1) end(target_);
  }
  T* get() const { return target_; }
  T* operator->() const { return target_; }
  explicit operator bool() const { return target_ != nullptr; }

 private:
  T* target_ = nullptr;
};

class Arena;
class Stream;
struct Recipe;
struct Segment;

// Memory from elsewhere has an `owner` and its `free`. If it is counted, it has an `arena` too.
struct Buffer {
  std::atomic<int> references;
  char* address;
  int64_t capacity;
  Arena* arena;
  void* owner;
  void (*free)(void*);
};

// Never freed, like the package's devices.
struct Device {
  PyObject* object;
  bool is_host;
  int64_t largest_buffer;
  Stream* stream = nullptr;  // once Python has started it
  // The bytes of all results of its pending ops, and how many more bytes may come into use before
  // `_runtime/room.py` has to look at its memory again.
  int64_t promised = 0, credit = 0;
  std::atomic<int64_t> live = 0;  // the bytes of all its tensors, whether they have memory or not
};

// A segment that uses a cell, and the cell's number there.
struct Use {
  Segment* segment = nullptr;
  int64_t slot = 0;
};

// The state of one storage. `_runtime/storage.py` has the rules.
struct Cell {
  Device* device;
  int64_t nbytes;
  std::atomic<bool> is_alive;  // a tensor can still see it
  bool attached = false;       // the storage points at current data on the host
  bool is_counted = false;     // by the queue, as memory in use
  int pins = 0;                // how many native ops are using the host's data now
  std::atomic<int> references = 0;
  Ref<Buffer> buffer;
  Use writer;
  SmallVector<Use, 1> readers;
  PyObject* loans = nullptr;  // a list of who else may touch the host's data at any moment
  PyObject* error = nullptr;  // see `_runtime/failures.py`
  Device* first_device = nullptr;
  int64_t first_bytes = 0;  // its part of that device's `live`
  std::atomic<bool> is_unchanged = false, has_copies = false;  // see `runtime/kept_copies.h`
  bool is_as_checked = false;  // no write has been recorded, nor was it attached: `matcher/bounds.h`

  void die() {
    if (is_alive.exchange(false)) first_device->live -= first_bytes;
  }
};

// A scalar argument. A bool is an integer, as in Python.
struct Number {
  enum Kind { kBool, kInteger, kFloat } kind;
  int64_t whole;
  double real;

  static Number of(int64_t value) { return {kInteger, value, static_cast<double>(value)}; }
  static Number of(bool value) { return {kBool, value, static_cast<double>(value)}; }
  static Number of(double value) {
    return {kFloat, std::fabs(value) < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN, value};
  }
};

// What a recorded op is called with.
struct Arguments {
  std::span<Cell* const> cells;
  std::span<const int64_t> inputs;
  std::span<const Number> scalars;
};

// Torch's own kernel for an op. It needs no GIL, and gives false if it fails.
struct LibraryCall {
  virtual ~LibraryCall() = default;
  virtual bool run(const Arguments& given) const noexcept = 0;
};

// What the matcher does for the runtime, once it is loaded. Each gives null if it has none.
struct Matcher {
  virtual Cell* cell_in(PyObject* storage) noexcept = 0;
  virtual LibraryCall* new_library_call(PyObject* recipe) noexcept = 0;
};

struct Runtime {
  // These need no GIL. They give false if memory is short, or the device has failed.
  virtual void end(Buffer* buffer) noexcept = 0;
  virtual void end(Cell* cell) noexcept = 0;
  virtual bool allocate(Cell& cell) noexcept = 0;
  virtual bool fill(Cell& cell, const void* values) noexcept = 0;
  virtual bool read(const Cell& cell, int64_t offset, void* target, int64_t nbytes) noexcept = 0;
  virtual void adopt(Cell& cell, void* address, int64_t nbytes, void* owner,
                     void (*free)(void*)) noexcept = 0;

  virtual void connect(Matcher* matcher) noexcept = 0;
  virtual Cell* new_cell(Device* device, int64_t nbytes, bool is_alive) noexcept = 0;
  virtual bool is_running(const Segment& segment) noexcept = 0;
  // The op's segment if the queue is over a budget now, and otherwise null.
  virtual Segment* append(Device* device, const Recipe& recipe,
                          const Arguments& given) noexcept = 0;
  // Runs a segment, unless that takes Python.
  virtual bool run_known(Segment& segment, PyObject* reason) noexcept = 0;

  // These give null with Python's error set, if they fail.
  virtual const Recipe* recipe_of(PyObject* recipe) noexcept = 0;
  virtual PyObject* object_of(Segment& segment) noexcept = 0;
};

inline Runtime* runtime;
inline void end(Buffer* buffer) { runtime->end(buffer); }
inline void end(Cell* cell) { runtime->end(cell); }

}  // namespace eagerbackend
