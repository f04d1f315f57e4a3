"""Ops that only rearrange elements: joining, padding, flipping, rolling, repeating."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from eagerbackend._graph.value import Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.indexing import put_along, take_along
from eagerbackend._ops.rule import Call, require, rule

_on_gpu = functools.partial(rule, gpu_only=True, exact_probe=True)


@_on_gpu("cat")
def _cat(call: Call, pieces: Sequence[Value], dim: int) -> Value:
    result, start = call.result(0, call.shapes[0]), 0
    dim %= result.rank
    for piece in (piece for piece in pieces if 0 not in piece.shape):
        call.write(result.narrow(dim, start, piece.shape[dim]), piece)
        start += piece.shape[dim]
    return result


@_on_gpu("stack")
def _stack(call: Call, pieces: Sequence[Value], dim: int) -> Value:
    return _cat(call, [piece.unsqueeze(dim) for piece in pieces], dim)


@_on_gpu("flip", exact_probe=False)
def _flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in (dim % x.rank for dim in dims if x.rank):
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@_on_gpu("roll")
def _roll(call: Call, x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    require(x.rank and (dims or x.rank == 1), "it rolls the flattened tensor")
    for shift, dim in zip(shifts, dims or [0], strict=True):
        dim, x = dim % x.rank, call.materialize(x) if x.args else x
        size = x.shape[dim]
        source = call.positions([size], [1], -(shift % size)).along(dim, x.rank)
        wrapped = source + call.number(size, source.dtype)
        x = take_along(call, x, dim, where(source < 0, wrapped, source))
    return x


@_on_gpu("repeat")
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


@_on_gpu("constant_pad_nd")
def _constant_pad(call: Call, x: Value, padding: Sequence[int], filler: Any) -> Value:
    result = inside = call.result(0, call.shapes[0])
    call.write(result, filler if isinstance(filler, Value) else result.like(filler))
    for dim, before, after in _pairs(x, padding):
        length = max(x.shape[dim] + min(before, 0) + min(after, 0), 0)
        x, inside = (
            x.narrow(dim, max(-before, 0), length),
            inside.narrow(dim, max(before, 0), length),
        )
    call.write(inside, x)
    return result


def _register_edge_pad(kind: str, source_of: Callable[[Value, Value], Value]) -> None:
    """`source_of(position, last)` is where a position outside the input takes its value from."""

    def sources(call: Call, x: Value, dim: int, before: int, after: int) -> Value:
        position = call.positions([before + x.shape[dim] + after], [1], -before).along(dim, x.rank)
        return source_of(position, call.number(x.shape[dim] - 1, position.dtype))

    @_on_gpu(" ".join(f"{kind}_pad{n}d" for n in (1, 2, 3)))
    def forward(call: Call, x: Value, padding: Sequence[int]) -> Value:
        for dim, before, after in _pairs(x, padding):
            x = call.materialize(x) if x.args else x
            x = take_along(call, x, dim, sources(call, x, dim, before, after))
        return x

    @_on_gpu(" ".join(f"{kind}_pad{n}d_backward" for n in (1, 2, 3)))
    def backward(call: Call, grad: Value, x: Value, padding: Sequence[int]) -> Value:
        grad = grad.widened()
        for dim, before, after in _pairs(x, padding):
            total = call.temporary(grad.dtype, (*grad.shape[:dim], *x.shape[dim:]))
            call.write(total, total.like(0))
            put_along(call, total, dim, sources(call, x, dim, before, after), grad, accumulate=True)
            grad = total
        return grad


_register_edge_pad("reflection", lambda position, last: last - abs(last - abs(position)))
_register_edge_pad("replication", lambda position, last: f.clamp(position, 0, last))


@_on_gpu("cumsum", exact_probe=False)
def _cumsum(call: Call, x: Value, dim: int, **_: Any) -> Value:
    """Each result is a sum of its own, which suits short rows such as attention masks."""
    require(x.rank and x.shape[dim] <= 1024 and x.dtype != "f16", "its rows are long")
    dim, x = dim % x.rank, x.to(call.dtype)
    x = (x.widened() if x.is_float or x.dtype == "i64" else x.to("i32")).unsqueeze(dim)
    box = (x.shape[dim + 1],) * 2 + (1,) * (x.rank - dim - 2)
    earlier = call.positions(box, (1, -1, *[0] * (len(box) - 2))) >= 0
    return call.sum(where(earlier, x, 0), [dim + 1]).squeeze([dim + 1])
