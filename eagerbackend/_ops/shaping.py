"""Ops that only rearrange elements: joining, padding, flipping, rolling, repeating.

A GPU reads a rolled or padded tensor through an index expression, which fuses with its readers. A
CPU has no fast gather, so it writes blocks, which `_schedule/forwarding.py` then reads through.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from eagerbackend._core.target import Target
from eagerbackend._ir.value import Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.collisions import put_along
from eagerbackend._ops.indexing import take_at
from eagerbackend._ops.rule import Call, gpu_rule, require, rule

_rearranging = functools.partial(gpu_rule, exact_probe=True)

# On the host, each piece of a result is a launch, and each new distance costs a plan. So a kernel
# takes few pieces, and moves large tensors by the short distances that recur in a loop.
FEWEST_ELEMENTS = 1 << 14
_FEW = 8
# A call of torch's kernel between two convolutions would fix their layouts.
_IMAGE_RANK, _FEWEST_IN_IMAGES = 4, 1 << 10


def _joins_few(_: Target, pieces: Sequence[Any], dim: int = 0) -> bool:
    return len(pieces) <= _FEW or (dim == 1 and len(pieces[0].shape) >= _IMAGE_RANK)


def _moves_little(_: Target, x: Any, distances: Sequence[int], *rest: Any) -> bool:
    is_short = len(distances) <= 6 and all(abs(distance) <= _FEW for distance in distances)
    fewest = _FEWEST_IN_IMAGES if len(x.shape) >= _IMAGE_RANK else FEWEST_ELEMENTS
    return is_short and math.prod(x.shape) >= fewest


def _folds_little(target: Target, grad: Any, x: Any, padding: Sequence[int]) -> bool:
    is_usual = x.dtype.is_floating_point and len(padding) <= 4 and min(padding, default=-1) >= 0
    return is_usual and _moves_little(target, x, padding)


class _Run(NamedTuple):
    """`length` places of a result from `start` on, which come from `source` on by `step`."""

    start: int
    length: int
    source: int
    step: int = 1


def _in_blocks(call: Call, x: Value, runs: Mapping[int, Sequence[_Run]]) -> Value:
    """Write the result as copies, by the runs along some dimensions."""
    result = call.result(0, call.shapes[0])
    for block in itertools.product(*runs.values()):
        target, source = result, x
        for dim, run in zip(runs, block, strict=True):
            target = target.narrow(dim, run.start, run.length)
            source = source.narrow(dim, run.source, run.length, run.step)
        call.write(target, source)
    return result


def _folded(call: Call, grad: Value, runs: Mapping[int, Sequence[_Run]]) -> Value:
    """The gradient of a padding by `_in_blocks`: each margin is added to its source."""
    result = call.result(0, call.shapes[0])
    middle_first = ((middle, before, after) for before, middle, after in runs.values())
    for number, block in enumerate(itertools.product(*middle_first)):
        target, terms, repeated = result, grad.widened(), []
        for dim, (start, length, source, step) in zip(runs, block, strict=True):
            if step < 0:  # so that the target runs forwards
                start, source = start + length - 1, source - length + 1
            terms = terms.narrow(dim, start, length, step or 1)
            target = target.narrow(dim, source, length if step else 1)
            repeated += [] if step else [dim]
        if 0 not in terms.shape:
            terms = call.reduce("sum", terms, repeated) if repeated else terms
            call.write(target, target.widened() + terms if number else terms)
    return result


@_rearranging("cat", beats_native=_joins_few)
def _cat(call: Call, pieces: Sequence[Value], dim: int) -> Value:
    result, start = call.result(0, call.shapes[0]), 0
    dim %= result.rank
    for piece in (piece for piece in pieces if 0 not in piece.shape):
        call.write(result.narrow(dim, start, piece.shape[dim]), piece)
        start += piece.shape[dim]
    return result


@_rearranging("stack", beats_native=_joins_few)
def _stack(call: Call, pieces: Sequence[Value], dim: int) -> Value:
    return _cat(call, [piece.unsqueeze(dim) for piece in pieces], dim)


@rule("narrow_copy", exact_probe=True)
def _narrow_copy(call: Call, x: Value, dim: int, start: int, length: int) -> Value:
    return x.narrow(dim % x.rank, start + x.shape[dim] * (start < 0), length)


@rule("flip")
def _flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in (dim % x.rank for dim in dims if x.rank):
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


def _positions(call: Call, x: Value, dim: int, before: int, after: int) -> Value:
    """Along `dim` of `x`, and so many places before and after it."""
    return call.positions([before + x.shape[dim] + after], [1], -before).along(dim, x.rank)


@_rearranging("roll", beats_native=_moves_little)
def _roll(call: Call, x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    require(x.rank and (dims or x.rank == 1), "it rolls the flattened tensor")
    totals: dict[int, int] = {}
    for shift, dim in zip(shifts, (dim % x.rank for dim in dims or [0]), strict=True):
        totals[dim] = (totals.get(dim, 0) + shift) % x.shape[dim]
    if call.target.is_host:
        runs = {
            d: (_Run(0, n, x.shape[d] - n), _Run(n, x.shape[d] - n, 0)) for d, n in totals.items()
        }
        return _in_blocks(call, x, runs)
    moved = {dim: _positions(call, x, dim, shift, -shift) for dim, shift in totals.items()}
    sizes = {dim: call.number(x.shape[dim], call.index_dtype) for dim in moved}
    return take_at(call, x, {d: where(at < 0, at + sizes[d], at) for d, at in moved.items()})


@rule("repeat", exact_probe=True)
def _repeat(call: Call, x: Value, counts: Sequence[int]) -> Value:
    result = tiles = call.result(0, call.shapes[0])
    x = x.unsqueeze(*range(len(counts) - x.rank))
    for dim in reversed(range(x.rank)):
        tiles = tiles.unflatten(dim, (counts[dim], x.shape[dim]))
    call.write(tiles, x.unsqueeze(*range(0, 2 * x.rank, 2)))
    return result


def _pairs(x: Value, padding: Sequence[int]) -> list[tuple[int, int, int]]:
    """(dimension, before, after), from torch's last-dimension-first list."""
    return [(x.rank - 1 - i, *padding[2 * i : 2 * i + 2]) for i in range(len(padding) // 2)]  # type: ignore[misc]


@_rearranging("constant_pad_nd", beats_native=_moves_little)
def _constant_pad(call: Call, x: Value, padding: Sequence[int], filler: Any) -> Value:
    result = inside = call.result(0, call.shapes[0])
    filler = result.like(filler).to(result.dtype)
    if 0 in x.shape:
        return filler.expand(result.shape)
    if call.target.is_gpu:
        places = {d: _positions(call, x, d, *ends) for d, *ends in _pairs(x, padding) if any(ends)}
        value = take_at(call, x, places)
        for dim, at in places.items():
            value = where((at >= 0) & (at < call.number(x.shape[dim], at.dtype)), value, filler)
        return value
    for dim, before, after in _pairs(x, padding):
        size, length = inside.shape[dim], max(x.shape[dim] + min(before, 0) + min(after, 0), 0)
        start = min(max(before, 0), size)
        call.write(inside.narrow(dim, 0, start), filler)
        call.write(inside.narrow(dim, start + length, size - start - length), filler)
        x, inside = x.narrow(dim, max(-before, 0), length), inside.narrow(dim, start, length)
    call.write(inside, x)
    return result


def _register_edge_pad(kind: str, step: int, source_of: Callable[[Value, Value], Value]) -> None:
    """`source_of(position, last)` is where a position outside the input takes its value from. That
    moves by `step` from one such position to the next."""

    def runs(size: int, before: int, after: int) -> Sequence[_Run]:
        require(before >= 0 and after >= 0, "it crops")
        first, last = _Run(0, before, -step * before, step), size - 1 + step
        return first, _Run(before, size, 0), _Run(before + size, after, last, step)

    def sources(call: Call, x: Value, dim: int, before: int, after: int) -> Value:
        position = _positions(call, x, dim, before, after)
        return source_of(position, call.number(x.shape[dim] - 1, position.dtype))

    @_rearranging(" ".join(f"{kind}_pad{n}d" for n in (1, 2, 3)), beats_native=_moves_little)
    def forward(call: Call, x: Value, padding: Sequence[int]) -> Value:
        if call.target.is_host:
            return _in_blocks(
                call, x, {d: runs(x.shape[d], *ends) for d, *ends in _pairs(x, padding)}
            )
        return take_at(call, x, {d: sources(call, x, d, *ends) for d, *ends in _pairs(x, padding)})

    @_rearranging(
        " ".join(f"{kind}_pad{n}d_backward" for n in (1, 2, 3)), beats_native=_folds_little
    )
    def backward(call: Call, grad: Value, x: Value, padding: Sequence[int]) -> Value:
        if call.target.is_host:
            return _folded(
                call, grad, {d: runs(x.shape[d], *ends) for d, *ends in _pairs(x, padding)}
            )
        grad = grad.widened()
        for dim, before, after in _pairs(x, padding):
            total = call.materialize(grad.like(0).expand((*grad.shape[:dim], *x.shape[dim:])))
            put_along(call, total, dim, sources(call, x, dim, before, after), grad, accumulate=True)
            grad = total
        return grad


_register_edge_pad("reflection", -1, lambda position, last: last - abs(last - abs(position)))
_register_edge_pad("replication", 0, lambda position, last: f.clamp(position, 0, last))


def _shuffled(call: Call, x: Value, side: int, *, to_space: bool) -> Value:
    """Moves squares of this `side` between the channels and the last two dimensions."""
    result, dim = call.result(0, call.shapes[0]), x.rank - 3
    deep, wide = (x, result) if to_space else (result, x)
    channels, height, width = wide.shape[dim], *deep.shape[-2:]
    deep = deep.unflatten(dim, (channels, side, side))
    deep = deep.permute(*range(dim), *(dim + i for i in (0, 3, 1, 4, 2)))
    wide = wide.unflatten(dim + 2, (width, side)).unflatten(dim + 1, (height, side))
    is_by_rows = result.attr.memory_order[-1] == result.rank - 1
    if to_space and call.target.is_host and is_by_rows and side <= _FEW:  # vectors along the width
        for column in range(side):
            call.write(*(x.narrow(x.rank - 1, column, 1) for x in (wide, deep)))
    else:
        call.write(*((wide, deep) if to_space else (deep, wide)))
    return result


rule("pixel_shuffle", exact_probe=True)(functools.partial(_shuffled, to_space=True))
rule("pixel_unshuffle", exact_probe=True)(functools.partial(_shuffled, to_space=False))


@rule("channel_shuffle", exact_probe=True)
def _channel_shuffle(call: Call, x: Value, groups: int) -> Value:
    result, each = call.result(0, x.shape), x.shape[1] // groups
    dealt = x.unflatten(1, (groups, each)).permute(0, 2, 1, *range(3, x.rank + 1))
    call.write(result.unflatten(1, (each, groups)), dealt)
    return result
