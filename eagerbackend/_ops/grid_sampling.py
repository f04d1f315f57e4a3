"""`grid_sample` on a GPU. Torch's kernels for two and three dimensions round a position in
different ways, and differ on those that are not finite; each is followed."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from eagerbackend._ir.value import Value, apply, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.collisions import put_shifted
from eagerbackend._ops.indexing import shift_along, take_at
from eagerbackend._ops.interpolation import cubic_slopes, cubic_weights
from eagerbackend._ops.rule import Call, gpu_rule, require

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Tap(NamedTuple):
    """An input along one dimension. `slope` is the derivative of its weight by the position."""

    place: Value
    exists: Value
    weight: Value
    slope: Value


def _total(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def _product(factors: Iterable[Value]) -> Value:
    return functools.reduce(operator.mul, factors)


def _padded(position: Value, size: Value, padding: int, aligns: bool) -> tuple[Value, Value]:
    """The position that stands for it, and its derivative."""
    slope = position.like(1)
    if padding == _REFLECTION:
        low, period = (0, (size - 1) * 2) if aligns else (-0.5, size * 2)
        distance = abs(position - low)
        rest = distance - f.trunc(distance / period) * period
        is_mirrored = rest > period - rest
        slope = where(is_mirrored ^ (position < low), -1, slope)
        position = where(is_mirrored, period - rest, rest) + low
    if padding != _ZEROS:
        slope = where((position > 0) & (position < size - 1), slope, 0)
        position = f.minimum(where(position > 0, position, 0), size - 1)
    return position, slope


def _taps(call: Call, at: Value, length: int, settings: Sequence[Any]) -> tuple[list[_Tap], Value]:
    """For grid values `at`. With the taps comes the derivative of the position by those."""
    mode, padding, aligns = settings
    size, is_planar = call.number(length, at.dtype), at.rank == 4
    scale = (size - 1 if aligns else size) * 0.5
    if aligns:
        position = (at + 1) * scale
    else:
        position = f.fma(at + 1, scale, -0.5) if is_planar else (at + 1) * scale - 0.5
    if mode != _CUBIC:
        position = position if is_planar or not padding else _nan_as_last(position, size)
        position, slope = _padded(position, size, padding, aligns)
        scale = scale * slope

    def tap(place: Value, weight: Any, slope: Any) -> _Tap:
        exists = (place >= 0) & (place < size)
        index = where(exists, place, 0).to(call.index_dtype)
        return _Tap(index, exists, at.like(weight), at.like(slope))

    if mode == _NEAREST:
        return [tap(apply("round", position), 1, 0)], scale
    before = f.floor(position)
    beyond = position - before
    if mode == _LINEAR:
        return [tap(before, 1 - beyond, -1), tap(before + 1, beyond, 1)], scale
    places = (_padded(before + step, size, padding, aligns)[0] for step in range(-1, 3))
    return [*map(tap, places, cubic_weights(beyond), cubic_slopes(beyond))], scale


def _nan_as_last(position: Value, size: Value) -> Value:
    return where(f.isnan(position), size - 1, position)


class _Sampler:
    """A corner has a tap for each of the input's last dimensions."""

    def __init__(self, call: Call, x: Value, grid: Value, settings: Sequence[Any]) -> None:
        require(0 not in x.shape and 0 not in grid.shape, "its input is empty")
        require(settings[0] in range(3) and settings[1] in range(3), "there is no rule for it")
        self._call, self._input, last = call, x, grid.rank - 1
        along, self.scales = [], []
        for dim in range(2, x.rank):
            at = grid.narrow(last, last - dim, 1).squeeze([last]).unsqueeze(1).widened()
            taps, scale = _taps(call, at, x.shape[dim], settings)
            along.append(taps)
            self.scales.append(scale)
        self.corners = list(itertools.product(*along))

    def weighted(self, corner: Sequence[_Tap], weight: Value) -> Value:
        """In two dimensions, torch multiplies a zero by the weight of a corner that is outside."""
        places = {dim: tap.place for dim, tap in enumerate(corner, 2)}
        value, exists = take_at(self._call, self._input, places).widened(), _exists(corner)
        if len(corner) == 2:
            return where(exists, value, 0) * weight
        return where(exists, value * weight, 0)


def _exists(corner: Sequence[_Tap]) -> Value:
    return _product(tap.exists for tap in corner)


def _weight(corner: Sequence[_Tap], derived: int | None = None) -> Value:
    factors = [tap.slope if dim == derived else tap.weight for dim, tap in enumerate(corner)]
    return _product(reversed(factors))


@gpu_rule("grid_sampler_2d grid_sampler_3d", exact_probe=True)
def _sample(call: Call, x: Value, grid: Value, *settings: Any) -> Value:
    sampler = _Sampler(call, x, grid, settings)
    return _total(sampler.weighted(corner, _weight(corner)) for corner in sampler.corners)


def _spread(call: Call, grad: Value, corners: Sequence[Sequence[_Tap]], total: Value) -> None:
    """Adds each output's share to the inputs that it read. A corner outside is marked by -1."""
    last, points = grad.rank, (grad.shape[0], 1, *grad.shape[2:], len(corners))
    shifts, weights = call.temporary(call.index_dtype, points), call.temporary(grad.dtype, points)
    for i, corner in enumerate(corners):
        shift = _total(shift_along(call, total, d, tap.place) for d, tap in enumerate(corner, 2))
        for stored, own in (shifts, where(_exists(corner), shift, -1)), (weights, _weight(corner)):
            call.write(stored.narrow(last, i, 1).squeeze([last]), own)
    call.write(total, total.like(0))
    serial = range(2, last + 1)
    origin = total.squeeze(serial[:-1]).unsqueeze(*serial)
    shares = where(shifts < 0, 0, grad.unsqueeze(last) * weights)
    put_shifted(call, origin, f.maximum(shifts, 0), shares, serial, accumulate=True)


@gpu_rule("grid_sampler_2d_backward grid_sampler_3d_backward", exact_probe=True)
def _sample_backward(call: Call, grad: Value, x: Value, grid: Value, *settings: Any) -> Any:
    sampler, grad, to_input = _Sampler(call, x, grid, settings[:3]), grad.widened(), None
    if call.dtypes[0]:
        is_wide = x.dtype == grad.dtype
        to_input = call.result(0, x.shape) if is_wide else call.temporary(grad.dtype, x.shape)
        _spread(call, grad, sampler.corners, to_input)
    to_grid, last = call.result(1, grid.shape), grid.rank - 1
    if settings[0] == _NEAREST:
        return to_input, to_grid.like(0).expand(grid.shape)
    terms = [
        _total(sampler.weighted(corner, _weight(corner, dim) * grad) for corner in sampler.corners)
        for dim in range(x.rank - 2)
    ]
    for dim, slope in enumerate(call.reduce_together("sum", terms, [1])):
        own = to_grid.narrow(last, last - 2 - dim, 1).squeeze([last]).unsqueeze(1)
        call.write(own, slope * sampler.scales[dim])
    return to_input, to_grid
