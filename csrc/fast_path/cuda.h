// Launches and memory on a CUDA device, through the addresses of `_devices/cuda_stream.py`.
#pragma once

#include "arena.h"

namespace eagerbackend {

struct CudaDriver {
  int (*launch_kernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                       void*, void**, void**);
  int (*push)(void*), (*pop)(void**), (*allocate)(char**, size_t), (*free)(char*);
  void *context, *stream;
  int* failure;  // once it is set, Python takes all launches, and reports it

  static CudaDriver* from(py::handle addresses) {
    const std::vector<int64_t> words = integers(addresses);
    TORCH_INTERNAL_ASSERT(words.size() * sizeof(int64_t) == sizeof(CudaDriver));
    return static_cast<CudaDriver*>(std::memcpy(new CudaDriver, words.data(), sizeof(CudaDriver)));
  }

  // Makes its context current for a while. With no driver, it does nothing.
  class Current {
   public:
    explicit Current(const CudaDriver* driver)
        : driver_(driver && driver->push(driver->context) == 0 ? driver : nullptr) {}
    Current(const Current&) = delete;
    ~Current() {
      if (void* popped; driver_) driver_->pop(&popped);
    }

   private:
    const CudaDriver* driver_;
  };
};

// An `Entry` of `_devices/cuda_stream.py`.
class CudaKernel {
 public:
  explicit CudaKernel(py::handle entry)
      : function_(reinterpret_cast<void*>(integer(entry.attr("function")))),
        threads_(integer(entry.attr("threads"))),
        workgroup_bytes_(integer(entry.attr("workgroup_bytes"))) {}

  // The schedule is that of `GpuDevice._schedule`.
  void start(const CudaDriver& driver, std::span<int64_t> block) const {
    size_t size = block.size_bytes();
    void* extra[] = {(void*)1, block.data(), (void*)2, &size, nullptr};
    const int64_t total = block[1], most = block[3];
    for (int64_t first = 0; first < total; first += most) {
      const int64_t count = std::min(most, total - first);
      block[0] = first, block[1] = first + count;
      const int status = driver.launch_kernel(
          function_, std::min(count, kGridWidth), (count + kGridWidth - 1) / kGridWidth, 1,
          threads_, 1, 1, workgroup_bytes_, driver.stream, nullptr, extra);
      if (status != 0) throw *driver.failure = status, std::runtime_error("a launch failed");
    }
  }

 private:
  static constexpr int64_t kGridWidth = 32768;
  void* function_;
  unsigned threads_, workgroup_bytes_;
};

// The stream's order lets a buffer be used again at once. Only whole chunks can be given back, and
// the driver waits for the GPU before it frees one.
class CudaArena final : public Arena {
 public:
  CudaArena(int64_t idle_limit, const CudaDriver& driver) : Arena(idle_limit), driver_(driver) {}

 private:
  static constexpr int64_t kAlignment = 256, kChunk = 32 << 20;

  Buffer* take(int64_t nbytes) override {
    return cut(nbytes, round_up(std::max<int64_t>(nbytes, 1), kAlignment));
  }

  Block* new_chunk(int64_t least) override {
    CudaDriver::Current current(&driver_);
    for (int64_t size : {std::max(least, kChunk), least}) {
      size = round_up(size, kHugePage);
      if (char* start; driver_.allocate(&start, size) == 0) {
        return idle_ += size, new Block{start, size, size};
      }
      trim(0);
    }
    throw std::bad_alloc();
  }

  void trim(int64_t keep) override {
    for (auto place = free_.begin(); place != free_.end() && idle_ > keep;) {
      Block* block = *place++;
      if (block->before || block->after) continue;
      CudaDriver::Current current(&driver_);
      driver_.free(block->address);
      idle_ -= block->size;
      free_.erase(block), delete block;
    }
  }

  const CudaDriver& driver_;
};

}  // namespace eagerbackend
