// The arena of a host device. Small buffers are kept in lists by size.
#pragma once

#include <sys/mman.h>

#include "arena.h"

namespace eagerbackend {

class HostArena final : public Arena {
 public:
  using Arena::Arena;

  void free_idle() override {
    std::lock_guard lock(mutex);
    for (std::vector<Buffer*>& list : small_) {
      for (Buffer* buffer : std::exchange(list, {})) std::free(buffer);
    }
    small_idle_ = 0, most_used_ = used_;
    trim(0);
  }

 private:
  static constexpr int64_t kTiny = 32, kSmall = 4096, kMostSmallIdle = 4 << 20;
  static constexpr int64_t kPage = 4096, kChunk = 1 << 30;

  Buffer* take(int64_t nbytes) override {
    return nbytes <= kSmall ? take_small(nbytes) : take_large(nbytes);
  }
  void put(Buffer* buffer) override { buffer->owner ? Arena::put(buffer) : free_small(buffer); }
  int64_t idle() const override { return idle_ + small_idle_; }

  // A buffer and its memory are one allocation. Aligning the smallest would double them.
  Buffer* take_small(int64_t nbytes) {
    const int64_t capacity = nbytes <= kTiny ? kTiny : round_up(nbytes, kLine);
    if (std::vector<Buffer*>& list = small_[capacity / kLine]; !list.empty()) {
      Buffer* buffer = list.back();
      return list.pop_back(), small_idle_ -= capacity, buffer;
    }
    const int64_t header = capacity == kTiny ? sizeof(Buffer) : kLine;
    void* memory = capacity == kTiny ? std::malloc(header + capacity)
                                     : std::aligned_alloc(kLine, header + capacity);
    if (memory == nullptr) throw std::bad_alloc();
    return new (memory) Buffer{0, static_cast<char*>(memory) + header, capacity, this};
  }

  void free_small(Buffer* buffer) {
    if (small_idle_ > kMostSmallIdle) return std::free(buffer);
    small_idle_ += buffer->capacity;
    small_[buffer->capacity / kLine].push_back(buffer);
  }

  Buffer* take_large(int64_t nbytes) {
    // Equally aligned operands would all compete for the same cache sets.
    const int64_t size =
        nbytes < 16 * kPage ? round_up(nbytes, kLine) : round_up(nbytes, kPage) + 4352;
    const int64_t footprint = used_ + idle_;
    Buffer* buffer = cut(nbytes, size);
    most_used_ = std::max(most_used_, used_);
    // Gaps that are too small must not push the footprint far past the most ever in use.
    if (used_ + idle_ > footprint) trim(most_used_ + most_used_ / 8 + (16 << 20) - used_);
    return buffer;
  }

  Block* new_chunk(int64_t least) override {
    for (int64_t size : {std::max(least, kChunk), least, least}) {
      size = round_up(size, kHugePage);
      void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (start != MAP_FAILED) {
        madvise(start, size, MADV_HUGEPAGE);
        return new Block{static_cast<char*>(start), size};
      }
      if (size < kChunk || least >= kChunk) trim(0);
    }
    throw std::bad_alloc();
  }

  // Gives the pages of free blocks back to the system, smallest first.
  void trim(int64_t keep) override {
    for (auto place = free_.begin(); place != free_.end() && (idle_ > keep || keep == 0);) {
      Block* block = *place++;
      const int64_t resident = std::exchange(block->resident, 0);
      idle_ -= resident;
      if (!block->before && !block->after) {
        munmap(block->address, block->size);
        free_.erase(block), delete block;
      } else if (resident > 0) {
        const int64_t start = reinterpret_cast<int64_t>(block->address);
        const int64_t first = round_up(start, kPage), end = (start + block->size) / kPage * kPage;
        if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
      }
    }
  }

  int64_t small_idle_ = 0, most_used_ = 0;
  std::vector<Buffer*> small_[kSmall / kLine + 1];
};

}  // namespace eagerbackend
