// Starts one kernel on the CPU. The twin of `ParameterBlock` and of `_runtime/cpu.py`.
#pragma once

#include <atomic>
#include <cmath>

#include "package.h"

namespace at {
int get_num_threads();
}

namespace eagerbackend {

using Function = void (*)(void*);

// Deals a launch's groups out in order, so that a thread works on the rows that its cache still
// holds from the last launch, or from torch's last op. One that is done early helps the others.
class Team {
 public:
  Team(Function function, std::span<int64_t> block, int threads)
      : function_(function),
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

  void run() { package.parallel(&work, this, threads_, 0); }

 private:
  static void work(void* address) {
    Team& team = *static_cast<Team*>(address);
    const int own = package.thread_number();
    for (int i = 0; i < team.threads_; ++i) {
      int64_t* share = &team.blocks_[(own + i) % team.threads_ * team.pitch_];
      if (std::atomic_ref(share[kNext]).load(std::memory_order_relaxed) < share[kEnd])
        team.function_(share);
    }
  }

  static constexpr size_t kEnd = 4, kNext = 5;  // words of the schedule
  static constexpr size_t kLine = 8;            // keeps the counters in cache lines of their own
  Function function_;
  int threads_;
  size_t pitch_;
  c10::SmallVector<int64_t, 256> blocks_;
};

// From a `DirectLaunch`: a function, and a parameter block that lacks its bases and scalars.
class Launch {
 public:
  Launch(py::handle launch, py::handle direct)
      : label_("iree::" + std::string(py::str(launch.attr("label")))),
        operands_(integers(launch.attr("operands"))),
        slots_(integers(launch.attr("scalars"))),
        words_(integers(direct.attr("words"))),
        function_(reinterpret_cast<Function>(integer(direct.attr("function")))),
        is_threaded_(py::bool_(direct.attr("is_threaded"))) {
    for (py::handle dtype : launch.attr("kernel").attr("scalars"))
      dtypes_.push_back(py::str(dtype));
  }

  size_t size() const { return words_.size() + operands_.size() + slots_.size(); }

  // False if a scalar needs Python's conversion.
  bool write(int64_t* block, std::span<int64_t> addresses, std::span<PyObject*> scalars) const {
    block = std::copy(words_.begin(), words_.end(), block);
    for (int64_t operand : operands_) *block++ = addresses[operand];
    for (size_t i = 0; i < slots_.size(); ++i) {
      if (!convert(scalars[slots_[i]], dtypes_[i], *block++)) return false;
    }
    return true;
  }

  void start(int64_t* block) const {
    RECORD_FUNCTION(label_, c10::ArrayRef<const c10::IValue>());
    is_threaded_ ? Team(function_, {block, size()}, at::get_num_threads()).run() : function_(block);
  }

 private:
  static bool convert(PyObject* scalar, const std::string& dtype, int64_t& word) {
    if (dtype[0] == 'f') {
      const double value = PyFloat_AsDouble(scalar);
      word = dtype == "f64" ? std::bit_cast<int64_t>(value) : std::bit_cast<uint32_t>(float(value));
    } else if (PyFloat_Check(scalar)) {
      if (!(std::fabs(PyFloat_AS_DOUBLE(scalar)) < 0x1p63)) return false;
      word = static_cast<int64_t>(PyFloat_AS_DOUBLE(scalar));
    } else {
      word = PyLong_AsLongLong(scalar);
    }
    return PyErr_Occurred() == nullptr || (PyErr_Clear(), false);
  }

  std::string label_;
  std::vector<int64_t> operands_, slots_, words_;
  std::vector<std::string> dtypes_;
  Function function_;
  bool is_threaded_;
};

}  // namespace eagerbackend
