// Memory for results. Any thread may take and free it, without the GIL.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "../shared/interface.h"

namespace eagerbackend {

inline int64_t round_up(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

// Buffers are cut from chunks by best fit and joined again, so that sizes that keep changing reuse
// the same memory. Where a buffer lies depends only on which others are in use.
class Arena {
 public:
  explicit Arena(int64_t idle_limit) : idle_limit_(idle_limit) { all_.push_back(this); }
  virtual ~Arena() = default;

  Ref<Buffer> allocate(int64_t nbytes) {
    std::lock_guard lock(mutex_);
    if (nbytes > limit - allocated_) throw std::bad_alloc();
    Buffer* buffer = take(nbytes);
    return count(buffer->capacity), buffer;
  }

  // Memory from elsewhere, which is counted as ours until `free` is called with `owner`.
  Ref<Buffer> adopt(char* address, int64_t nbytes, void* owner, void (*free)(void*)) {
    std::lock_guard lock(mutex_);
    return count(nbytes), new Buffer{0, address, nbytes, this, owner, free};
  }

  void give_back(Buffer* buffer) {
    std::lock_guard lock(mutex_);
    allocated_ -= buffer->capacity;
    if (!buffer->free) put(buffer);
  }

  std::array<int64_t, 3> usage() const { return {allocated_, peak_, idle()}; }
  void reset_peak() { peak_ = allocated_; }

  virtual void free_idle() {
    std::lock_guard lock(mutex_);
    trim(0);
  }

  // Around a fork. Arenas are made under the GIL, and never freed.
  static void lock_all() {
    for (Arena* arena : all_) arena->mutex_.lock();
  }
  static void unlock_all() {
    for (Arena* arena : all_) arena->mutex_.unlock();
  }

  int64_t limit = int64_t{1} << 56;  // on the bytes in use

 protected:
  static constexpr int64_t kLine = 64, kHugePage = 2 << 20;

  // A stretch of a chunk. Of a free one, about `resident` bytes have pages, mostly at its start.
  // It serves only requests of its chunk's `tier`.
  struct Block {
    char* address;
    int64_t size, resident = 0;
    Block *before = nullptr, *after = nullptr;
    int tier = 0;
    bool is_free = true;
  };
  struct BySize {
    bool operator()(const Block* a, const Block* b) const {
      return std::tie(a->tier, a->size, a->address) < std::tie(b->tier, b->size, b->address);
    }
  };

  virtual Buffer* take(int64_t nbytes) = 0;
  virtual Block* new_chunk(int64_t least, int tier) = 0;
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
    if (idle_ > idle_limit_) trim(idle_limit_);
  }

  // A buffer of `nbytes` that takes up `size`.
  Buffer* cut(int64_t nbytes, int64_t size, int tier = 0) {
    Block wanted{.size = size, .tier = tier};
    const auto found = free_.lower_bound(&wanted);
    const bool fits = found != free_.end() && (*found)->tier == tier;
    Block* block = fits ? free_.extract(found).value() : new_chunk(size, tier);
    const int64_t reused = std::min(block->resident, size);
    if (block->size > size) {
      auto* rest = new Block{block->address + size,
                             block->size - size,
                             block->resident - reused,
                             block,
                             block->after,
                             tier};
      if (rest->after) rest->after->before = rest;
      free_.insert(block->after = rest);
    }
    block->size = size, block->is_free = false;
    idle_ -= reused, used_ += size;
    return new Buffer{0, block->address, round_up(nbytes, kLine), this, block};
  }

  std::mutex mutex_;
  int64_t used_ = 0, idle_ = 0;  // of the chunks
  std::set<Block*, BySize> free_;

 private:
  static inline std::vector<Arena*>& all_ = *new std::vector<Arena*>;

  void count(int64_t nbytes) { peak_ = std::max(peak_, allocated_ += nbytes); }

  static void join(Block* block) {
    const std::unique_ptr<Block> next(block->after);
    block->size += next->size, block->resident += next->resident, block->after = next->after;
    if (block->after) block->after->before = block;
  }

  const int64_t idle_limit_;
  int64_t allocated_ = 0, peak_ = 0;
};

}  // namespace eagerbackend
