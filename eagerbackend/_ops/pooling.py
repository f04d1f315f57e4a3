"""Max and average pooling, their adaptive forms, unpooling, and windows as columns."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from eagerbackend._core.dtypes import FLOATS, widened
from eagerbackend._core.target import Target
from eagerbackend._ir.step import contiguous_strides
from eagerbackend._ir.value import Value, apply, constant, where
from eagerbackend._ops import cpu_pooling, windows
from eagerbackend._ops import formulas as f
from eagerbackend._ops.collisions import put_shifted
from eagerbackend._ops.indexing import LEAST_ROW, checked, pick, take_along
from eagerbackend._ops.rule import Call, gpu_rule, require, require_dtype, rule
from eagerbackend._ops.windows import Slide

_MOST_PHASES, _MOST_READERS = 16, 9


def _slides(count: int, x: Value, outputs: Sequence[int], *settings: Sequence[int]) -> list[Slide]:
    taps, stride, padding, dilation = settings
    require_dtype(x.dtype, FLOATS)
    return windows.slides(
        x.shape[-count:], outputs[-count:], taps, stride or taps, padding, dilation
    )


def _input_position(call: Call, along: list[Slide]) -> tuple[Value, Value]:
    """For each (output, tap, ...): the flat input position, and whether torch can pick it.

    It starts from the first tap past the leading padding, also if that is past the input too.
    """
    require(math.prod(s.inputs for s in along) < 2**31, "its positions need over 32 bits")
    position, counts = constant(0, "i32"), constant(True, "bool")
    strides = contiguous_strides([s.inputs for s in along])
    for own, stride in zip(windows.inputs_of_taps(call, along), strides, strict=True):
        own = own.to(position.dtype)
        position = position + own * call.number(stride, own.dtype)
        counts = counts & (own >= 0)
    return position, counts


def _max_pool(count: int, call: Call, x: Value, *settings: Any) -> tuple[Value, Value]:
    along = _slides(count, x, call.shapes[0], *settings[:4])
    if call.target.is_host:
        by_dim = dict(enumerate(along, x.rank - count))
        best = cpu_pooling.pooled(call, "max", x, by_dim)
        return best, cpu_pooling.first_maxima(call, x, by_dim, best, *_input_position(call, along))
    taps = windows.taps_of_outputs(call, x, along, -math.inf).widened()
    return _first_maximum(call, taps, count, *_input_position(call, along))


def _first_maximum(
    call: Call, taps: Value, count: int, position: Value, counts: Value
) -> tuple[Value, Value]:
    dims = windows.tap_dims(taps.rank, count)
    best = call.reduce("max", taps, dims)
    # Torch picks the first maximum, but the last NaN.
    rank = where(f.isnan(taps), -1 - position, where(taps.eq(best) & counts, position, 2**31 - 1))
    winner = call.reduce("min", rank, dims)
    return best.squeeze(dims), where(winner < 0, -1 - winner, winner).squeeze(dims)


def _max_pool_backward(count: int, call: Call, grad: Value, x: Value, *settings: Any) -> Value:
    along = _slides(count, x, grad.shape, *settings[:4])
    if call.target.is_host:
        result, by_dim = call.result(0, x.shape), dict(enumerate(along, x.rank - count))
        cpu_pooling.spread_to_winners(call, grad, settings[-1], result, by_dim)
        return result
    outputs, _, exists = windows.readers(call, along)
    grads = pick(call, grad, outputs).widened()
    winners = pick(call, settings[-1], outputs).to(call.index_dtype)
    dims = windows.tap_dims(grads.rank, count)
    own = call.positions(x.shape[-count:], contiguous_strides(x.shape[-count:]))
    own = own.unsqueeze(*range(1, 2 * count, 2))
    return call.sum(where(exists & winners.eq(own), grads, 0), dims).squeeze(dims)


def _divisor(call: Call, along: list[Slide], padding_counts: bool, override: int | None) -> Value:
    work = widened(call.dtype)
    divisor = call.number(override or 1, work)
    for i, s in enumerate(along if override is None else []):
        start = call.positions([s.outputs], [s.stride], -s.padding).along(i, len(along))
        margin = s.padding if padding_counts else 0
        low, high, taps = (
            call.number(n, start.dtype) for n in (-margin, s.inputs + margin, s.taps)
        )
        divisor = divisor * (f.minimum(start + taps, high) - f.maximum(start, low)).to(work)
    return divisor


def _average_pool(count: int, call: Call, x: Value, *settings: Any) -> Value:
    along = _slides(count, x, call.shapes[0], *settings[:3], [1])
    if call.target.is_host:
        total = cpu_pooling.pooled(call, "sum", x, dict(enumerate(along, x.rank - count)))
        return call.materialize(total / _divisor(call, along, *settings[4:]), x.attr.memory_order)
    taps = windows.taps_of_outputs(call, x, along)
    dims = windows.tap_dims(taps.rank, count)
    return call.sum(taps, dims).squeeze(dims) / _divisor(call, along, *settings[4:])


def _average_pool_backward(count: int, call: Call, grad: Value, x: Value, *settings: Any) -> Value:
    along = _slides(count, x, grad.shape, *settings[:3], [1])
    divisor = _divisor(call, along, *settings[4:])
    if call.target.is_host:
        result = call.result(0, x.shape)
        each = call.materialize(grad.to(divisor.dtype) / divisor, result.attr.memory_order)
        cpu_pooling.spread(call, each, result, dict(enumerate(along, x.rank - count)))
        return result
    outputs, _, exists = windows.readers(call, along)
    shares = where(exists, pick(call, grad.to(divisor.dtype) / divisor, outputs), 0)
    dims = windows.tap_dims(shares.rank, count)
    return call.sum(shares, dims).squeeze(dims)


def _runs(call: Call, count: int, length: int) -> tuple[Value, Value]:
    """The starts and ends of `count` even runs that cover `length` places, rounded outwards."""
    work = call.index_dtype if (count + 1) * (length + 1) < 2**31 else "i64"
    runs, places = call.number(count, work), call.number(length, work)
    before = call.coordinate([count], 0).to(work) * places
    start = apply("quotient", before, runs)
    end = apply("quotient", before + places + runs - 1, runs)
    return start.to(call.index_dtype), end.to(call.index_dtype)


def _run_places(call: Call, count: int, length: int, dim: int, rank: int) -> tuple[Value, Value]:
    """With the runs along `dim`: their places along the next, which may overshoot, and ends."""
    longest = length // count if length % count == 0 else min(length // count + 2, length)
    start, end = (edge.along(dim, rank) for edge in _runs(call, count, length))
    return start + call.coordinate([longest], 0).along(dim + 1, rank), end


def _run_sums(call: Call, x: Value, shape: Sequence[int], order: Sequence[int]) -> Value:
    """One dimension at a time, each result is the sum of its run of `x`. A CPU's loops have this
    `order`."""
    # Shrinking first keeps what lies in between no larger than the input or the result.
    for dim in sorted(range(x.rank), key=lambda dim: shape[dim] > x.shape[dim]):
        count, length = shape[dim], x.shape[dim]
        if count == length:
            continue
        x = x if x.op == "load" else call.materialize(x, order)
        if order and length % count == 0:
            run = Slide(length, count, length // count, length // count, 0, 1)
            x = cpu_pooling.pooled(call, "sum", x, {dim: run})
            continue
        position, end = _run_places(call, count, length, dim, x.rank + 1)
        terms = where(position < end, take_along(call, x.unsqueeze(dim), dim + 1, position), 0)
        if order:
            terms = terms.permute(*(d for d in range(terms.rank) if d != dim + 1), dim + 1)
            x = cpu_pooling.over_taps(call, "sum", terms.widened(), order)
        else:
            x = call.sum(terms, [dim + 1]).squeeze([dim + 1])
    return x


def _over_run_lengths(call: Call, y: Value, inputs: Sequence[int]) -> Value:
    y = y.widened()
    for dim in (dim for dim in range(y.rank) if y.shape[dim] != inputs[dim]):
        start, end = _runs(call, y.shape[dim], inputs[dim])
        y = y / (end - start).to(y.dtype).along(dim, y.rank)
    return y


def _adaptive_pool(call: Call, x: Value, _: Any) -> Value:
    require_dtype(x.dtype, FLOATS)
    require(0 not in x.shape, "its input is empty")
    order = x.attr.memory_order if call.target.is_host else ()
    return _over_run_lengths(call, _run_sums(call, x, call.shapes[0], order), x.shape)


def _adaptive_pool_backward(call: Call, grad: Value, x: Value) -> Value:
    """The outputs whose runs hold an input are that input's run of the outputs."""
    require_dtype(x.dtype, FLOATS)
    require(0 not in grad.shape, "its gradient is empty")
    order = [0, *range(2, x.rank), 1] if call.target.is_host else ()  # its vectors cannot gather
    return _run_sums(call, _over_run_lengths(call, grad, x.shape), x.shape, order)


