// What the runtime is told by `_runtime/queue.py`. It is never released: ops may still arrive while
// Python shuts down.
#pragma once

#include "../shared/tables.h"

namespace eagerbackend {

struct Package {
  py::handle options, counters, listeners, is_profiling, thread_count, restore_layouts;
  int64_t segment_ops, total_ops, segments, head_start_ops, dead_bytes;
  int64_t kept_bytes, spare_kept_bytes;
  const int* lock_depth;
  Matcher* matcher = nullptr;
};
inline Package package;

}  // namespace eagerbackend
