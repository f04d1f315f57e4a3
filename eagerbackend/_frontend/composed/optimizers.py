"""Torch's fused optimizer steps, written in ops that a GPU fuses into a kernel a parameter."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from eagerbackend._frontend.composed.decompositions import decomposition
from eagerbackend._frontend.composed.widening import widened
from eagerbackend._runtime import storage as storages


def _number(x: Tensor | float) -> float:
    """A tensor stays on the host from then on, so that only its first reading waits."""
    if isinstance(x, Tensor):
        storages.settle(x)
    return float(x)


def _updates(
    parameters: Sequence[Tensor],
    grads: Sequence[Tensor],
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The position, values and gradient of each parameter, unless the step is skipped."""
    if found_inf is not None and _number(found_inf) == 1:
        return
    for i, parameter, stored in zip(itertools.count(), parameters, grads):
        grad = widened(stored)
        if grad_scale is not None:
            stored.copy_(grad := grad / grad_scale.view(()))
        yield i, widened(parameter), -grad if maximize else grad


def _adam(
    *state: Sequence[Tensor],
    is_decoupled: bool,
    lr: Tensor | float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    **options: Any,
) -> None:
    parameters, grads, means, squares, peaks, steps = state
    rate, counts = _number(lr), [*map(_number, steps)]
    for i, values, grad in _updates(parameters, grads, **options):
        if weight_decay and is_decoupled:
            values = values * (1 - rate * weight_decay)
        elif weight_decay:
            grad = grad + values * weight_decay
        means[i].copy_(mean := widened(means[i]).lerp(grad, 1 - beta1))
        squares[i].copy_(square := widened(squares[i]) * beta2 + grad * (1 - beta2) * grad)
        if amsgrad:
            peaks[i].copy_(square := square.maximum(widened(peaks[i])))
        spread = square.sqrt() / math.sqrt(1 - beta2 ** counts[i]) + eps
        parameters[i].copy_(values - mean * (rate / (1 - beta1 ** counts[i])) / spread)


def _sgd(
    *state: Sequence[Tensor],
    weight_decay: float,
    momentum: float,
    lr: Tensor | float,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **options: Any,
) -> None:
    (parameters, grads, speeds), rate = state, _number(lr)
    for i, values, grad in _updates(parameters, grads, **options):
        if weight_decay:
            grad = grad + values * weight_decay
        if momentum:
            speed = (
                grad if is_first_step else widened(speeds[i]) * momentum + grad * (1 - dampening)
            )
            speeds[i].copy_(speed)
            grad = grad + speed * momentum if nesterov else speed
        parameters[i].copy_(values - grad * rate)


_step = functools.partial(decomposition, trial=None, native_is_fast=True)
_step("_fused_adam_")(functools.partial(_adam, is_decoupled=False))
_step("_fused_adamw_")(functools.partial(_adam, is_decoupled=True))
_step("_fused_sgd_")(_sgd)
