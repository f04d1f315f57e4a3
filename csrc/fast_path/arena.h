// Memory for results. Any thread may take and free it, without the GIL.
#pragma once

#include <atomic>
#include <mutex>
#include <set>

#include "python.h"

namespace eagerbackend {

// An owning pointer to a `T` that counts its own `references`, and has an `end`.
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
    if (target_ && target_->references.fetch_sub(1, std::memory_order_acq_rel) == 1) target_->end();
  }
  T* get() const { return target_; }
  T* operator->() const { return target_; }
  explicit operator bool() const { return target_ != nullptr; }

 private:
  T* target_ = nullptr;
};

class Arena;

// Memory from elsewhere has an `owner` and its `free`. If it is counted, it has an `arena` too.
struct Buffer {
  std::atomic<int> references;
  char* address;
  int64_t capacity;
  Arena* arena;
  void* owner;
  void (*free)(void*);

  py::handle python_owner() const { return free == &release_anywhere ? (PyObject*)owner : nullptr; }
  inline void end();
};

// Buffers are cut from chunks by best fit and joined again, so that sizes that keep changing reuse
// the same memory.
class Arena {
 public:
  explicit Arena(int64_t idle_limit) : idle_limit_(idle_limit) {}
  virtual ~Arena() = default;

  Ref<Buffer> allocate(int64_t nbytes) {
    if (nbytes > kMostBytes) throw std::bad_alloc();
    std::lock_guard lock(mutex);
    Buffer* buffer = take(nbytes);
    return count(buffer->capacity), buffer;
  }

  Ref<Buffer> adopt(void* address, int64_t nbytes, void* owner, void (*free)(void*)) {
    std::lock_guard lock(mutex);
    return count(nbytes), new Buffer{0, static_cast<char*>(address), nbytes, this, owner, free};
  }

  Ref<Buffer> adopt(const c10::Storage& storage) {
    c10::DataPtr& memory = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
    const auto free = memory.get_deleter();
    return adopt(memory.get(), storage.nbytes(), memory.release_context(), free);
  }

  void give_back(Buffer* buffer) {
    std::lock_guard lock(mutex);
    allocated_ -= buffer->capacity;
    if (!buffer->free) put(buffer);
  }

  py::tuple usage() const { return py::make_tuple(allocated_, peak_, idle()); }
  void reset_peak() { peak_ = allocated_; }

  virtual void free_idle() {
    std::lock_guard lock(mutex);
    trim(0);
  }

  static inline std::mutex mutex;

 protected:
  static constexpr int64_t kLine = 64, kHugePage = 2 << 20;

  // A stretch of a chunk. Of a free one, about `resident` bytes have pages, mostly at its start.
  struct Block {
    char* address;
    int64_t size, resident = 0;
    Block *before = nullptr, *after = nullptr;
    bool is_free = true;
  };
  struct BySize {
    bool operator()(const Block* a, const Block* b) const {
      return std::tie(a->size, a->address) < std::tie(b->size, b->address);
    }
  };

  static int64_t round_up(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

  virtual Buffer* take(int64_t nbytes) = 0;
  virtual Block* new_chunk(int64_t least) = 0;
  virtual void trim(int64_t keep) = 0;  // gives memory back, until `idle_` is no more
  virtual int64_t idle() const { return idle_; }

  virtual void put(Buffer* buffer) {
    Block* block = static_cast<Block*>(buffer->owner);
    delete buffer;
    block->is_free = true, block->resident = block->size;
    used_ -= block->size, idle_ += block->size;
    if (block->after && block->after->is_free) free_.erase(block->after), join(block);
    if (block->before && block->before->is_free) free_.erase(block = block->before), join(block);
    free_.insert(block);
    trim(idle_limit_);
  }

  // A buffer of `nbytes` that takes up `size`.
  Buffer* cut(int64_t nbytes, int64_t size) {
    Block wanted{nullptr, size};
    const auto found = free_.lower_bound(&wanted);
    Block* block = found == free_.end() ? new_chunk(size) : free_.extract(found).value();
    const int64_t reused = std::min(block->resident, size);
    if (block->size > size) {
      auto* rest = new Block{block->address + size, block->size - size, block->resident - reused,
                             block, block->after};
      if (rest->after) rest->after->before = rest;
      free_.insert(block->after = rest);
    }
    block->size = size, block->is_free = false;
    idle_ -= reused, used_ += size;
    return new Buffer{0, block->address, round_up(nbytes, kLine), this, block};
  }

  int64_t used_ = 0, idle_ = 0;  // of the chunks
  std::set<Block*, BySize> free_;

 private:
  static constexpr int64_t kMostBytes = int64_t{1} << 56;

  void count(int64_t nbytes) { peak_ = std::max(peak_, allocated_ += nbytes); }

  static void join(Block* block) {
    const std::unique_ptr<Block> next(block->after);
    block->size += next->size, block->resident += next->resident, block->after = next->after;
    if (block->after) block->after->before = block;
  }

  const int64_t idle_limit_;
  int64_t allocated_ = 0, peak_ = 0;
};

inline void Buffer::end() {
  if (free == nullptr) return arena->give_back(this);
  if (arena) arena->give_back(this);
  if (owner) free(owner);
  delete this;
}

}  // namespace eagerbackend
