"""Writes at positions that data decides. Those that collide are made in torch's order."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from eagerbackend._core.kernel import Accumulation, identity_of, kind_of
from eagerbackend._core.target import Target
from eagerbackend._ir.trace import GPU_SERIAL_LIMIT
from eagerbackend._ir.value import Value, constant, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops import indexing
from eagerbackend._ops.indexing import at_least_1d, checked, cropped, is_mask, put_along
from eagerbackend._ops.rule import Call, gpu_rule, require

_MOST_SCATTERED = 64  # in a row; torch shares longer ones among its threads
_FEWEST_GPU_THREADS = 32
_ACCUMULATIONS: dict[str, Accumulation] = {"amax": "max", "amin": "min"}
_ACCUMULATIONS |= {"sum": True, "mean": True, "prod": "prod"}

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
        source = cropped(source, index.shape) if source.rank else source.to(x.dtype)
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


def _written(call: Call, x: Value, put: Put, source: Value, accumulate: Accumulation) -> Value:
    put(result := _starting_as(call, x), source, accumulate)
    return result


def _reduced(
    call: Call, x: Value, put: Put, source: Value, kind: str, include_self: bool = True
) -> Value:
    require(kind == "sum" or _has_wide_type(x), indexing.NO_ACCUMULATION)
    result, accumulate = _starting_as(call, x), _ACCUMULATIONS[kind]
    if not include_self:
        unit = identity_of(kind_of(accumulate), x.dtype)
        put(result, constant(unit, x.dtype), False)
    put(result, source, accumulate)
    if kind == "mean":
        counts = call.materialize(constant(int(include_self), x.dtype).expand(x.shape))
        put(counts, constant(1, x.dtype), True)
        divisor = f.maximum(counts, 1)
        call.write(result, result / divisor if x.is_float else f.floor_divide(result, divisor))
    return result


def _require_threads(call: Call, places: Value, dim: int) -> None:
    """A GPU is quicker to send the operands to the host than to take them one by one."""
    length = places.shape[dim] if places.rank else 1
    is_shared = math.prod(places.shape) >= length * _FEWEST_GPU_THREADS
    is_quick = call.target.is_host or length <= GPU_SERIAL_LIMIT or is_shared
    require(is_quick, "few threads would make all its writes")


@gpu_rule("scatter")
def _scatter(call: Call, x: Value, dim: int, index: Value, source: Value, **reduce: str) -> Value:
    require(not reduce, "it reduces")
    return _written(call, x, _by_elements(call, x, dim, index), source, False)


@gpu_rule("scatter_add", beats_native=_adds_many_elements)
def _scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _written(call, x, _by_elements(call, x, dim, index), source, True)


@gpu_rule("scatter_reduce", beats_native=_adds_many_elements)
def _scatter_reduce(call: Call, x: Value, dim: int, index: Value, *rest: Any, **how: Any) -> Value:
    _require_threads(call, index, dim)
    return _reduced(call, x, _by_elements(call, x, dim, index), *rest, **how)


@gpu_rule("index_reduce", beats_native=_adds_many_rows)
def _index_reduce(call: Call, x: Value, dim: int, index: Value, *rest: Any, **how: Any) -> Value:
    _require_threads(call, source := rest[0], dim)
    return _reduced(call, x, _by_slices(call, x, dim, index, source), *rest, **how)


@gpu_rule("index_add", beats_native=_adds_many_rows)
def _index_add(
    call: Call, x: Value, dim: int, index: Value, source: Value, alpha: Any = None
) -> Value:
    scaled = source if alpha is None else source * alpha.to(source.dtype)
    return _written(call, x, _by_slices(call, x, dim, index, source), scaled, True)


@gpu_rule("index_copy")
def _index_copy(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _written(call, x, _by_slices(call, x, dim, index, source), source, False)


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
    indexing.put_shifted(call, origin, shift, values, serial, accumulate)
    return result
