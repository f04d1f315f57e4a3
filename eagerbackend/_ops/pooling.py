"""Max, average and adaptive average pooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from eagerbackend._core.dtypes import FLOATS
from eagerbackend._ir.step import contiguous_strides
from eagerbackend._ir.value import Value, apply, constant, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops import windows
from eagerbackend._ops.rule import Call, require_dtype, rule
from eagerbackend._ops.windows import Slide


def _slides(count: int, x: Value, outputs: Sequence[int], *settings: Sequence[int]) -> list[Slide]:
    taps, stride, padding, dilation = settings
    require_dtype(x.dtype, FLOATS)
    return windows.slides(
        x.shape[-count:], outputs[-count:], taps, stride or taps, padding, dilation
    )


def _input_position(call: Call, along: list[Slide]) -> tuple[Value, Value]:
    """For each (output, tap, ...): the flat input position, and whether it is inside the input."""
    shape = [size for s in along for size in (s.outputs, s.taps)]
    position, inside = constant(0, call.index_dtype), constant(True, "bool")
    for i, (s, stride) in enumerate(
        zip(along, contiguous_strides([s.inputs for s in along]), strict=True)
    ):
        steps = [0] * (2 * i) + [s.stride, s.dilation] + [0] * (len(shape) - 2 * i - 2)
        own = call.positions(shape, steps, -s.padding)
        fits = (own >= 0) & (own < call.number(s.inputs, own.dtype))
        own = own * call.number(stride, own.dtype)
        position, inside = position + own, inside & fits
    return position, inside


def _max_pool(count: int, call: Call, x: Value, *settings: Any) -> tuple[Value, Value]:
    along = _slides(count, x, call.shapes[0], *settings[:4])
    taps = windows.taps_of_outputs(call, x, along, -math.inf).widened()
    dims = windows.tap_dims(taps.rank, count)
    best = call.reduce("max", taps, dims)
    position, inside = _input_position(call, along)
    # Torch picks the first maximum, but the last NaN.
    rank = where(f.isnan(taps), -1 - position, where(taps.eq(best) & inside, position, 2**31 - 1))
    winner = call.reduce("min", rank, dims)
    return best.squeeze(dims), where(winner < 0, -1 - winner, winner).squeeze(dims)


def _max_pool_backward(count: int, call: Call, grad: Value, x: Value, *settings: Any) -> Value:
    along = _slides(count, x, grad.shape, *settings[:4])
    grads = windows.outputs_of_inputs(call, grad, along).widened()
    winners = windows.outputs_of_inputs(call, settings[-1], along).to(call.index_dtype)
    dims = windows.tap_dims(grads.rank, count)
    own = call.positions(x.shape[-count:], contiguous_strides(x.shape[-count:]))
    own = own.unsqueeze(*range(1, 2 * count, 2))
    return call.sum(where(winners.eq(own), grads, 0), dims).squeeze(dims)


def _divisor(call: Call, along: list[Slide], padding_counts: bool, override: int | None) -> Value:
    work = call.accumulator(call.dtype)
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
    taps = windows.taps_of_outputs(call, x, along)
    dims = windows.tap_dims(taps.rank, count)
    return call.sum(taps, dims).squeeze(dims) / _divisor(call, along, *settings[4:])


def _average_pool_backward(count: int, call: Call, grad: Value, x: Value, *settings: Any) -> Value:
    along = _slides(count, x, grad.shape, *settings[:3], [1])
    divisor = _divisor(call, along, *settings[4:])
    shares = windows.outputs_of_inputs(call, grad.to(divisor.dtype) / divisor, along)
    dims = windows.tap_dims(shares.rank, count)
    return call.sum(shares, dims).squeeze(dims)


def _adaptive_means(call: Call, x: Value, shape: Sequence[int], *, backward: bool) -> Value:
    """One dimension at a time: each output is the mean of a run of inputs."""
    require_dtype(x.dtype, FLOATS)
    x = x.widened()
    for dim in (dim for dim in range(x.rank) if x.shape[dim] != shape[dim]):
        x = x.unsqueeze(dim + backward)
        pair = (x.shape[dim], shape[dim]) if backward else (shape[dim], x.shape[dim + 1])
        box = (*pair, *[1] * (x.rank - dim - 2))
        output, position = call.coordinate(box, 0), call.coordinate(box, 1)
        outputs, inputs = (call.number(size, output.dtype) for size in pair)
        start = apply("quotient", output * inputs, outputs)
        end = apply("quotient", (output + 1) * inputs + outputs - 1, outputs)
        shares = where((position >= start) & (position < end), x / (end - start).to(x.dtype), 0)
        summed = [dim if backward else dim + 1]
        x = call.sum(shares, summed).squeeze(summed).to(x.dtype)
    return x


_pool = functools.partial(rule, gpu_only=True, exact_probe=True)
for _count in (2, 3):
    _pool(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))
    _pool(f"max_pool{_count}d_with_indices_backward")(functools.partial(_max_pool_backward, _count))
    _pool(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    _pool(f"avg_pool{_count}d_backward")(functools.partial(_average_pool_backward, _count))
    _pool(f"_adaptive_avg_pool{_count}d")(
        lambda call, x, _: _adaptive_means(call, x, call.shapes[0], backward=False)
    )
    _pool(f"_adaptive_avg_pool{_count}d_backward")(
        lambda call, grad, x: _adaptive_means(call, grad, x.shape, backward=True)
    )
