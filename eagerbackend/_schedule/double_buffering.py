"""Lets a stencil that updates its own input run in one pass.

In ``u[1:-1] += f(u[2:], u[:-2])`` no point may be written until its neighbours are read, which
takes a temporary and a second pass. Of two such updates, the first can instead write to a spare
copy of `u` and the second write back. The few elements that they leave alone are copied along.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._ir.step import IndexMap, Interval, Step, copy_step

FEWEST_POINTS = 1 << 15
_COPIED_EXACTLY = ("f32", "f64", "i8", "u8", "i16", "i32", "i64")

Area = tuple[tuple[int, ...], IndexMap]


def alternate(steps: Sequence[Step], spare: Callable[[int], int]) -> Iterator[tuple[int, Step]]:
    """Each new step, with the position it comes from. `spare(nbytes)` is a new temporary."""
    turns: dict[int, Interval] = {}
    spares: dict[int, tuple[int, int]] = {}  # its operand, and the offset at which it starts
    for operand, positions in _self_updates(steps).items():
        if len(positions) < 2 or (touched := _touched(steps, operand)) is None:
            continue
        dense = [p for p in positions if 4 * math.prod(steps[p].sizes) >= 3 * touched.length]
        if pairs := dense[: len(dense) // 2 * 2]:
            itemsize = ITEMSIZE[steps[pairs[0]].writes[0].index_map.dtype]
            spares[operand] = spare(touched.length * itemsize), touched.start
            turns |= dict.fromkeys(pairs, touched)

    away: set[int] = set()

    def placed(access: IndexMap, *, turned: bool = False) -> IndexMap:
        if (access.operand in away) == turned:
            return access
        operand, start = spares[access.operand]
        return IndexMap(operand, access.dtype, access.offset - start, access.strides)

    for position, step in enumerate(steps):
        moved = step.with_maps(placed) if away else step
        if position in turns:
            (write,) = step.writes
            for sizes, gap in _gaps(step.sizes, write.index_map, turns[position]):
                yield position, copy_step(sizes, placed(gap), placed(gap, turned=True))
            turned = write._replace(index_map=placed(write.index_map, turned=True))
            moved = moved._replace(writes=(turned,))
            away ^= {write.operand}
        yield position, moved


def _self_updates(steps: Sequence[Step]) -> dict[int, list[int]]:
    """By operand, the steps that write to it what was computed from other places in it."""
    found = defaultdict(list)
    sources: dict[int, set[IndexMap]] = {}  # what an operand was computed from, point by point
    for position, step in enumerate(steps):
        if not step.is_elementwise or step.is_irregular:
            continue
        target, read = step.writes[0].index_map, {one for one in step.loads() if all(one.strides)}
        read = read.union(
            *(sources.get(w.operand, ()) for w in read if w.operand != target.operand)
        )
        moves = any(access.operand == target.operand and access != target for access in read)
        if not moves:
            sources[target.operand] = read | sources.get(target.operand, set())
            continue
        if math.prod(step.sizes) < FEWEST_POINTS:
            continue
        sources.clear()
        if _is_in_rows(step.sizes, target):
            found[target.operand].append(position)
    return found


def _is_in_rows(sizes: Sequence[int], access: IndexMap) -> bool:
    """Whether it visits contiguous rows, in the order of memory."""
    inner = zip(sizes[1:], access.strides[1:], access.strides, strict=False)
    return access.strides[-1:] == (1,) and all(n * stride <= outer for n, stride, outer in inner)


def _touched(steps: Sequence[Step], operand: int) -> Interval | None:
    """From the first to the last element that the steps use, if that is known and can be copied."""
    ends, dtypes = list[int](), set()
    for step in steps:
        for access in (access for access in step.index_maps() if access.operand == operand):
            gathers = step.gathered or step.contractions  # a window reaches past its operand
            is_partial = step.parts > 1 and access == step.writes[0].index_map
            if gathers or step.is_irregular or is_partial:
                return None
            moves = [(size - 1) * s for size, s in zip(step.sizes, access.strides, strict=True)]
            ends += (access.offset + sum(side(move, 0) for move in moves) for side in (min, max))
            dtypes.add(access.dtype)
    is_exact = len(dtypes) == 1 and dtypes.pop() in _COPIED_EXACTLY
    return Interval(min(ends), max(ends) + 1) if is_exact else None


def _gaps(sizes: tuple[int, ...], access: IndexMap, touched: Interval) -> list[Area]:
    """All of `touched` that the access misses: between its rows and planes, before and after."""
    gaps, length = [], sizes[-1]
    for dim in reversed(range(len(sizes) - 1)):
        between = IndexMap(*access[:2], access.offset + length, (*access.strides[: dim + 1], 1))
        gaps.append(((*sizes[:dim], sizes[dim] - 1, access.strides[dim] - length), between))
        length += (sizes[dim] - 1) * access.strides[dim]
    for start, stop in ((touched.start, access.offset), (access.offset + length, touched.stop)):
        gaps.append(((stop - start,), access._replace(offset=start, strides=(1,))))
    return [gap for gap in gaps if 0 not in gap[0]]
