// The arena of a host device. Small buffers are kept in lists by size.
//
// Idle memory must not starve the rest of the process, whose allocations cannot be foreseen. Under
// a limit on the address space, little is kept. Otherwise a thread watches while much is idle.
#pragma once

#include <thread>

#include "arena.h"
#include "../shared/system.h"

namespace eagerbackend {

class HostArena final : public Arena {
 public:
  // It keeps `kept_bytes` whatever else the process needs, but one `share_of_a_limit` at most.
  HostArena(int64_t idle_limit, int64_t kept_bytes, int64_t share_of_a_limit)
      : Arena(idle_limit), kept_bytes_(kept_bytes), share_of_a_limit_(share_of_a_limit) {}

  void free_idle() override {
    std::lock_guard lock(mutex_);
    for (std::vector<Buffer*>& list : small_) {
      for (Buffer* buffer : std::exchange(list, {})) release_small(buffer);
    }
    small_idle_ = 0, most_used_ = used_;
    trim(0);
  }

 private:
  static constexpr int64_t kTiny = 32, kSmall = 4096, kMostSmallIdle = 4 << 20;
  static constexpr int64_t kCacheWay = 4096, kLarge = 64 << 10, kLeastKept = 8 << 20;
  static constexpr auto kGlance = std::chrono::milliseconds(10);
  static constexpr int kQuietGlances = 1000;

  Buffer* take(int64_t nbytes) override {
    return nbytes <= kSmall ? take_small(nbytes) : take_large(nbytes);
  }
  void put(Buffer* buffer) override { buffer->owner ? free_large(buffer) : free_small(buffer); }
  int64_t idle() const override { return idle_ + small_idle_; }

  // A buffer and its memory are one allocation. Aligning the smallest would double them.
  Buffer* take_small(int64_t nbytes) {
    const int64_t capacity = nbytes <= kTiny ? kTiny : round_up(nbytes, kLine);
    if (std::vector<Buffer*>& list = small_[capacity / kLine]; !list.empty()) {
      Buffer* buffer = list.back();
      return list.pop_back(), small_idle_ -= capacity, buffer;
    }
    const int64_t header = capacity == kTiny ? sizeof(Buffer) : kLine;
    void* memory = operator new(header + capacity, alignment_for(capacity));
    return new (memory) Buffer{0, static_cast<char*>(memory) + header, capacity, this};
  }

  static std::align_val_t alignment_for(int64_t capacity) {
    return std::align_val_t(capacity == kTiny ? alignof(std::max_align_t) : kLine);
  }
  static void release_small(Buffer* buffer) {
    operator delete(buffer, alignment_for(buffer->capacity));
  }

  void free_small(Buffer* buffer) {
    if (small_idle_ > kMostSmallIdle) return release_small(buffer);
    small_idle_ += buffer->capacity;
    small_[buffer->capacity / kLine].push_back(buffer);
  }

  Buffer* take_large(int64_t nbytes) {
    // Equally aligned operands would all compete for the same cache sets.
    const int64_t size =
        nbytes < kLarge ? round_up(nbytes, kLine) : round_up(nbytes, kCacheWay) + 4352;
    const int64_t footprint = used_ + idle_;
    Buffer* buffer = cut(nbytes, size);
    most_used_ = std::max(most_used_, used_), lately_used_ = std::max(lately_used_, used_);
    // Gaps that are too small must not push the footprint far past the most ever in use.
    if (used_ + idle_ > footprint) trim(most_used_ + most_used_ / 8 + (16 << 20) - used_);
    return buffer;
  }

  void free_large(Buffer* buffer) {
    const bool is_worth_asking = buffer->capacity >= kLarge;
    Arena::put(buffer);
    if (!is_worth_asking || idle_ <= kLeastKept) return;
    if (idle_ > share_of_limits()) return trim(0);
    if (idle_ <= kept_bytes_) return;
    quiet_glances_ = 0;
    if (watched_process_ == os::process_id()) return;  // a forked child lacks the thread
    try {
      std::thread(&HostArena::watch, this, os::resident_bytes()).detach();
      watched_process_ = os::process_id();
    } catch (const std::system_error&) {
      trim(kept_bytes_);
    }
  }

  // Keeps the process near the most memory that it has really needed, until the arena is quiet.
  void watch(int64_t most_needed) {
    std::unique_lock lock(mutex_);
    while (++quiet_glances_ < kQuietGlances) {
      lately_used_ = used_;
      lock.unlock(), std::this_thread::sleep_for(kGlance), lock.lock();
      if (idle_ <= kept_bytes_) continue;
      const int64_t resident = os::resident_bytes();
      most_needed = std::max(most_needed, resident - idle_ - used_ + lately_used_);
      const int64_t excess = resident - most_needed - most_needed / 16;
      if (excess > 0) trim(std::max(idle_ - excess, kept_bytes_));
    }
    trim(kept_bytes_), watched_process_ = 0;
  }

  // How much address space may lie unused.
  int64_t share_of_limits() const {
    const int64_t limit = os::address_limit();
    return limit == INT64_MAX ? limit : limit / share_of_a_limit_;
  }

  Block* new_chunk(int64_t least, int) override {
    for (int64_t size : {std::max(least, std::min(os::kChunkBytes, share_of_limits())), least}) {
      size = round_up(size, kHugePage);
      if (char* start = os::map(size)) {
        os::prefer_huge_pages(start, size);
        return new Block{start, size};
      }
      trim(0);
    }
    throw std::bad_alloc();
  }

  // Gives the pages of free blocks back to the system, smallest first, and each from its end.
  void trim(int64_t keep) override {
    const bool is_limited = keep == 0 && share_of_limits() != INT64_MAX;
    for (auto place = free_.begin(); place != free_.end() && (idle_ > keep || keep == 0);) {
      Block* block = *place++;
      const int64_t given = std::min(block->resident, round_up(idle_ - keep, kHugePage));
      block->resident -= given, idle_ -= given;
      const os::Pages pages =
          os::pages_within(block->address + block->resident, block->address + block->size);
      const bool is_chunk = !block->before && !block->after;
      if (block->resident == 0 && (is_chunk || (is_limited && pages.nbytes() >= kHugePage))) {
        unmap(block, pages.first, pages.end);
      } else if (given > 0 && pages.nbytes() > 0) {
        os::discard(pages.first, pages.nbytes());
      }
    }
  }

  // What is left of the block's chunk on either side becomes a chunk of its own.
  void unmap(Block* block, char* first, char* end) {
    os::unmap(first, end - first);
    free_.erase(block);
    Block *head = nullptr, *tail = nullptr;
    if (const int64_t size = first - block->address; size > 0) {
      free_.insert(head = new Block{block->address, size, 0, block->before, nullptr});
    }
    if (const int64_t size = block->address + block->size - end; size > 0) {
      free_.insert(tail = new Block{end, size, 0, nullptr, block->after});
    }
    if (block->before) block->before->after = head;
    if (block->after) block->after->before = tail;
    delete block;
  }

  const int64_t kept_bytes_, share_of_a_limit_;
  int64_t small_idle_ = 0, most_used_ = 0, lately_used_ = 0;
  int quiet_glances_ = 0;
  int64_t watched_process_ = 0;
  std::vector<Buffer*> small_[kSmall / kLine + 1];
};

}  // namespace eagerbackend
