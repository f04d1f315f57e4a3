"""Losses that compare two tensors element by element."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from eagerbackend._core.dtypes import FLOATS, widened
from eagerbackend._ir.value import Operand, Value, constant, where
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


def _averaged(x: Value, reduction: int) -> int:
    """Over how many elements."""
    return max(math.prod(x.shape), 1) if reduction == MEAN else 1


def _register(name: str, loss: Callable[..., Value], slope: Callable[..., Value]) -> None:
    """For ops of (input, target, reduction, *parameters).

    `slope(share, input, target, *parameters)` is the derivative of `share * loss`. The share and
    the parameters are not rounded to a half type: torch's kernels differ in whether they do that.
    """

    @rule(name)
    def forward(call: Call, x: Value, target: Value, reduction: int, *parameters: Value) -> Value:
        call.doubt_nonpositive_scalars()
        losses = loss(*_promoted(call, x, target), *_unrounded(call, parameters))
        return _reduced(call, losses, reduction)

    @rule(f"{name}_backward")
    def backward(call: Call, grad: Value, x: Value, target: Value, *rest: Any) -> Value:
        grad, x, target = _promoted(call, grad, x, target)
        share = call.number(1 / _averaged(x, rest[0]), widened(call.dtype))
        steepness = slope(share, x, target, *_unrounded(call, rest[1:]))
        return steepness * grad.to(steepness.dtype)


def _unrounded(call: Call, parameters: Sequence[Operand]) -> list[Value]:
    work = widened(call.dtype)
    return [x.to(work) if isinstance(x, Value) else constant(x, work) for x in parameters]


def _smooth_l1(x: Value, y: Value, beta: Value) -> Value:
    if x.dtype == "bf16":  # here torch does not round each step
        x, y = x.widened(), y.widened()
    z, beta = abs(x - y), beta.to(x.dtype)
    return where(z < beta, 0.5 * z * z / beta, z - 0.5 * beta)


def _smooth_l1_slope(share: Value, x: Value, y: Value, beta: Value) -> Value:
    z = x.widened() - y.widened()
    return share * where(z <= -beta, -1, where(z >= beta, 1, z / beta))


def _huber(x: Value, y: Value, delta: Value) -> Value:
    if x.dtype == "f16":  # here torch does not round each step
        x, y = x.widened(), y.widened()
    z, delta = abs(x - y), delta.to(x.dtype)
    return where(z < delta, 0.5 * z * z, delta * (z - 0.5 * delta))


def _huber_slope(share: Value, x: Value, y: Value, delta: Value) -> Value:
    delta = delta.to(x.dtype)
    return share.to(x.dtype) * f.clamp(x - y, -delta, delta)


def _soft_margin_slope(share: Value, x: Value, y: Value) -> Value:
    grown = f.exp(-x * y)
    return y * grown * -share.to(x.dtype) / (1 + grown)


_register(
    "mse_loss",
    lambda x, y: (x - y) * (x - y),
    lambda share, x, y: (2 * share).to(x.dtype) * (x - y),
)
_register("smooth_l1_loss", _smooth_l1, _smooth_l1_slope)
_register("huber_loss", _huber, _huber_slope)
_register("soft_margin_loss", lambda x, y: f.log1p(f.exp(-x * y)), _soft_margin_slope)


@rule("binary_cross_entropy")
def _binary_cross_entropy(call: Call, *arguments: Any) -> Value:
    x, y, weight, reduction = _promoted(call, *arguments)
    for probability in (x, y):
        call.forbid(~((probability >= 0) & (probability <= 1)))
    losses = (y - 1) * f.maximum(f.log1p(-x), -100) - y * f.maximum(f.log(x), -100)
    return _reduced(call, f.affine(losses, weight), reduction)


@rule("binary_cross_entropy_backward")
def _binary_cross_entropy_backward(call: Call, *arguments: Any) -> Value:
    grad, x, y, weight, reduction = _promoted(call, *arguments)
    gradient = grad * (x - y) / f.maximum((1 - x) * x, 1e-12)
    gradient = f.affine(gradient, weight).widened()
    return gradient / call.number(_averaged(x, reduction), gradient.dtype)
