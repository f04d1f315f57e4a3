// Host memory for results. Any thread may take and free it, without the GIL.
#pragma once

#include <sys/mman.h>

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

// Small buffers are kept in lists by size. Large ones are cut from chunks by best fit and joined
// again, so that sizes that keep changing reuse the same pages.
class Arena {
 public:
  explicit Arena(int64_t idle_limit) : idle_limit_(idle_limit) {}

  Ref<Buffer> allocate(int64_t nbytes) {
    if (nbytes > kMostBytes) throw std::bad_alloc();
    std::lock_guard lock(mutex);
    Buffer* buffer = nbytes <= kSmall ? take_small(nbytes) : take_large(nbytes);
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
    if (buffer->free) return;
    buffer->owner ? free_large(buffer) : free_small(buffer);
  }

  py::tuple usage() const { return py::make_tuple(allocated_, peak_, small_idle_ + large_idle_); }
  void reset_peak() { peak_ = allocated_; }

  void free_idle() {
    std::lock_guard lock(mutex);
    for (std::vector<Buffer*>& list : small_) {
      for (Buffer* buffer : std::exchange(list, {})) std::free(buffer);
    }
    small_idle_ = 0;
    large_peak_ = large_used_;
    trim(0);
  }

  static inline std::mutex mutex;

 private:
  static constexpr int64_t kLine = 64, kTiny = 32, kSmall = 4096, kMostSmallIdle = 4 << 20;
  static constexpr int64_t kPage = 4096, kHugePage = 2 << 20, kChunk = 1 << 30;
  static constexpr int64_t kMostBytes = int64_t{1} << 56;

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
  void count(int64_t nbytes) { peak_ = std::max(peak_, allocated_ += nbytes); }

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
    large_idle_ -= reused;
    large_peak_ = std::max(large_peak_, large_used_ += size);
    // Gaps that are too small must not push the footprint far past the most ever in use.
    if (reused < size) trim(large_peak_ + large_peak_ / 8 + (16 << 20) - large_used_);
    return new Buffer{0, block->address, round_up(nbytes, kLine), this, block};
  }

  Block* new_chunk(int64_t least) {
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

  void free_large(Buffer* buffer) {
    Block* block = static_cast<Block*>(buffer->owner);
    delete buffer;
    block->is_free = true, block->resident = block->size;
    large_used_ -= block->size, large_idle_ += block->size;
    if (block->after && block->after->is_free) free_.erase(block->after), join(block);
    if (block->before && block->before->is_free) free_.erase(block = block->before), join(block);
    free_.insert(block);
    trim(idle_limit_);
  }

  static void join(Block* block) {
    const std::unique_ptr<Block> next(block->after);
    block->size += next->size, block->resident += next->resident, block->after = next->after;
    if (block->after) block->after->before = block;
  }

  // Gives the pages of free blocks back to the system, smallest first.
  void trim(int64_t keep) {
    for (auto place = free_.begin(); place != free_.end() && (large_idle_ > keep || keep == 0);) {
      Block* block = *place++;
      const int64_t resident = std::exchange(block->resident, 0);
      large_idle_ -= resident;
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

  const int64_t idle_limit_;
  int64_t allocated_ = 0, peak_ = 0, small_idle_ = 0;
  int64_t large_used_ = 0, large_peak_ = 0, large_idle_ = 0;
  std::vector<Buffer*> small_[kSmall / kLine + 1];
  std::set<Block*, BySize> free_;
};

inline void Buffer::end() {
  if (free == nullptr) return arena->give_back(this);
  if (arena) arena->give_back(this);
  if (owner) free(owner);
  delete this;
}

}  // namespace eagerbackend
