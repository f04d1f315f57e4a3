"""Keeps pending work, and the memory that it holds, within limits."""

import sys

from eagerbackend._core import runtime
from eagerbackend._core.lock import lock
from eagerbackend._runtime import failures
from eagerbackend._runtime.flush import flush
from eagerbackend._runtime.queue import DEAD_BYTES, SEGMENT_OPS, Segment, pending
from eagerbackend._schedule.tasks import cut_point


def enforce(segment: Segment) -> None:
    """After an op has joined `segment`."""
    if not pending.is_over_budget(segment):
        return
    if pending.keeps_gpu_waiting(segment):
        # A GPU works while the host records. The cut is at a heavy op, where fusion ends anyway.
        flush(segment, "head start", max(segment.op_count - 1, 1))
    if segment.op_count >= SEGMENT_OPS:
        with lock:
            fingerprints = [recipe.fingerprint for recipe in segment.recipes()]
        if len(fingerprints) >= SEGMENT_OPS:
            flush(segment, "op budget", cut_point(fingerprints))
    if pending.new_bytes > DEAD_BYTES:
        for hoarder, count in _hoarders().items():
            flush(hoarder, "memory budget", count)
    if pending.is_full():
        while oldest := runtime.run_oldest("op budget"):
            flush(oldest, "op budget")


def _hoarders() -> dict[Segment, int]:
    """The segments that keep too much memory of dead tensors, and how many of their ops to run."""
    with lock:
        pending.new_bytes = 0
        dead = dict(pending.dead_cells())
        sizes = [cell.nbytes for cell in dead]
        # An op or two on large temporaries is the usual start of a fused group.
        if sum(sizes) <= max(DEAD_BYTES, 2 * max(sizes, default=0)):
            return {}
        return {segment: _up_to_last_call(segment) for segment in dead.values()}


def _up_to_last_call(segment: Segment) -> int:
    """A cut before a recent heavy op leaves clusters whole, and so needs no new kernels."""
    recent = segment.recipes()[::-1][:64]
    after = next((i + 1 for i, recipe in enumerate(recent) if recipe.is_heavy), 0)
    return segment.op_count - after or segment.op_count


def drop_unwanted() -> None:
    """Release what only the ops of dead tensors still hold."""
    failures.forget_harmless()
    with lock:
        pending.drop_unwanted(sys.maxsize)
