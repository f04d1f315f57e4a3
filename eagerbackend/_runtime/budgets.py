"""Keeps pending work, and the memory that it holds, within limits."""

from eagerbackend._core.lock import lock
from eagerbackend._runtime import failures, queue
from eagerbackend._runtime.flush import flush
from eagerbackend._runtime.queue import Segment
from eagerbackend._schedule.tasks import cut_point

SEGMENT_OPS = 8192
TOTAL_OPS = 16384
SEGMENTS = 1024
HEAD_START_OPS = 96
DEAD_BYTES = 32 << 20


def enforce(segment: Segment) -> None:
    """After an op has joined `segment`."""
    if segment.device.target.is_gpu and segment.op_count >= HEAD_START_OPS:
        _give_a_head_start(segment)
    if segment.op_count >= SEGMENT_OPS:
        with lock:
            fingerprints = [recipe.fingerprint for recipe in segment.recipes()]
        if len(fingerprints) >= SEGMENT_OPS:
            flush(segment, "op budget", cut_point(fingerprints))
    if queue.current.new_bytes > DEAD_BYTES:
        for hoarder, count in _hoarders().items():
            flush(hoarder, "memory budget", count)
    if queue.current.op_count > TOTAL_OPS or queue.current.segment_count > SEGMENTS:
        for oldest in queue.current.segments():
            ops, segments = queue.current.op_count, queue.current.segment_count
            if ops > TOTAL_OPS // 2 or segments > SEGMENTS // 2:
                flush(oldest, "op budget")


def _give_a_head_start(segment: Segment) -> None:
    """A GPU works while the host records. The cut is at a heavy op, where fusion ends anyway."""
    with lock:
        earlier, last = segment.op_count - 1, segment.last_ops(1)
    if last and last[0][0].is_heavy:
        flush(segment, "head start", earlier)


def _hoarders() -> dict[Segment, int]:
    """The segments that keep too much memory of dead tensors, and how many of their ops to run."""
    with lock:
        queue.current.new_bytes = 0
        dead = {
            cell: segment
            for segment in queue.current.segments()
            if not segment.is_running
            for cell in segment.cells()
            if not cell.is_alive and cell.buffer is not None
        }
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
        for segment in queue.current.segments():
            written = () if segment.is_running else segment.cells()
            is_wanted = any(cell.is_alive and cell.writer is segment for cell in written)
            if not is_wanted and not segment.is_running:
                queue.current.retire(segment, segment.op_count)
