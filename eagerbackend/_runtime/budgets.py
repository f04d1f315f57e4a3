"""Keeps pending work, and the memory that it holds, within limits."""

import itertools
import sys
from collections.abc import Sequence

from eagerbackend._core import runtime
from eagerbackend._core.lock import lock
from eagerbackend._ir.recipe import Recipe
from eagerbackend._runtime import failures
from eagerbackend._runtime.flush import flush
from eagerbackend._runtime.queue import DEAD_BYTES, SEGMENT_OPS, Segment, pending
from eagerbackend._schedule.tasks import MOST_DECODING_OPS, cut_point


def enforce(segment: Segment) -> None:
    """After an op has joined `segment`."""
    if not pending.is_over_budget(segment):
        return
    if pending.keeps_gpu_waiting(segment):
        # A GPU works while the host records. The cut is at a heavy op, where fusion ends anyway.
        with lock:
            recipes = segment.recipes()
        flush(segment, "head start", max(_before_decoding(recipes, len(recipes) - 1), 1))
    if segment.op_count >= SEGMENT_OPS:
        with lock:
            recipes = segment.recipes()
        if len(recipes) >= SEGMENT_OPS:
            flush(segment, "op budget", _cut_of_long_run(recipes))
    if pending.new_bytes > DEAD_BYTES:
        for hoarder, count in _hoarders().items():
            flush(hoarder, "memory budget", count)
    if pending.is_full():
        while oldest := runtime.run_oldest("op budget"):
            flush(oldest, "op budget")


def _cut_of_long_run(recipes: Sequence[Recipe]) -> int:
    cut = cut_point([recipe.fingerprint for recipe in recipes])
    following = range(len(recipes))[cut:][:MOST_DECODING_OPS]
    heavy = next((position for position in following if recipes[position].is_heavy), None)
    return cut if heavy is None else min(cut, _before_decoding(recipes, heavy))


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
    recipes = segment.recipes()
    recent = range(len(recipes))[::-1][:64]
    last = next((position for position in recent if recipes[position].is_heavy), 0)
    return _before_decoding(recipes, last) or len(recipes)


def _before_decoding(recipes: Sequence[Recipe], heavy: int) -> int:
    """Where the ops start that seem to decode a heavy op's weight, and so should stay with it."""
    before = range(heavy)[::-1][:MOST_DECODING_OPS]
    run = list(itertools.takewhile(lambda position: recipes[position].is_elementwise, before))
    if any(recipes[position].unpacks and recipes[position].widens for position in run):
        return min(position for position in run if recipes[position].unpacks)
    return heavy - 1 if run and recipes[heavy - 1].widens else heavy


def drop_unwanted() -> None:
    """Release what only the ops of dead tensors still hold."""
    failures.forget_harmless()
    with lock:
        pending.drop_unwanted(sys.maxsize)
