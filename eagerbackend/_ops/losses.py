"""Losses that compare two tensors element by element."""

import math
from collections.abc import Callable
from typing import Any

from eagerbackend._core.dtypes import FLOATS
from eagerbackend._ir.value import Operand, Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.reductions import mean
from eagerbackend._ops.rule import Call, require_dtype, rule

NONE, MEAN, SUM = range(3)


def _reduced(call: Call, losses: Value, reduction: int) -> Value:
    if reduction == NONE:
        return losses
    losses, dims = losses.to(call.dtype), range(losses.rank)
    return (mean(call, losses, dims) if reduction == MEAN else call.sum(losses, dims)).squeeze(dims)


def _promoted(call: Call, *operands: Any) -> list[Any]:
    """Half types stay so: most of torch's loss kernels round after each step."""
    require_dtype(call.dtype, FLOATS)
    return [x.to(call.dtype) if isinstance(x, Value) else x for x in operands]


def _weight_of_each(call: Call, x: Value, reduction: int) -> Value:
    return call.number(1 / (max(math.prod(x.shape), 1) if reduction == MEAN else 1), x.dtype)


def _register(name: str, loss: Callable[..., Value], slope: Callable[..., Value]) -> None:
    """For ops of (input, target, reduction, *parameters). `slope` is the derivative of `loss`."""

    @rule(name)
    def forward(call: Call, x: Value, target: Value, reduction: int, *parameters: Any) -> Value:
        call.doubt_nonpositive_scalars()
        return _reduced(call, loss(*_promoted(call, x, target, *parameters)), reduction)

    @rule(f"{name}_backward")
    def backward(call: Call, grad: Value, x: Value, target: Value, *rest: Any) -> Value:
        grad, x, target, *parameters = _promoted(call, grad, x, target, *rest[1:])
        steepness = slope(x, target, *parameters)
        work = steepness.dtype
        return _weight_of_each(call, x.to(work), rest[0]) * steepness * grad.to(work)


def _smooth_l1(x: Value, y: Value, beta: Operand) -> Value:
    z = abs(x - y)
    return where(z < beta, 0.5 * z * z / beta, z - 0.5 * beta)


def _smooth_l1_slope(x: Value, y: Value, beta: Value) -> Value:
    x, y, beta = x.widened(), y.widened(), beta.widened()
    return where(x - y <= -beta, -1, where(x - y >= beta, 1, (x - y) / beta))


def _huber(x: Value, y: Value, delta: Operand) -> Value:
    if x.dtype == "f16":  # here torch does not round each step
        x, y, delta = x.widened(), y.widened(), x.like(delta).widened()
    z = abs(x - y)
    return where(z < delta, 0.5 * z * z, delta * (z - 0.5 * delta))


_register("mse_loss", lambda x, y: (x - y) * (x - y), lambda x, y: 2 * (x - y))
_register("smooth_l1_loss", _smooth_l1, _smooth_l1_slope)
_register("huber_loss", _huber, lambda x, y, delta: f.clamp(x - y, -delta, delta))
_register(
    "soft_margin_loss",
    lambda x, y: f.log1p(f.exp(-x * y)),
    lambda x, y: -y * f.exp(-x * y) / (1 + f.exp(-x * y)),
)


def _weighted(value: Value, weight: Value | None) -> Value:
    return value if weight is None else value * weight


@rule("binary_cross_entropy")
def _binary_cross_entropy(call: Call, *arguments: Any) -> Value:
    x, y, weight, reduction = _promoted(call, *arguments)
    for probability in (x, y):
        call.forbid(~((probability >= 0) & (probability <= 1)))
    losses = (y - 1) * f.maximum(f.log1p(-x), -100) - y * f.maximum(f.log(x), -100)
    return _reduced(call, _weighted(losses, weight), reduction)


@rule("binary_cross_entropy_backward")
def _binary_cross_entropy_backward(call: Call, *arguments: Any) -> Value:
    grad, x, y, weight, reduction = _promoted(call, *arguments)
    gradient = grad * (x - y) / f.maximum((1 - x) * x, 1e-12)
    return _weighted(gradient, weight) * _weight_of_each(call, x, reduction)
