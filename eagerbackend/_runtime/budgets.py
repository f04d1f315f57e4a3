"""Keeps pending work, and the memory that it holds, within limits."""

from eagerbackend._ir import pending
from eagerbackend._ir.pending import Segment, cells_of
from eagerbackend._runtime.flush import flush
from eagerbackend._runtime.state import lock, queue


def enforce_budgets(segment: Segment) -> None:
    if len(segment.ops) >= pending.SEGMENT_OPS:
        flush(segment, "op budget", pending.cut_point(segment.ops))
    if queue.newly_held > pending.DEAD_BYTES:
        for hoarder in queue.hoarders():
            flush(hoarder, "memory budget")
    if queue.op_count > pending.TOTAL_OPS:
        while queue.op_count > pending.TOTAL_OPS // 2:
            flush(next(iter(queue.segments)), "op budget")


def drop_unwanted() -> None:
    """Release what only the ops of dead tensors still hold."""
    with lock:
        for segment in queue.unwanted():
            queue.retire(segment, cells_of(segment.ops), len(segment.ops))
