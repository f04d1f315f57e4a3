"""Lets a stencil that updates its own input run in one pass.

In ``u[1:-1] += f(u[2:], u[:-2])`` no point may be written until its neighbours are read, which
takes a temporary and a second pass. Of two such updates, the first can instead write to a spare
copy of `u` and the second write back. The few elements that they leave alone are copied along.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._ir.step import Interval, Step, Walk, copy_step

FEWEST_POINTS = 1 << 15
_COPIED_EXACTLY = ("f32", "f64", "i8", "u8", "i16", "i32", "i64")

Area = tuple[tuple[int, ...], Walk]


def alternate(steps: Sequence[Step], spare: Callable[[int], int]) -> Iterator[tuple[int, Step]]:
    """Each new step, with the position it comes from. `spare(nbytes)` is a new temporary."""
    turns: dict[int, Interval] = {}
    spares: dict[int, tuple[int, int]] = {}  # its operand, and the offset at which it starts
    for operand, positions in _self_updates(steps).items():
        if len(positions) < 2 or (touched := _touched(steps, operand)) is None:
            continue
        dense = [p for p in positions if 4 * math.prod(steps[p].sizes) >= 3 * touched.length]
        if pairs := dense[: len(dense) // 2 * 2]:
            itemsize = ITEMSIZE[steps[pairs[0]].writes[0].walk.dtype]
            spares[operand] = spare(touched.length * itemsize), touched.start
            turns |= dict.fromkeys(pairs, touched)

    away: set[int] = set()

    def placed(walk: Walk, *, turned: bool = False) -> Walk:
        if (walk.operand in away) == turned:
            return walk
        operand, start = spares[walk.operand]
        return Walk(operand, walk.dtype, walk.offset - start, walk.strides)

    for position, step in enumerate(steps):
        moved = step.with_walks(placed) if away else step
        if position in turns:
            (write,) = step.writes
            for sizes, gap in _gaps(step.sizes, write.walk, turns[position]):
                yield position, copy_step(sizes, placed(gap), placed(gap, turned=True))
            moved = moved._replace(writes=(write._replace(walk=placed(write.walk, turned=True)),))
            away ^= {write.walk.operand}
        yield position, moved


def _self_updates(steps: Sequence[Step]) -> dict[int, list[int]]:
    """By operand, the steps that write to it what was computed from other places in it."""
    found = defaultdict(list)
    sources: dict[int, set[Walk]] = {}  # what an operand was computed from, point by point
    for position, step in enumerate(steps):
        if any(step.reduced) or step.is_irregular:
            continue
        target, read = step.writes[0].walk, {walk for walk in step.loads() if all(walk.strides)}
        read = read.union(
            *(sources.get(w.operand, ()) for w in read if w.operand != target.operand)
        )
        moves = any(walk.operand == target.operand and walk != target for walk in read)
        if not moves:
            sources[target.operand] = read | sources.get(target.operand, set())
            continue
        if math.prod(step.sizes) < FEWEST_POINTS:
            continue
        sources.clear()
        if _is_in_rows(step.sizes, target):
            found[target.operand].append(position)
    return found


def _is_in_rows(sizes: Sequence[int], walk: Walk) -> bool:
    """Whether it visits contiguous rows, in the order of memory."""
    inner = zip(sizes[1:], walk.strides[1:], walk.strides, strict=False)
    return walk.strides[-1:] == (1,) and all(n * stride <= outer for n, stride, outer in inner)


def _touched(steps: Sequence[Step], operand: int) -> Interval | None:
    """From the first to the last element that the steps use, if that is known and can be copied."""
    ends, dtypes = list[int](), set()
    for step in steps:
        for walk in (walk for walk in step.walks() if walk.operand == operand):
            gathers = step.gathered or step.contractions  # a window reaches past its operand
            if gathers or step.is_irregular or (step.parts > 1 and walk == step.writes[0].walk):
                return None
            moves = [(size - 1) * s for size, s in zip(step.sizes, walk.strides, strict=True)]
            ends += (walk.offset + sum(side(move, 0) for move in moves) for side in (min, max))
            dtypes.add(walk.dtype)
    is_exact = len(dtypes) == 1 and dtypes.pop() in _COPIED_EXACTLY
    return Interval(min(ends), max(ends) + 1) if is_exact else None


def _gaps(sizes: tuple[int, ...], walk: Walk, touched: Interval) -> list[Area]:
    """All of `touched` that the walk misses: between its rows and planes, before it and after."""
    gaps, length = [], sizes[-1]
    for dim in reversed(range(len(sizes) - 1)):
        between = walk._replace(offset=walk.offset + length, strides=(*walk.strides[: dim + 1], 1))
        gaps.append(((*sizes[:dim], sizes[dim] - 1, walk.strides[dim] - length), between))
        length += (sizes[dim] - 1) * walk.strides[dim]
    for start, stop in ((touched.start, walk.offset), (walk.offset + length, touched.stop)):
        gaps.append(((stop - start,), walk._replace(offset=start, strides=(1,))))
    return [gap for gap in gaps if 0 not in gap[0]]
