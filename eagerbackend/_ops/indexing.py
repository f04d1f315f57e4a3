"""Positions that data decides, and the ops that read there: gather, embedding and their kin."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from eagerbackend._core.sizes import larger
from eagerbackend._ir.value import Value, broadcast_map, broadcast_shapes, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.losses import MEAN, NONE
from eagerbackend._ops.rule import Bound, Call, gpu_rule, require, rule

# On the host, checking the indices of a kernel costs more than torch takes for fewer elements.
FEWEST_MOVED = 1 << 17
LEAST_ROW = 16  # that fills a vector
MASK_INDEX = "its index is a mask"


def _is_index(index: Any) -> bool:
    return str(index.dtype).endswith(("int32", "int64"))


def is_mask(indices: Sequence[Any]) -> bool:
    return len(indices) == 1 and str(getattr(indices[0], "dtype", "")).endswith("bool")


def picks_many(x: Any, indices: Sequence[Any]) -> bool:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or not all(map(_is_index, given.values())):
        return False
    picks = functools.reduce(larger, (math.prod(index.shape) for index in given.values()))
    each = math.prod(n for dim, n in enumerate(x.shape) if dim not in given)
    return picks * each >= FEWEST_MOVED


def selects_many(x: Any, dim: int, index: Any) -> bool:
    return bool(x.shape) and picks_many(x, [*[None] * (dim % len(x.shape)), index])


def has_many_places(x: Any, dim: int, index: Any, *_: Any) -> bool:
    return math.prod(index.shape) >= FEWEST_MOVED


def checked(
    call: Call, index: Value, size: int, *, wraps: bool = False, ignored: int | None = None
) -> Value:
    """An index for which torch raises if it is outside `size`; a negative one may count back."""
    require(index.dtype in ("i32", "i64"), MASK_INDEX)
    require(size, "its input is empty")
    limit = call.number(size, index.dtype)
    if index.op == "load":
        call.bounds.append(Bound(index.attr.operand, -size if wraps else 0, size, ignored))
    if ignored is not None:
        index = where(index.ne(call.number(ignored, index.dtype)), index, 0)
    index = where(index < 0, index + limit, index) if wraps else index
    call.forbid((index < 0) | (index >= limit))
    return index


def shift_along(call: Call, x: Value, dim: int, index: Value) -> Value:
    """How far `index` moves along `dim` of the operand `x`; never out of it, whatever its data."""
    inside = f.clamp(index.to(call.index_dtype), 0, call.number(x.shape[dim] - 1, call.index_dtype))
    return inside * call.number(x.attr.strides[dim], call.index_dtype)


def moved(origin: Value, shift: Value) -> Value:
    shape = broadcast_shapes(origin.shape, shift.shape)
    return Value("load", origin.dtype, shape, (shift,), broadcast_map(origin, shape))


def take_along(call: Call, x: Value, dim: int, index: Value) -> Value:
    return take_at(call, x, {dim: index})


def take_at(call: Call, x: Value, indices: Mapping[int, Value]) -> Value:
    """Each index has the rank of the operand `x`, and broadcasts with its other dimensions."""
    shifts = [shift_along(call, x, dim, index) for dim, index in indices.items()]
    for dim in indices:
        x = x.narrow(dim, 0, 1)
    return moved(x, functools.reduce(Value.__add__, shifts)) if shifts else x


def at_least_1d(x: Value) -> Value:
    return x if x.rank else x.unsqueeze(0)


def cropped(x: Value, shape: Sequence[int], but: int = -1) -> Value:
    for dim, size in enumerate(shape):
        x = x if dim == but else x.narrow(dim, 0, size)
    return x


@gpu_rule("gather", beats_native=lambda _, *arguments: has_many_places(*arguments))
def _gather(call: Call, x: Value, dim: int, index: Value, **_: Any) -> Value:
    x, wide = at_least_1d(x), at_least_1d(index)
    dim %= x.rank
    taken = take_along(call, cropped(x, wide.shape, dim), dim, checked(call, wide, x.shape[dim]))
    return taken if index.rank else taken.squeeze([0])


@gpu_rule("index_select", beats_native=lambda _, *arguments: selects_many(*arguments))
def _index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    if not x.rank:
        checked(call, index, 1)
        return x
    dim %= x.rank
    index = checked(call, at_least_1d(index), x.shape[dim])
    return take_along(call, x, dim, index.along(dim, x.rank))


@gpu_rule("embedding", beats_native=lambda _, table, index, *rest: picks_many(table, [index]))
def _embedding(call: Call, table: Value, index: Value, *_: Any) -> Value:
    return _index(call, table, [index], wraps=False)


def advanced(call: Call, x: Value, indices: dict[int, Value]) -> tuple[Value, Value, list[int]]:
    """For numpy-style indexing: each point's origin and shift, and the index dimensions."""
    dims = sorted(indices)
    block = broadcast_shapes(*(index.shape for index in indices.values()))
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    inserted = list(range(first, first + len(block)))
    origin = x.squeeze(dims).unsqueeze(*inserted)
    others = [dim for dim in range(origin.rank) if dim not in inserted]
    shifts = (shift_along(call, x, dim, index) for dim, index in indices.items())
    shift = functools.reduce(Value.__add__, shifts).expand(block).unsqueeze(*others)
    return origin, shift, inserted