def _has_floats(_: Target, x: Any, *rest: Any) -> bool:
    return x.dtype.is_floating_point and 0 not in x.shape and math.prod(x.shape[-3:]) < 2**30


def _per_dim(count: int, setting: Sequence[int]) -> list[int]:
    return list(setting) * (count if len(setting) == 1 else 1)


def _has_few_phases(count: int, target: Target, _: Any, x: Any, *settings: Any) -> bool:
    taps, stride = settings[:2]
    return _has_floats(target, x) and 0 < math.prod(_per_dim(count, stride or taps)) <= _MOST_PHASES


def _has_few_readers(count: int, target: Target, grad: Any, x: Any, *settings: Any) -> bool:
    """Each input asks all windows that hold it, where torch makes one write for each window."""
    taps, stride, _, dilation, *_ = settings
    if not _has_few_phases(count, target, grad, x, taps, stride) or {*dilation} != {1}:
        return False
    sides = zip(_per_dim(count, taps), _per_dim(count, stride or taps), strict=False)
    most = _MOST_READERS if x.dtype.itemsize >= 4 else 1  # torch rounds each partial sum
    return math.prod(math.ceil(size / step) for size, step in sides) <= most


def _has_many_channels(count: int, target: Target, grad: Any, x: Any) -> bool:
    """Of an image that convolutions may store with its channels last."""
    return _has_floats(target, grad) and len(x.shape) == count + 2 and x.shape[1] >= LEAST_ROW


