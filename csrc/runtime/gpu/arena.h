// A GPU's memory, which its driver hands out and takes back in large chunks.
#pragma once

#include "../arena.h"

namespace eagerbackend {

constexpr int64_t kGpuAlignment = 256;  // of a binding, on any device

struct ChunkSource {
  virtual char* new_chunk(int64_t nbytes) = 0;  // null if there is no room
  virtual void free_chunk(char* address) noexcept = 0;
};

// Scalars, small buffers and large ones have chunks of their own. So a loss that a script keeps
// moves only other scalars, and a small buffer never holds on to a large chunk.
class GpuArena final : public Arena {
 public:
  explicit GpuArena(ChunkSource& source) : Arena(INT64_MAX), source_(source) {}

  void free_idle() override {
    std::lock_guard lock(mutex_);
    trim(0), most_used_ = used_;
  }

 private:
  static constexpr int64_t kScalarBytes = 8, kSmallBytes = 1 << 20, kSpareBytes = 64 << 20;
  static constexpr int64_t kLeastChunk[] = {2 << 20, 4 << 20, 32 << 20};  // of each tier

  Buffer* take(int64_t nbytes) override {
    const int tier = (nbytes > kScalarBytes) + (nbytes > kSmallBytes);
    Buffer* buffer = cut(nbytes, round_up(std::max<int64_t>(nbytes, 1), kGpuAlignment), tier);
    return most_used_ = std::max(most_used_, used_), buffer;
  }

  // Chunks grow with the memory in use, since a driver may allow only 4096. Buffers of one size
  // come in numbers, so a chunk is a whole number of them. Idle chunks, all too small, make way
  // only once much more is held than was ever needed: freeing one waits for the GPU.
  Block* new_chunk(int64_t least, int tier) override {
    const int64_t wanted = std::max(kLeastChunk[tier], tier ? used_ / 64 : 0);
    const int64_t ample = round_up(round_up(wanted, least), kHugePage);
    const int64_t needed = std::max(most_used_, used_ + least);
    trim(needed + needed / 8 + kSpareBytes - used_ - ample);
    for (int64_t size : {ample, ample, least}) {
      if (char* start = source_.new_chunk(size)) {
        return idle_ += size,
               new Block{.address = start, .size = size, .resident = size, .tier = tier};
      }
      trim(0);
    }
    throw std::bad_alloc();
  }

  void trim(int64_t keep) override {
    for (auto place = free_.end(); place != free_.begin() && idle_ > keep;) {
      Block* block = *--place;
      if (block->before || block->after) continue;
      source_.free_chunk(block->address);
      idle_ -= block->size, place = free_.erase(place);
      delete block;
    }
  }

  ChunkSource& source_;
  int64_t most_used_ = 0;
};

}  // namespace eagerbackend
