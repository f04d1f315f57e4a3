// Gives a program's temporaries offsets in one block, so that a run takes memory once, and always
// finds them in the same places.
#pragma once

#include <map>

#include "arena.h"

namespace eagerbackend {

// It is needed from the start of one task to the end of another.
struct Temporary {
  int64_t nbytes;
  int first, last;
  bool operator==(const Temporary&) const = default;
};

class MemoryPlan {
 public:
  static constexpr int64_t kUnplanned = -1;

  // They are in the order of their first tasks. Memory is not used twice while the block is under
  // `fresh_bytes`: on a GPU that would put a barrier between independent launches.
  MemoryPlan(std::span<const Temporary> given, int64_t fresh_bytes)
      : temporaries(given.begin(), given.end()) {
    std::multimap<int, size_t> live;  // by their last tasks
    for (const Temporary& one : temporaries) {
      for (; !live.empty() && live.begin()->first < one.first; live.erase(live.begin())) {
        const size_t ended = live.begin()->second;
        give_back(offsets[ended], size_of(temporaries[ended]));
      }
      offsets.push_back(one.nbytes > kMostBytes ? kUnplanned : take(size_of(one), fresh_bytes));
      if (offsets.back() != kUnplanned) live.emplace(one.last, offsets.size() - 1);
    }
    gaps_.clear();
  }

  const std::vector<Temporary> temporaries;
  std::vector<int64_t> offsets;
  int64_t nbytes = 0;

 private:
  // The block is held throughout a run. What does not fit comes from the arena just in time, and
  // can use the memory of the program's inputs as they die, so the peak stays close to torch's.
  static constexpr int64_t kMostBytes = 8 << 20;
  static constexpr int64_t kAlignment = 256;

  // Large operands that were equally aligned would compete for the same cache sets.
  static int64_t size_of(const Temporary& one) {
    return round_up(one.nbytes + !one.nbytes, kAlignment) +
           (one.nbytes >> 16 ? 17 * kAlignment : 0);
  }

  int64_t take(int64_t size, int64_t fresh_bytes) {
    auto best = gaps_.end();
    for (auto gap = gaps_.begin(); gap != gaps_.end() && nbytes + size > fresh_bytes; ++gap) {
      if (gap->second >= size && (best == gaps_.end() || gap->second < best->second)) best = gap;
    }
    if (best != gaps_.end()) {
      const auto [offset, room] = *best;
      gaps_.erase(best);
      if (room > size) gaps_[offset + size] = room - size;
      return offset;
    }
    const auto last = gaps_.rbegin();
    const bool extends_gap =
        nbytes + size > fresh_bytes && last != gaps_.rend() && last->first + last->second == nbytes;
    const int64_t offset = extends_gap ? last->first : nbytes;
    if (offset + size > kMostBytes) return kUnplanned;
    return gaps_.erase(offset), nbytes = offset + size, offset;
  }

  void give_back(int64_t offset, int64_t size) {
    if (const auto after = gaps_.extract(offset + size)) size += after.mapped();
    const auto gap = gaps_.emplace(offset, size).first;
    if (gap == gaps_.begin()) return;
    if (auto& [start, room] = *std::prev(gap); start + room == offset)
      room += size, gaps_.erase(gap);
  }

  std::map<int64_t, int64_t> gaps_;  // sizes, by offset
};

// It keeps the block alive.
inline Ref<Buffer> part_of(const Ref<Buffer>& block, int64_t offset, int64_t nbytes) {
  block->references.fetch_add(1, std::memory_order_relaxed);
  const auto release = [](void* owner) {
    Ref<Buffer> last(static_cast<Buffer*>(owner));
    last->references.fetch_sub(1, std::memory_order_relaxed);
  };
  return new Buffer{0, block->address + offset, nbytes, nullptr, block.get(), release};
}

}  // namespace eagerbackend
