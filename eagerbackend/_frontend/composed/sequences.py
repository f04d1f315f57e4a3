"""Evenly spaced numbers and the windows made of them, rounded as torch's CPU kernels round."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagerbackend._core import options
from eagerbackend._core.torch_internals import native
from eagerbackend._frontend.binding.lowering import DTYPES
from eagerbackend._frontend.composed.decompositions import as_in_torch, decomposition
from eagerbackend._frontend.tensor import device_of
from eagerbackend._ops.rule import require

_LANES = 8  # of torch's vectors of float32, of which its loop takes two at a time
_HALVES = torch.float16, torch.bfloat16
_UNUSUAL = "its bounds or its dtype are unusual"

as_in_torch("bartlett_window blackman_window hamming_window hann_window affine_grid_generator")


def _without_bundle(*_: Any, **__: Any) -> bool:
    """A bundle has no kernels for what the host can make without waiting for the device."""
    return options.current.bundle is None


def _has_other_bounds_than_integers(*bounds: Any, **_: Any) -> bool:
    return _without_bundle() and any(type(bound) is not int for bound in bounds)


def _places(count: int, settings: dict[str, Any]) -> Tensor:
    """0, 1, 2 and so on, in the widest float that the device has."""
    places = torch.arange(count, device=settings.get("device"))
    device = device_of(places)
    is_narrow = device is not None and "f64" not in device.target.features
    needs_wide = count > 2**23 or _dtype(settings) not in (torch.float32, *_HALVES)
    return places.float() if is_narrow and not needs_wide else places.double()


def _dtype(settings: dict[str, Any]) -> torch.dtype:
    dtype: torch.dtype = settings.get("dtype") or torch.get_default_dtype()
    require(dtype in DTYPES and dtype is not torch.bool, _UNUSUAL)
    return dtype


def _rounded(numbers: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    numbers = [x.item() if isinstance(x, Tensor) else x for x in numbers]
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    fits = (type(x) is not complex and limits.min <= x <= limits.max for x in numbers)
    require(all(fits), _UNUSUAL)
    with native():
        return torch.tensor(numbers, dtype=torch.float64, device="cpu").to(dtype).tolist()


def _line(start: float, step: float, places: Tensor, *, crosses_zero: bool) -> Tensor:
    """With one rounding, as torch's fused multiply-add. A driver need not fuse it, so in float32 it
    goes from the number nearest to zero, and nothing cancels."""
    if places.dtype is not torch.float32 or not (crosses_zero and step):
        return places.new_full((), start).add(places, alpha=float(step))
    centre = round(-start / step)
    line = _line(start + step * centre, step, places - centre, crosses_zero=False)
    return line.where(places != 0, start)


@decomposition("arange", trial=None, applies=_has_other_bounds_than_integers)
def _arange(*bounds: Any, **settings: Any) -> Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    _rounded((start, end, step), dtype := _dtype(settings))
    require(step and 0 <= (steps := (end - start) / step) < 2**62, _UNUSUAL)
    is_whole = start % 1 == step % 1 == end % 1 == 0
    if all(type(x) is int for x in bounds) or (is_whole and not dtype.is_floating_point):
        return torch.arange(int(start), int(end), int(step), **settings)
    require(dtype.is_floating_point, "its bounds are fractions")
    places = _places(count := math.ceil(steps), settings)
    line = functools.partial(_line, start, step, crosses_zero=0 < -start / step < 2 * count)
    if (places.dtype, dtype) != (torch.float64, torch.float32):
        return line(places).to(dtype)
    lanes = places - (places * (1 / _LANES)).floor() * _LANES
    lanes = lanes.where(places < count - count % (2 * _LANES), 0)
    return (line(places - lanes).to(dtype) + lanes * step).to(dtype)


def _few_steps(start: Any, end: Any, steps: int, *base: float) -> tuple[Any, ...]:
    return start, end, min(steps, 2), *base


def _from_both_ends(start: float, end: float, step: float, places: Tensor) -> Tensor:
    last, is_early = len(places) - 1, places < max(len(places) // 2, 1)
    line = functools.partial(_line, step=step, crosses_zero=start * end < 0)
    return line(start, places=places).where(is_early, line(end, places=places - last))


@decomposition("linspace", trial=_few_steps, applies=_without_bundle)
def _linspace(start: Any, end: Any, steps: int, **settings: Any) -> Tensor:
    start, end = _rounded((start, end), dtype := _dtype(settings))
    work = dtype if dtype.is_floating_point else torch.float64
    span, gaps = _rounded((end - start, max(steps - 1, 1)), work)
    (step,), places = _rounded([span / gaps], work), _places(steps, settings)
    if dtype in _HALVES:  # each operation rounds
        early, late = places.to(dtype) * step + start, (places - (steps - 1)).to(dtype) * step + end
        return early.where(places < max(steps // 2, 1), late)
    return _from_both_ends(start, end, step, places).to(dtype)


@decomposition("logspace", trial=_few_steps)
def _logspace(start: Any, end: Any, steps: int, base: float, **settings: Any) -> Tensor:
    dtype = _dtype(settings)
    require(dtype in (torch.float32, torch.float64), _UNUSUAL)
    start, end = _rounded((start, end), dtype)
    (span,) = _rounded([end - start], dtype)
    places = _places(steps, settings | {"dtype": torch.float64})
    return torch.pow(base, _from_both_ends(start, end, span / max(steps - 1, 1), places)).to(dtype)


@decomposition(
    "kaiser_window.default kaiser_window.periodic kaiser_window.beta",
    trial=lambda length, *rest: (min(length, 2), *rest),
)
def _kaiser_window(length: int, periodic: bool = True, beta: float = 12, **settings: Any) -> Tensor:
    dtype = _dtype(settings)
    if length < 2:
        return torch.ones(length, **settings)
    places = _places(length, settings).to(torch.promote_types(dtype, torch.float32))
    middle = (length + periodic - 1) / 2
    heights = (1 - ((places - middle) / middle).square()).abs().sqrt()
    return ((beta * heights).i0() / places.new_full((), beta).i0()).to(dtype)
