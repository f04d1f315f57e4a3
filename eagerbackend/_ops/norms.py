"""Layer, group, batch and weight normalisation, forward and backward."""

import math
from collections.abc import Sequence
from typing import Any

from eagerbackend._ir.step import contiguous_strides
from eagerbackend._ir.value import Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.reductions import centred_squares, count, mean, wide_moments
from eagerbackend._ops.rule import Call, gpu_rule, require, rule

Optional = Value | None
Gradients = tuple[Optional, Optional, Optional]


def _moments(call: Call, x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    require(count(x, dims), "it normalises no elements")
    centre, squares = centred_squares(call, x, dims)
    # Torch holds the squares' sum in this type too, so the two overflow together.
    return centre.to(x.dtype), squares.to(x.dtype) / call.number(count(x, dims), x.dtype)


def _inverse_deviation(variance: Value, eps: Value) -> Value:
    return 1 / f.sqrt(variance + eps.to(variance.dtype))


def _input_gradient(
    call: Call, grad: Value, normalised: Value, rstd: Value, dims: Sequence[int]
) -> Value:
    level = mean(call, grad, dims).to(grad.dtype)
    slope = mean(call, grad * normalised, dims).to(grad.dtype)
    return (grad - level - normalised * slope) * rstd


def _parameter_gradients(
    call: Call, grad: Value, normalised: Value, dims: Sequence[int]
) -> tuple[Optional, Optional]:
    weight, bias = (
        None if dtype is None else call.sum(terms, dims).squeeze(dims)
        for dtype, terms in zip(call.dtypes[1:], (grad * normalised, grad), strict=True)
    )
    return weight, bias


@rule("native_layer_norm")
def _layer_norm(
    call: Call, x: Value, shape: Sequence[int], weight: Optional, bias: Optional, eps: Value
) -> tuple[Value, Value, Value]:
    x = x.widened()
    centre, variance = _moments(call, x, range(x.rank - len(shape), x.rank))
    rstd = _inverse_deviation(variance, eps)
    return f.affine((x - centre) * rstd, weight, bias), centre, rstd


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    call: Call,
    grad: Value,
    x: Value,
    shape: Sequence[int],
    centre: Value,
    rstd: Value,
    weight: Optional,
    *_: Any,
) -> Gradients:
    grad, rstd, first = grad.widened(), rstd.widened(), x.rank - len(shape)
    require(centre.shape == x.shape[:first] + (1,) * len(shape), "its statistics are reshaped")
    normalised = (x.widened() - centre.widened()) * rstd
    to_input = None
    if call.dtypes[0]:
        to_input = _input_gradient(
            call, f.affine(grad, weight), normalised, rstd, range(first, x.rank)
        )
    return to_input, *_parameter_gradients(call, grad, normalised, range(first))


def _per_group_channel(parameter: Optional, x: Value) -> Optional:
    return None if parameter is None else parameter.along(1, x.rank - 1).grouped(x.shape[1])


def _goes_by_channels(call: Call, x: Value) -> bool:
    """Whether a CPU's vectors run along the channels, of which a group may have only a few."""
    is_last = x.attr.strides[1] == 1 and math.prod(x.shape[2:]) > 1 and 0 not in x.shape
    return call.target.is_host and x.dtype != "f64" and is_last


def _for_each_channel(call: Call, x: Value, by_group: Value) -> Value:
    """A value of each sample and group, laid out to broadcast with `x`."""
    spread = call.temporary(by_group.dtype, x.shape[:2])
    call.write(spread.grouped(by_group.shape[1]), by_group.unsqueeze(2))
    return spread.unsqueeze(*range(2, x.rank))


def _channel_sums(call: Call, terms: Value) -> Value:
    return call.sum(terms, places := range(2, terms.rank)).squeeze(places)


