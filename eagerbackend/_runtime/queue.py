"""Pending ops and the cells that they use, which `csrc/runtime` keeps, and the limits on them."""

from typing import Any, TypeAlias

import torch

from eagerbackend._core import options, runtime, timeline, torch_internals
from eagerbackend._core.lock import lock
from eagerbackend._core.stats import counters
from eagerbackend._devices.host import HostDevice

SEGMENT_OPS = 8192
TOTAL_OPS = 65536
SEGMENTS = 16384
HEAD_START_OPS = 96
DEAD_BYTES = 32 << 20
# Packed weights take at most so much more than the device's tensors, and a share of the memory.
SPARE_KEPT_BYTES = 16 << 20
KEPT_BYTES = HostDevice.total_memory // 4

Cell: TypeAlias = Any
Segment: TypeAlias = Any
pending = runtime.queue
append, segments, join_own = pending.append, pending.segments, pending.join_own
cell_of, give_cell, new_cell = runtime.cell_of, runtime.give_cell, runtime.new_cell

runtime.connect({
    "options": options.current, "counters": vars(counters), "lock_depth": lock.depth_address,
    "listeners": timeline.listeners, "is_profiling": torch_internals.is_profiling,
    "thread_count": torch.get_num_threads, "segment_ops": SEGMENT_OPS, "total_ops": TOTAL_OPS,
    "segments": SEGMENTS, "head_start_ops": HEAD_START_OPS, "dead_bytes": DEAD_BYTES,
    "kept_bytes": KEPT_BYTES, "spare_kept_bytes": SPARE_KEPT_BYTES,
})  # fmt: skip
