// What every kind of device does: it holds memory, copies, and starts kernels.
#pragma once

#include <stdexcept>

#include "arena.h"

namespace eagerbackend {

// Python sees the package's error of this name. A lack of memory is `std::bad_alloc`.
struct DeviceError : std::runtime_error {
  using runtime_error::runtime_error;
};

// A loaded kernel. Each stream has its own kind.
struct Code {
  virtual ~Code() = default;
};

// The whole of a buffer that a launch uses. It has at least one byte.
struct Extent {
  char* address;
  int64_t nbytes;
  bool is_written;
};

// Work takes effect in the order in which it is given, so a buffer can be freed and handed out
// again as soon as its last use has been given. Any thread may call, with or without the GIL, so
// a stream never takes the GIL. Streams are never freed.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual Arena& arena() = 0;

  // The host's memory is free again when these return.
  virtual void upload(char* target, const void* source, int64_t nbytes) = 0;
  virtual void download(void* target, const char* source, int64_t nbytes) = 0;

  // Takes the memory that this thread's launches need beside their buffers.
  virtual void prepare(int threads) {}
  // `block` is the parameter block of `_core/kernel.py`, and may be overwritten.
  virtual void launch(const std::shared_ptr<Code>& code, std::span<int64_t> block,
                      std::span<const Extent> buffers) = 0;
  // After the last launch of a program.
  virtual void submit() {}
  // Until all work has run.
  virtual void wait() {}
};

}  // namespace eagerbackend
