"""Writes at positions that data decides."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from eagerbackend._core.kernel import Accumulation, identity_of, kind_of
from eagerbackend._core.target import Target
from eagerbackend._ir.value import Value, constant, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops import indexing
from eagerbackend._ops.collisions import put_along, put_shifted
from eagerbackend._ops.indexing import at_least_1d, checked, cropped, is_mask
from eagerbackend._ops.rule import Call, gpu_rule, require

_MOST_SCATTERED = 64  # in a row; torch shares longer ones among its threads
_ACCUMULATIONS: dict[str, Accumulation] = {"amax": "max", "amin": "min"}
_ACCUMULATIONS |= {"sum": True, "mean": True, "prod": "prod", "add": True, "multiply": "prod"}

# Given a target of the result's shape, it writes a value at each of the op's places.
Put = Callable[[Value, Value, Accumulation], None]


def _has_few_columns(x: Any, dim: int) -> bool:
    return dim == 0 and math.prod(x.shape[1:]) <= _MOST_SCATTERED and _has_quick_rows(x, 1)


def _has_quick_rows(x: Any, indexed: int) -> bool:
    """A row is what follows the `indexed` dimensions. A short one has to be one masked move."""
    is_short = 1 < math.prod(x.shape[indexed:]) < indexing.LEAST_ROW
    return _has_wide_type(x) and (not is_short or x.strides[-1] == 1)


def _has_wide_type(x: Any) -> bool:
    return str(x.dtype).endswith(("32", "64"))


def _adds_many_rows(_: Target, x: Any, dim: int, index: Any, *rest: Any) -> bool:
    return _has_few_columns(x, dim) and indexing.selects_many(x, dim, index)


def _adds_many_elements(_: Target, x: Any, dim: int, index: Any, *rest: Any) -> bool:
    return _has_few_columns(x, dim) and indexing.has_many_places(x, dim, index)


def _starting_as(call: Call, x: Value) -> Value:
    """The result's memory, holding `x`. In place, it is `x` already."""
    result = call.result(0, x.shape)
    if result.attr != x.attr:
        call.write(result, x)
    return result


def _by_elements(call: Call, x: Value, dim: int, index: Value) -> Put:
    """`index` has a place along `dim` for each element of the source."""
    if 0 in index.shape:
        return lambda *_: None
    x, index = at_least_1d(x), at_least_1d(index)
    dim %= x.rank
    places = checked(call, index, x.shape[dim])

    def put(target: Value, source: Value, accumulate: Accumulation) -> None:
        source = source.to(x.dtype) if source.op == "argument" else source
        source = cropped(source, index.shape) if source.rank else source
        target = cropped(at_least_1d(target), index.shape, dim)
        put_along(call, target, dim, places, source, accumulate=accumulate)

    return put


def _by_slices(call: Call, x: Value, dim: int, index: Value, source: Value) -> Put:
    """`index` has a place for each of the source's slices across `dim`."""
    require(x.rank == source.rank, "an operand is 0-d")
    x = at_least_1d(x)
    dim %= x.rank
    places = checked(call, at_least_1d(index), x.shape[dim]).along(dim, x.rank)

    def put(target: Value, source: Value, accumulate: Accumulation) -> None:
        put_along(call, at_least_1d(target), dim, places, source, accumulate=accumulate)

    return put


def _written(call: Call, x: Value, put: Put, source: Value) -> Value:
    put(result := _starting_as(call, x), source, False)
    return result


def _reduced(
    call: Call,
    x: Value,
    put: Put,
    source: Value,
    kind: str,
    include_self: bool = True,
    *,
    rounds_each_term: bool = False,
) -> Value:
    """Narrow types are joined in a wider copy, but for floats of which torch `rounds_each_term`."""
    accumulate, wide = _ACCUMULATIONS[kind], x.promoted()
    is_in_place = wide.dtype == x.dtype or (rounds_each_term and x.is_float)
    result = _starting_as(call, x) if is_in_place else call.materialize(wide)
    if not include_self:
        put(result, constant(identity_of(kind_of(accumulate), wide.dtype), wide.dtype), False)
    put(result, source, accumulate)
    if kind == "mean":
        counts = call.materialize(result.like(int(include_self)).expand(x.shape))
        put(counts, result.like(1), True)
        total, divisor = result.to(x.dtype), f.maximum(counts.to(x.dtype), 1)
        call.write(result, total / divisor if x.is_float else f.floor_divide(total, divisor))
    return result


@gpu_rule("scatter")
def _scatter(
    call: Call, x: Value, dim: int, index: Value, source: Value, reduce: str = ""
) -> Value:
    put = _by_elements(call, x, dim, index)
    return _reduced(call, x, put, source, reduce) if reduce else _written(call, x, put, source)


@gpu_rule("scatter_add", beats_native=_adds_many_elements)
def _scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _reduced(call, x, _by_elements(call, x, dim, index), source, "sum")


@gpu_rule("scatter_reduce", beats_native=_adds_many_elements)
def _scatter_reduce(call: Call, x: Value, dim: int, index: Value, *rest: Any, **how: Any) -> Value:
    return _reduced(call, x, _by_elements(call, x, dim, index), *rest, **how)


@gpu_rule("index_reduce", beats_native=_adds_many_rows)
def _index_reduce(call: Call, x: Value, dim: int, index: Value, *rest: Any, **how: Any) -> Value:
    put = _by_slices(call, x, dim, index, rest[0])
    return _reduced(call, x, put, *rest, **how, rounds_each_term=True)


@gpu_rule("index_add", beats_native=_adds_many_rows)
def _index_add(
    call: Call, x: Value, dim: int, index: Value, source: Value, alpha: Any = None
) -> Value:
    """Torch hands some calls to `scatter_add`, and adds the slices of the others one by one."""
    scaled = source if alpha is None else source * alpha.to(source.dtype)
    is_plain = x.rank > 1 and alpha is None and index.dtype == "i64"
    is_scatter = is_plain and dim % x.rank in (0, x.rank - 1)
    put = _by_slices(call, x, dim, index, source)
    return _reduced(call, x, put, scaled, "sum", rounds_each_term=not is_scatter)


@gpu_rule("index_copy")
def _index_copy(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _written(call, x, _by_slices(call, x, dim, index, source), source)


def _fills_mask(
    x: Any, indices: Sequence[Any], values: Any, accumulate: Any = False, *_: Any
) -> bool:
    """``x[mask] = number``, for tensors and for values alike."""
    return is_mask(indices) and values.dtype == x.dtype and not values.shape and not accumulate


def _puts_many(
    _: Target, x: Any, indices: Sequence[Any], values: Any, accumulate: Any = False, *rest: Any
) -> bool:
    if is_mask(indices):
        return _fills_mask(x, indices, values, accumulate)
    adds_rows = accumulate and all(index is not None for index in indices)
    return adds_rows and _has_quick_rows(x, len(indices)) and indexing.picks_many(x, indices)


@gpu_rule("index_put _index_put_impl", beats_native=_puts_many)
def _index_put(
    call: Call, x: Value, indices: Sequence[Any], values: Value, accumulate: bool, *_: Any
) -> Value:
    if _fills_mask(x, indices, values, accumulate):
        mask = indices[0]
        return where(mask.unsqueeze(*range(mask.rank, x.rank)), values.to(x.dtype), x)
    result, given = _starting_as(call, x), indexing.checked_by_dim(call, x, indices, wraps=True)
    origin, shift, serial = indexing.advanced(call, result, given)
    require(values.rank <= origin.rank, "its values have extra dimensions")
    put_shifted(call, origin, shift, values, serial, accumulate)
    return result
