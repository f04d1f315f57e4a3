// Torch's OpenMP, whose threads also run launches. It has GNU's entry points, or else LLVM's.
#pragma once

#include <cstdint>

namespace eagerbackend {

// In the order of `_devices/openmp.py`. Those that the library lacks are null.
struct OpenMp {
  using Work = void (*)(void*);
  struct Location {
    int32_t reserved = 0, flags = 2, more_reserved[2] = {};
    const char* text = ";;;0;0;;";
  };

  int (*thread_number)();
  void (*gnu_parallel)(Work, void*, unsigned threads, unsigned flags);
  int32_t (*llvm_thread_id)(Location*);
  void (*llvm_ask_for)(Location*, int32_t thread_id, int32_t threads);
  void (*llvm_fork)(Location*, int32_t count, void (*)(int32_t*, int32_t*, Work, void*), ...);

  bool has_teams() const { return gnu_parallel || llvm_fork; }

  void run_team(Work work, void* data, int threads) const {
    if (gnu_parallel) return gnu_parallel(work, data, threads, 0);
    static Location here;
    llvm_ask_for(&here, llvm_thread_id(&here), threads);
    llvm_fork(&here, 2, [](int32_t*, int32_t*, Work own, void* given) { own(given); }, work, data);
  }
};
inline OpenMp openmp;

}  // namespace eagerbackend