def pick(call: Call, x: Value, indices: Sequence[Value]) -> Value:
    """``x[..., *indices]``, each clamped to its dimension."""
    x = x if x.op == "load" and not x.args else call.materialize(x)
    return moved(*advanced(call, x, dict(enumerate(indices, x.rank - len(indices))))[:2])


def checked_by_dim(
    call: Call, x: Value, indices: Sequence[Value | None], wraps: bool
) -> dict[int, Value]:
    given = ((dim, index) for dim, index in enumerate(indices) if index is not None)
    return {dim: checked(call, index, x.shape[dim], wraps=wraps) for dim, index in given}


@gpu_rule("index", beats_native=lambda _, *arguments: picks_many(*arguments))
def _index(call: Call, x: Value, indices: Sequence[Value | None], wraps: bool = True) -> Value:
    origin, shift, _ = advanced(call, x, given := checked_by_dim(call, x, indices, wraps))
    if call.target.is_host and len(given) > 1 and 1 < math.prod(origin.shape) < LEAST_ROW:
        shift = call.materialize(shift)  # or each element of a row would work it out anew
    return moved(origin, shift)


def _class_terms(
    call: Call, x: Value, target: Value, weight: Value | None, ignored: int
) -> tuple[int, Value, Value, Value]:
    """The class dimension; then, in the rank of `x`: the target, if it counts, its weight."""
    dim = min(x.rank - 1, 1)
    require(target.rank == x.rank - 1 and target.dtype == "i64", "its target is unusual")
    require(0 not in x.shape, "its input is empty")
    target = target.unsqueeze(dim)
    counts = target.ne(call.number(ignored, target.dtype))
    own = x.like(1) if weight is None else take_along(call, weight.along(dim, x.rank), dim, target)
    return dim, target, counts, where(counts, own, 0).widened()


@gpu_rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(
    call: Call, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> tuple[Value, Value]:
    dim, target, counts, weight = _class_terms(call, x, target, weight, ignored)
    checked(call, target, x.shape[dim], ignored=ignored)
    losses = where(counts, -take_along(call, x, dim, target).widened() * weight, 0)
    if reduction == NONE and x.rank > 1:
        return losses.squeeze([dim]), weight.like(0)
    dims = range(x.rank)
    total, total_weight = (call.sum(terms, dims).squeeze(dims) for terms in (losses, weight))
    total, total_weight = total.to(x.dtype), total_weight.to(x.dtype)
    return total / total_weight if reduction == MEAN else total, total_weight


@gpu_rule("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(call: Call, grad: Value, x: Value, *arguments: Any) -> Value:
    target, weight, reduction, ignored, total_weight = arguments
    dim, target, counts, weight = _class_terms(call, x, target, weight, ignored)
    grad = grad.widened().unsqueeze(dim) if reduction == NONE and x.rank > 1 else grad.widened()
    grad = grad / total_weight.widened() if reduction == MEAN else grad
    hit = counts & call.coordinate(x.shape, dim).eq(target.to(call.index_dtype))
    return where(hit, -grad * weight, 0)


@rule("multi_margin_loss", constants={"p": None}, has_indices=True)
def _multi_margin_loss(call: Call, x: Value, target: Value, p: float, *rest: Any) -> Value:
    margin, weight, reduction = rest
    require(0 not in x.shape, "its input is empty")
    rows = x.unsqueeze(*range(2 - x.rank))
    own = checked(call, at_least_1d(target), rows.shape[1]).unsqueeze(1)
    gap = margin.to(x.dtype) - take_along(call, rows, 1, own) + rows
    terms = gap if p == 1 else gap * gap
    if weight is not None:
        terms = terms * take_along(call, weight.unsqueeze(0), 1, own)
    counts = (gap > 0) & call.coordinate(rows.shape, 1).ne(own.to(call.index_dtype))
    total = call.sum(where(counts, terms, 0), dims := [1] if reduction == NONE else [0, 1])
    total /= call.number(rows.shape[1] * (rows.shape[0] if reduction == MEAN else 1), total.dtype)
    return total.squeeze(dims if target.rank else [0, 1])