def _group_means(call: Call, x: Value, channel_sums: Value, groups: int) -> Value:
    total = call.sum(channel_sums.grouped(groups), [2]).squeeze([2])
    return total / call.number(math.prod(x.shape[1:]) // groups, total.dtype)


def _group_norm_by_channels(
    call: Call, x: Value, weight: Optional, bias: Optional, groups: int, eps: Value
) -> tuple[Value, Value, Value]:
    centre = _group_means(call, x, _channel_sums(call, x), groups)
    deviation = x.to(centre.dtype) - _for_each_channel(call, x, centre)
    variance = _group_means(call, x, _channel_sums(call, deviation * deviation), groups)
    centre, rstd = centre.to(x.dtype), _inverse_deviation(variance.to(x.dtype), eps)
    normalised = (x - _for_each_channel(call, x, centre)) * _for_each_channel(call, x, rstd)
    return f.affine(normalised, *_per_channel(x, weight, bias)), centre, rstd


def _group_gradients_by_channels(
    call: Call, grad: Value, x: Value, centre: Value, rstd: Value, weight: Optional
) -> Gradients:
    groups, rstd = rstd.shape[1], _for_each_channel(call, x, rstd.widened())
    normalised = (x - _for_each_channel(call, x, centre.widened())) * rstd
    sums = [_channel_sums(call, terms) for terms in (normalised * grad, grad)]
    means = (_group_means(call, x, f.affine(total, weight), groups) for total in sums)
    slope, level = (_for_each_channel(call, x, mean.to(x.dtype)) for mean in means)
    to_input = (f.affine(grad, *_per_channel(x, weight)) - level - normalised * slope) * rstd
    to_weight, to_bias = (call.sum(total, [0]).squeeze([0]) for total in sums)
    return to_input, to_weight, to_bias


@rule("native_group_norm", exact_probe=True)
def _group_norm(
    call: Call, x: Value, weight: Optional, bias: Optional, *sizes_and_eps: Any
) -> tuple[Value, Value, Value]:
    batch, channels, _, groups, eps = sizes_and_eps
    require(x.shape[:2] == (batch, channels), "its input is reshaped")
    if _goes_by_channels(call, x):
        return _group_norm_by_channels(call, x.widened(), weight, bias, groups, eps)
    result, x = call.result(0, x.shape), x.widened().grouped(groups)
    dims = range(2, x.rank)
    centre, variance = _moments(call, x, dims)
    rstd = _inverse_deviation(variance, eps)
    scaled = f.affine(
        (x - centre) * rstd, _per_group_channel(weight, x), _per_group_channel(bias, x)
    )
    call.write(result.grouped(groups), scaled)
    return result, centre.squeeze(dims), rstd.squeeze(dims)


@rule("native_group_norm_backward", exact_probe=True)
def _group_norm_backward(
    call: Call, grad: Value, x: Value, centre: Value, rstd: Value, weight: Optional, *sizes: Any
) -> Gradients:
    batch, channels, _, groups, _ = sizes
    require(x.shape[:2] == (batch, channels) and 0 not in x.shape, "its input is reshaped or empty")
    if _goes_by_channels(call, x):
        return _group_gradients_by_channels(call, grad.widened(), x.widened(), centre, rstd, weight)
    shapes = x.shape, (channels,), (channels,)
    results = [None if d is None else call.result(i, shapes[i]) for i, d in enumerate(call.dtypes)]
    x, grad = x.widened().grouped(groups), grad.widened().grouped(groups)
    dims = range(2, x.rank)
    rstd = rstd.widened().unsqueeze(*dims)
    normalised = (x - centre.widened().unsqueeze(*dims)) * rstd
    if results[0] is not None:
        scaled = f.affine(grad, _per_group_channel(weight, x))
        call.write(
            results[0].grouped(groups), _input_gradient(call, scaled, normalised, rstd, dims)
        )
    sums = _parameter_gradients(call, grad, normalised, [0, *dims[1:]])
    for result, total in zip(results[1:], sums, strict=True):
        if result is not None and total is not None:
            call.write(result.grouped(groups, 0), total)
    return results[0], results[1], results[2]


def _per_channel(x: Value, *vectors: Optional) -> list[Any]:
    return [None if vector is None else vector.along(1, x.rank) for vector in vectors]


def _is_dense(x: Value) -> bool:
    """Whether an operand is contiguous, in the usual order or with its channels last."""
    orders = [x, x.permute(0, *range(2, x.rank), 1)] if x.rank in (4, 5) else [x]
    dims = (zip(y.shape, y.attr.strides, contiguous_strides(y.shape), strict=True) for y in orders)
    return any(all(size == 1 or stride == dense for size, stride, dense in own) for own in dims)


def _batch_statistics(
    call: Call, x: Value, dims: Sequence[int], eps: Value
) -> tuple[Value, Value, Value]:
    """(mean, variance, inverse deviation). Torch takes those of a strided input in float64."""
    if _is_dense(x):
        centre, variance = _moments(call, x.widened(), dims)
        return centre, variance, _inverse_deviation(variance, eps)
    require(count(x, dims), "it normalises no elements")
    centre, squares, unit = wide_moments(call, x, dims)
    variance = squares / call.number(count(x, dims), squares.dtype)
    deviation = f.hypot(f.sqrt(variance) * unit, f.sqrt(eps.to(unit.dtype)))
    work = x.widened().dtype
    return centre.to(work), (variance * unit * unit).to(work), (1 / deviation).to(work)


@rule("native_batch_norm _native_batch_norm_legit.default")
def _batch_norm(call: Call, x: Value, *arguments: Any) -> tuple[Value, Value, Value]:
    *vectors, training, momentum, eps = arguments
    operand, x = x, x.widened()
    weight, bias, running_mean, running_variance = _per_channel(x, *vectors)
    if not training:
        scale = f.affine(_inverse_deviation(running_variance.to(x.dtype), eps), weight)
        shift = f.affine(-running_mean.to(x.dtype) * scale, None, bias)
        return f.fma(x, scale, shift), call.result(1, [0]), call.result(2, [0])

    dims = [dim for dim in range(x.rank) if dim != 1]
    centre, variance, rstd = _batch_statistics(call, operand, dims, eps)
    n, momentum = count(x, dims), momentum.to(x.dtype)
    unbiased = variance * (call.number(n, x.dtype) / call.number(n - 1, x.dtype))
    for running, seen in ((running_mean, centre), (running_variance, unbiased)):
        if running is not None:
            call.write(running, momentum * seen + (1 - momentum) * running.to(x.dtype))
    # Torch normalises with the statistics as it saves them, which may be in a half type.
    saved = call.dtypes[1] or x.dtype
    rstd = where(f.isinf(rstd), 0, rstd)  # torch's answer for no variance and no eps
    centre, rstd = (v.to(saved).to(x.dtype) for v in (centre, rstd))
    return f.affine((x - centre) * rstd, weight, bias), centre.squeeze(dims), rstd.squeeze(dims)


@rule("_batch_norm_with_update.default")
def _batch_norm_with_update(call: Call, x: Value, *arguments: Any) -> Any:
    return *_batch_norm(call, x, *arguments[:4], True, *arguments[4:]), call.result(3, [0])


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(call: Call, x: Value, *arguments: Any) -> Any:
    return _batch_norm(call, x, *arguments[:2], None, None, *arguments[2:])


@rule("native_batch_norm_backward")
def _batch_norm_backward(call: Call, grad: Value, x: Value, *arguments: Any) -> Gradients:
    *vectors, training, eps, _ = arguments
    grad, x = grad.widened(), x.widened()
    weight, centre, spread = _per_channel(
        x, vectors[0], *(vectors[3:] if training else vectors[1:3])
    )
    rstd = spread.to(x.dtype) if training else _inverse_deviation(spread.to(x.dtype), eps)
    normalised = (x - centre.to(x.dtype)) * rstd
    dims = [dim for dim in range(x.rank) if dim != 1]
    to_input = None
    if call.dtypes[0]:
        unscaled = _input_gradient(call, grad, normalised, rstd, dims) if training else grad * rstd
        to_input = f.affine(unscaled, weight)
    return to_input, *_parameter_gradients(call, grad, normalised, dims)


def _across(v: Value, dim: int, *statistics: Value) -> list[int]:
    """The dimensions that weight normalisation sums over."""
    shape = tuple(size if d == dim else 1 for d, size in enumerate(v.shape))
    require(all(x.shape == shape for x in statistics), "its statistics are reshaped")
    return [d for d in range(v.rank) if d != dim]


@gpu_rule("_weight_norm_interface")
def _weight_norm(call: Call, v: Value, g: Value, dim: int) -> tuple[Value, Value]:
    v = v.widened()
    norm = f.sqrt(call.sum(v * v, _across(v, dim, g)))
    return v * (g.widened() / norm), norm


@gpu_rule("_weight_norm_interface_backward")
def _weight_norm_backward(
    call: Call, grad: Value, v: Value, g: Value, norm: Value, dim: int
) -> tuple[Value, Value]:
    grad, v, g, norm = (x.widened() for x in (grad, v, g, norm))
    to_g = call.sum(grad * v, _across(v, dim, g, norm)) / norm
    return g / norm * grad - g / norm * to_g / norm * v, to_g