def _adaptive_max_pool(count: int, call: Call, x: Value, _: Any) -> tuple[Value, Value]:
    """A short run repeats its last element."""
    require_dtype(x.dtype, FLOATS)
    require(0 < math.prod(x.shape[-count:]) < 2**31, "its positions need over 32 bits")
    places, position = [], constant(0, "i32")
    for i, (runs, length) in enumerate(zip(call.shapes[0][-count:], x.shape[-count:], strict=True)):
        place, end = _run_places(call, runs, length, 2 * i, 2 * count)
        places.append(f.minimum(place, end - 1))
        position = position * call.number(length, "i32") + places[-1].to("i32")
    taps = pick(call, x, places).widened()
    return _first_maximum(call, taps, count, position, constant(True, "bool"))


def _blocks(image: Sequence[int], *settings: Sequence[int]) -> list[Slide]:
    taps, dilation, padding, stride = settings
    along = windows.slides(image[-2:], (0, 0), taps, stride, padding, dilation)
    return [s._replace(outputs=(s.inputs + 2 * s.padding - s.span) // s.stride + 1) for s in along]


@rule("im2col", exact_probe=True)
def _unfold(call: Call, x: Value, *settings: Sequence[int]) -> Value:
    along, result = _blocks(x.shape, *settings), call.result(0, call.shapes[0])
    batch = result.rank - 2
    blocks = result.unflatten(batch + 1, [s.outputs for s in along])
    blocks = blocks.unflatten(batch, [x.shape[-3], *(s.taps for s in along)])
    order = (*range(batch), *(batch + dim for dim in (0, 3, 1, 4, 2)))
    call.write(blocks.permute(*order), windows.taps_of_outputs(call, x, along))
    return result


@gpu_rule("col2im", exact_probe=True)
def _fold(call: Call, x: Value, _: Any, *settings: Sequence[int]) -> Value:
    along, batch = _blocks(call.shapes[0], *settings), x.rank - 2
    x = x.unflatten(batch + 1, [s.outputs for s in along])
    x = x.unflatten(batch, [call.shapes[0][batch], *(s.taps for s in along)])
    outputs, taps, exists = windows.readers(call, along)
    terms = where(exists, pick(call, x, [*taps, *outputs]), 0).promoted()
    return call.sum(terms, dims := windows.tap_dims(terms.rank, 2)).squeeze(dims)


def _placed(call: Call, count: int, x: Value, place: Value, *, accumulate: bool) -> Value:
    """Zeros, with `x` at flat places of each image. In either of torch's layouts, those are evenly
    spaced."""
    result, serial = call.result(0, call.shapes[0]), range(x.rank - count, x.rank)
    step = next((result.attr.strides[d] for d in reversed(serial) if result.shape[d] > 1), 0)
    last, step = (call.number(n, call.index_dtype) for n in (_area(call, count) - 1, step))
    shift = f.clamp(place.to(call.index_dtype), 0, last) * step
    call.write(result, result.like(0))
    put_shifted(call, result.squeeze(serial).unsqueeze(*serial), shift, x, serial, accumulate)
    return result


def _area(call: Call, count: int) -> int:
    return math.prod(call.shapes[0][-count:])


def _unpool(count: int, call: Call, x: Value, index: Value, *_: Any) -> Value:
    return _placed(call, count, x, checked(call, index, _area(call, count)), accumulate=False)


def _adaptive_max_pool_backward(count: int, call: Call, grad: Value, _: Any, index: Value) -> Value:
    require(grad.shape == index.shape, "its gradient is reshaped")
    return _placed(call, count, grad, index, accumulate=True)


_pool = functools.partial(gpu_rule, exact_probe=True)
_forward = functools.partial(_pool, beats_native=_has_floats)
for _count in (2, 3):
    _forward(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))
    _forward(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    _forward(f"_adaptive_avg_pool{_count}d")(_adaptive_pool)
    for _name, _lower, _judge in (
        (f"max_pool{_count}d_with_indices", _max_pool_backward, _has_few_readers),
        (f"avg_pool{_count}d", _average_pool_backward, _has_few_phases),
    ):
        _backward = _pool(f"{_name}_backward", beats_native=functools.partial(_judge, _count))
        _backward(functools.partial(_lower, _count))
    _is_wide = functools.partial(_has_many_channels, _count)
    _pool(f"_adaptive_avg_pool{_count}d_backward", beats_native=_is_wide)(_adaptive_pool_backward)
    _pool(f"max_unpool{_count}d")(functools.partial(_unpool, _count))
    _spreading = functools.partial(_adaptive_max_pool_backward, _count)
    _pool(f"adaptive_max_pool{_count}d_backward")(_spreading)
    _adaptive = rule(f"adaptive_max_pool{_count}d", exact_probe=True)
    _adaptive(functools.partial(_adaptive_max_pool, _count))
