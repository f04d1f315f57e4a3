// The stream of a host device. A kernel is a C function, and has run when its launch returns.
#pragma once

#include "host_arena.h"
#include "stream.h"

namespace eagerbackend {

struct HostCode : Code {
  using Function = void (*)(int64_t* block, char* tiles);
  Function function;
  std::shared_ptr<void> library;  // keeps it loaded
};

// Torch's OpenMP. Without it, `start_team` is null.
struct OpenMp {
  void (*start_team)(void (*)(void*), void*, unsigned, unsigned);
  int (*thread_number)();
};
inline OpenMp openmp;

// Scratch memory for the threads that run one thread's launches. See `_core/kernel.py`.
class Tiles {
 public:
  ~Tiles() { unmap(); }

  void reserve(int team, size_t bytes_each) {
    threads = team, pitch = bytes_each;
    if (team * pitch <= size_) return;
    void* made =
        mmap(nullptr, team * pitch, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (made == MAP_FAILED) throw std::bad_alloc();
    unmap(), start = static_cast<char*>(made), size_ = team * pitch;
  }

  char* start = nullptr;
  int threads = 0;
  size_t pitch = 0;

 private:
  void unmap() {
    if (start) munmap(start, size_);
  }

  size_t size_ = 0;
};

// Deals a launch's groups out in order, so that a thread works on the rows that its cache still
// holds from the last launch, or from torch's last op. One that is done early helps the others.
class Shares {
 public:
  static constexpr size_t kEnd = 4, kNext = 5;  // words of the schedule

  Shares(HostCode::Function function, std::span<int64_t> block, const Tiles& tiles)
      : function_(function), tiles_(tiles), pitch_(block.size() + kLine) {
    blocks_.resize(tiles.threads * pitch_);
    for (int thread = 0; thread < tiles.threads; ++thread) {
      int64_t* share = &blocks_[thread * pitch_];
      std::ranges::copy(block, share);
      share[kNext] = block[kEnd] * thread / tiles.threads;
      share[kEnd] = block[kEnd] * (thread + 1) / tiles.threads;
    }
  }

  void run() { openmp.start_team(&work, this, tiles_.threads, 0); }

 private:
  static void work(void* address) {
    const Shares& self = *static_cast<Shares*>(address);
    const int own = openmp.thread_number(), threads = self.tiles_.threads;
    for (int i = 0; i < threads; ++i) {
      int64_t* share = &self.blocks_[(own + i) % threads * self.pitch_];
      if (std::atomic_ref(share[kNext]).load(std::memory_order_relaxed) < share[kEnd])
        self.function_(share, self.tiles_.start + own * self.tiles_.pitch);
    }
  }

  static constexpr size_t kLine = 8;  // keeps the counters in cache lines of their own
  HostCode::Function function_;
  const Tiles& tiles_;
  size_t pitch_;
  SmallVector<int64_t, 256> blocks_;
};

class HostStream final : public Stream {
 public:
  HostStream(int64_t idle_limit, int64_t kept_bytes, int64_t share_of_a_limit, int64_t tile_bytes)
      : arena_(idle_limit, kept_bytes, share_of_a_limit), tile_bytes_(tile_bytes) {}

  Arena& arena() override { return arena_; }
  void upload(char* target, const void* source, int64_t nbytes) override {
    std::memmove(target, source, nbytes);
  }
  void download(void* target, const char* source, int64_t nbytes) override {
    std::memmove(target, source, nbytes);
  }

  void prepare(int threads) override { tiles_.reserve(threads, tile_bytes_); }

  void launch(const std::shared_ptr<Code>& code, std::span<int64_t> block,
              std::span<const Extent>) override {
    const HostCode::Function function = static_cast<const HostCode&>(*code).function;
    if (block[Shares::kEnd] > 1 && tiles_.threads > 1) return Shares(function, block, tiles_).run();
    function(block.data(), tiles_.start);
  }

 private:
  static inline thread_local Tiles tiles_;
  HostArena arena_;
  const int64_t tile_bytes_;
};

}  // namespace eagerbackend
