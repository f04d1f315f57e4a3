"""Activation functions and their backward ops."""

import math
from collections.abc import Callable

from eagerbackend._core.dtypes import FLOATS, REALS
from eagerbackend._ir.value import Operand, Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.rule import Call, pointwise, rule

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_tanh(x: Value) -> Value:
    return f.tanh(_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))


def _gelu(x: Value, approximate: str = "none") -> Value:
    return x * 0.5 * (1 + (_gelu_tanh(x) if approximate == "tanh" else f.erf(x * math.sqrt(0.5))))


def _gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        t = _gelu_tanh(x)
        inner_slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x))
        return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * inner_slope)
    density = f.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + f.erf(x * math.sqrt(0.5))) + x * density)


def _elu(x: Value, alpha: Operand, scale: Operand, input_scale: Operand) -> Value:
    return where(x < 0, f.expm1(x * input_scale) * (alpha * scale), x * scale)


def _elu_backward(
    grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: bool, x: Value
) -> Value:
    slope = x + alpha * scale if is_result else alpha * scale * f.exp(x * input_scale)
    return where(x > 0, grad * scale, grad * input_scale * slope)


def _softplus(x: Value, beta: Operand, threshold: Operand) -> Value:
    return where(x * beta > threshold, x, f.log1p(f.exp(x * beta)) / beta)


def _softplus_backward(grad: Value, x: Value, beta: Value, threshold: Value) -> Value:
    z = f.exp(x * beta)
    return where(x * beta > threshold, grad, grad * z / (z + 1))


def _sigmoid_backward(grad: Value, y: Value) -> Value:
    if y.dtype == "bf16":  # torch rounds each step for float16 alone
        grad, y = grad.widened(), y.widened()
    return grad * (1 - y) * y


def _mish_backward(grad: Value, x: Value) -> Value:
    t = f.tanh(f.log1p(f.exp(x)))
    return grad * (t + x * f.sigmoid(x) * (1 - t * t))


def _log_sigmoid(x: Value) -> tuple[Value, Value]:
    z = f.exp(-abs(x))
    return f.minimum(x, 0) - f.log1p(z), z


def _log_sigmoid_backward(grad: Value, x: Value, z: Value) -> Value:
    return where(x < 0, 1 - z / (1 + z), z / (1 + z)) * grad


def _hardswish_backward(grad: Value, x: Value) -> Value:
    return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad))


def _softshrink(x: Value, limit: Operand) -> Value:
    return where(x > limit, x - limit, where(x < -limit, x + limit, where(f.isnan(x), x, 0)))


def _shrink_backward(grad: Value, x: Value, limit: Operand) -> Value:
    return where(abs(x) <= limit, 0, grad)


def _parametric(names: str, formula: Callable[..., Value], *, checked: bool = False) -> None:
    pointwise(names, FLOATS, formula, exact_scalars=True, doubts_scalars=checked)


pointwise("relu", REALS, lambda x: f.maximum(x, 0))
pointwise("threshold", REALS, lambda x, at, value: where(x <= at, value, x), exact_scalars=True)
pointwise("threshold_backward", REALS, lambda g, x, at: where(x <= at, 0, g), exact_scalars=True)
pointwise("hardtanh", FLOATS, f.clamp)
_parametric("hardtanh_backward", lambda g, x, low, high: where((x <= low) | (x >= high), 0, g))
pointwise("sigmoid", FLOATS, f.sigmoid)
pointwise("sigmoid_backward", FLOATS, _sigmoid_backward, stepwise=True)
pointwise("tanh_backward", FLOATS, lambda g, y: g * f.fma(-y, y, 1))
pointwise("silu", FLOATS, lambda x: x / (1 + f.exp(-x)))
pointwise("silu_backward", FLOATS, lambda g, x: g * f.sigmoid(x) * (1 + x * (1 - f.sigmoid(x))))
pointwise("gelu", FLOATS, _gelu)
pointwise("gelu_backward", FLOATS, _gelu_backward)
pointwise("mish", FLOATS, lambda x: x * f.tanh(f.log1p(f.exp(x))))
pointwise("mish_backward", FLOATS, _mish_backward)
_parametric("elu", _elu)
_parametric("celu", lambda x, alpha: _elu(x, alpha, 1, 1 / alpha), checked=True)
_parametric("elu_backward", _elu_backward, checked=True)
_parametric("leaky_relu", lambda x, slope: where(x > 0, x, x * slope))
_parametric("leaky_relu_backward", lambda g, x, slope, _: where(x > 0, g, g * slope), checked=True)
_parametric("softplus", _softplus)
_parametric("softplus_backward", _softplus_backward)
pointwise("hardsigmoid", FLOATS, lambda x: f.clamp(x + 3, 0, 6) / 6)
pointwise("hardsigmoid_backward", FLOATS, lambda g, x: where(abs(x) < 3, g * (1 / 6), 0))
pointwise("hardswish", FLOATS, lambda x: x * f.clamp(x + 3, 0, 6) / 6)
pointwise("hardswish_backward", FLOATS, _hardswish_backward)
pointwise("hardshrink", FLOATS, lambda x, limit: _shrink_backward(x, x, limit))
_parametric("softshrink", _softshrink, checked=True)
pointwise("hardshrink_backward softshrink_backward", FLOATS, _shrink_backward)
pointwise("log_sigmoid_forward", FLOATS, _log_sigmoid)
pointwise("log_sigmoid_backward", FLOATS, _log_sigmoid_backward)
pointwise("_prelu_kernel", FLOATS, lambda x, weight: where(x > 0, x, weight * x))
pointwise(
    "_prelu_kernel_backward",
    FLOATS,
    lambda g, x, weight: (where(x > 0, g, weight * g), where(x > 0, 0, x * g)),
)


def _halves(x: Value, dim: int) -> list[Value]:
    size = x.shape[dim] // 2
    return [x.narrow(dim % x.rank, start, size) for start in (0, size)]


@rule("glu", exact_probe=True)
def _glu(call: Call, x: Value, dim: int) -> Value:
    value, gate = _halves(x.widened(), dim)
    return value * f.sigmoid(gate)


@rule("glu_backward", exact_probe=True)
def _glu_backward(call: Call, grad: Value, x: Value, dim: int) -> Value:
    result = call.result(0, x.shape)
    value, gate = _halves(x.widened(), dim)
    opened, grad = f.sigmoid(gate).to(x.dtype).widened(), grad.widened()
    parts = opened * grad, (1 - opened) * opened * grad * value
    for target, part in zip(_halves(result, dim), parts, strict=True):
        call.write(target, part)
    return result
