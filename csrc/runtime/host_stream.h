// The stream of a host device. A kernel is a C function, and has run when its launch returns.
#pragma once

#include "host_arena.h"
#include "openmp.h"
#include "stream.h"

namespace eagerbackend {

struct HostCode : Code {
  void run(int64_t* block, char* tiles) const { caller(function, block, tiles); }

  os::KernelFunction function;
  os::KernelCaller caller;
  std::shared_ptr<void> library;  // keeps it loaded
};

// Scratch memory for the threads that run one thread's launches. See `_core/kernel.py`.
class Tiles {
 public:
  ~Tiles() { unmap(); }

  void reserve(int team, size_t bytes_each) {
    threads = team, pitch = bytes_each;
    if (team * pitch <= size_) return;
    char* made = os::map(team * pitch);
    if (made == nullptr) throw std::bad_alloc();
    unmap(), start = made, size_ = team * pitch;
  }

  char* start = nullptr;
  int threads = 0;
  size_t pitch = 0;

 private:
  void unmap() {
    if (start) os::unmap(start, size_);
  }

  size_t size_ = 0;
};

// Deals a launch's groups out in order, so that a thread works on the rows that its cache still
// holds from the last launch, or from torch's last op. One that is done early helps the others.
class Shares {
 public:
  static constexpr size_t kEnd = 4, kNext = 5;  // words of the schedule

  Shares(const HostCode& code, std::span<int64_t> block, const Tiles& tiles)
      : code_(code), tiles_(tiles), pitch_(block.size() + kLine) {
    blocks_.resize(tiles.threads * pitch_);
    for (int thread = 0; thread < tiles.threads; ++thread) {
      int64_t* share = &blocks_[thread * pitch_];
      std::ranges::copy(block, share);
      share[kNext] = block[kEnd] * thread / tiles.threads;
      share[kEnd] = block[kEnd] * (thread + 1) / tiles.threads;
    }
  }

  void run() { openmp.run_team(&work, this, tiles_.threads); }

 private:
  static void work(void* address) {
    const Shares& self = *static_cast<Shares*>(address);
    const int own = openmp.thread_number(), threads = self.tiles_.threads;
    for (int i = 0; i < threads; ++i) {
      int64_t* share = &self.blocks_[(own + i) % threads * self.pitch_];
      if (std::atomic_ref(share[kNext]).load(std::memory_order_relaxed) < share[kEnd])
        self.code_.run(share, self.tiles_.start + own * self.tiles_.pitch);
    }
  }

  static constexpr size_t kLine = 8;  // keeps the counters in cache lines of their own
  const HostCode& code_;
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
    const HostCode& own = static_cast<const HostCode&>(*code);
    if (block[Shares::kEnd] > 1 && tiles_.threads > 1) return Shares(own, block, tiles_).run();
    own.run(block.data(), tiles_.start);
  }

 private:
  static inline thread_local Tiles tiles_;
  HostArena arena_;
  const int64_t tile_bytes_;
};

}  // namespace eagerbackend
