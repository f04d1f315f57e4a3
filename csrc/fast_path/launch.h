// Starts kernels, from a `SizedPlan` of `_runtime/programs.py`.
#pragma once

#include <sys/mman.h>

#include <atomic>

#include "cuda.h"
#include "tables.h"

namespace at {
int get_num_threads();
}

namespace eagerbackend {

using Function = void (*)(int64_t* block, char* tiles);

// Of torch's OpenMP. Null if its threads cannot be used.
inline void (*start_team)(void (*)(void*), void*, unsigned, unsigned);
inline int (*thread_number)();

inline int thread_count() { return start_team ? at::get_num_threads() : 1; }

// Scratch memory for the threads that run this thread's launches. See `_core/kernel.py`.
class Tiles {
 public:
  static char* for_team(int threads) {
    thread_local Tiles own;
    if (const size_t size = threads * package.tile_bytes; size > own.size_) own.map(size);
    return static_cast<char*>(own.start_);
  }

 private:
  ~Tiles() { unmap(); }

  void map(size_t size) {
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    unmap(), start_ = start, size_ = size;
  }

  void unmap() {
    if (start_) munmap(start_, size_);
  }

  void* start_ = nullptr;
  size_t size_ = 0;
};

// Deals a launch's groups out in order, so that a thread works on the rows that its cache still
// holds from the last launch, or from torch's last op. One that is done early helps the others.
class Team {
 public:
  static constexpr size_t kEnd = 4, kNext = 5;  // words of the schedule

  Team(Function function, std::span<int64_t> block, int threads, char* tiles)
      : function_(function),
        tiles_(tiles),
        threads_(threads),
        pitch_(block.size() + kLine),
        blocks_(threads * pitch_) {
    for (int thread = 0; thread < threads; ++thread) {
      int64_t* share = &blocks_[thread * pitch_];
      std::copy(block.begin(), block.end(), share);
      share[kNext] = block[kEnd] * thread / threads;
      share[kEnd] = block[kEnd] * (thread + 1) / threads;
    }
  }

  void run() { start_team(&work, this, threads_, 0); }

 private:
  static void work(void* address) {
    Team& team = *static_cast<Team*>(address);
    const int own = thread_number();
    for (int i = 0; i < team.threads_; ++i) {
      int64_t* share = &team.blocks_[(own + i) % team.threads_ * team.pitch_];
      if (std::atomic_ref(share[kNext]).load(std::memory_order_relaxed) < share[kEnd])
        team.function_(share, team.tiles_ + own * package.tile_bytes);
    }
  }

  static constexpr size_t kLine = 8;  // keeps the counters in cache lines of their own
  Function function_;
  char* tiles_;
  int threads_;
  size_t pitch_;
  c10::SmallVector<int64_t, 256> blocks_;
};

class Launch {
 public:
  Launch(py::handle launch, py::handle launcher)
      : label_("iree::" + launch.attr("label").cast<std::string>()),
        words_(integers(launch.attr("words"))),
        operands_(integers(launch.attr("operands"))),
        scalars_(integers(launch.attr("scalars"))),
        function_(reinterpret_cast<Function>(integer(launcher.attr("function")))) {
    if (!launcher.attr("entry").is_none()) on_cuda_.emplace(launcher.attr("entry"));
    for (py::handle dtype : launch.attr("kernel").attr("scalars")) {
      const auto name = dtype.cast<std::string>();
      float_bits_.push_back(name == "f64" ? 64 : name == "f32" ? 32 : 0);
    }
  }

  bool can_start() const { return function_ || on_cuda_; }

  // `numbers` are the ops' scalars and the plan's constants.
  void start(const int64_t* outputs, const Words& addresses, c10::ArrayRef<Number> numbers,
             int threads, char* tiles, const CudaDriver* cuda) const {
    c10::SmallVector<int64_t, 256> block(outputs + words_[0], outputs + words_[1]);
    for (int64_t operand : operands_) block.push_back(addresses[operand]);
    for (size_t i = 0; i < scalars_.size(); ++i) {
      const size_t source = scalars_[i], count = numbers.size();
      const Number number = source < count ? numbers[source] : Number::of(outputs[source - count]);
      block.push_back(float_bits_[i] == 64   ? std::bit_cast<int64_t>(number.real)
                      : float_bits_[i] == 32 ? std::bit_cast<uint32_t>(float(number.real))
                                             : number.whole);
    }
    RECORD_FUNCTION(label_, c10::ArrayRef<const c10::IValue>());
    if (on_cuda_) return on_cuda_->start(*cuda, block);
    block.push_back(0);  // each thread is given its tiles
    if (block[Team::kEnd] > 1) return Team(function_, block, threads, tiles).run();
    function_(block.data(), tiles);
  }

 private:
  std::string label_;
  std::vector<int64_t> words_, operands_, scalars_;
  std::vector<int> float_bits_;
  Function function_;
  std::optional<CudaKernel> on_cuda_;
};

struct Plan {
  explicit Plan(py::handle plan)
      : object(borrow(plan)),
        stored_cells(integers(plan.attr("stored_cells"))),
        scratch_count(integer(plan.attr("scratch_count"))) {
    for (py::handle constant : plan.attr("constants")) constants.push_back(Number::of(constant));
  }

  // Whether its kernels are loaded, and the module can start them.
  bool is_ready() {
    if (launchers_) return true;
    const py::object found = get(object, NAME("launchers"));
    if (found.is_none()) return false;
    WithoutCollection quiet;
    launches.clear();
    for (py::handle launcher : found) {
      const py::object launch = object.attr("launches")[py::int_(launches.size())];
      if (!launches.emplace_back(launch, launcher).can_start()) return false;
    }
    return launchers_ = found, true;
  }

  py::object object;
  std::vector<int64_t> stored_cells;
  int64_t scratch_count;
  std::vector<Number> constants;
  std::vector<Launch> launches;

 private:
  py::object launchers_;  // they keep the code loaded
};

}  // namespace eagerbackend
