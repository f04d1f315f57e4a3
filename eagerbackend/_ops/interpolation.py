"""Interpolation. Positions are rounded as in torch's CPU kernels."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerbackend._core.dtypes import FLOATS, widened
from eagerbackend._core.target import Target
from eagerbackend._ir.value import Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.collisions import put_along, put_shifted
from eagerbackend._ops.cpu_pooling import over_taps
from eagerbackend._ops.indexing import pick, shift_along, take_along, take_at
from eagerbackend._ops.rule import Call, gpu_rule, require, require_dtype
from eagerbackend._ops.shapes import ANTIALIASED, UPSAMPLING

_SHARPNESS, _ANTIALIASED_SHARPNESS = -0.75, -0.5  # of the cubic kernel

# With so many channels, a CPU does better to move them last than to gather along narrow rows.
_VECTOR, _NARROW = 16, 96

Taps = list[tuple[Value, Value | None]]  # for each output: an input's position, and its weight


class _Side(NamedTuple):
    inputs: int
    outputs: int
    aligns_corners: bool
    scale: float | None

    @property
    def step(self) -> float:
        if self.aligns_corners:
            return (self.inputs - 1) / (self.outputs - 1) if self.outputs > 1 else 0.0
        return 1 / self.scale if self.scale and self.scale > 0 else self.inputs / self.outputs


def _nearest(centre: float, call: Call, side: _Side) -> Taps:
    """Torch has several kernels for it, with shortcuts and roundings that can differ."""
    places = np.arange(side.outputs) + centre
    steps = np.float32(side.step), side.step if call.dtype == "f64" else np.float32(side.step)
    found = [(places * float(step)).astype(np.float32) // 1 for step in steps]
    if not centre and side.outputs in (side.inputs, 2 * side.inputs):
        found.append(places * side.inputs // side.outputs)
    agree = side.outputs < 2**23 and all(np.array_equal(found[0], other) for other in found)
    require(agree, "torch's own rounding is kept")
    own = call.coordinate([side.outputs], 0).to("f32") + centre
    return [((own * call.number(side.step, "f32")).to(call.index_dtype), None)]


def _between(call: Call, side: _Side, lowest: float | None) -> tuple[Value, Value]:
    """The input before each output, and how far on from it the output lies."""
    require_dtype(call.dtype, FLOATS)
    work = widened(call.dtype)
    own, step = call.coordinate([side.outputs], 0).to(work), call.number(side.step, work)
    exact = own * step if side.aligns_corners else f.clamp(f.fma(step, own + 0.5, -0.5), lowest)
    before = f.minimum(f.floor(exact.to("f32")).to(work), call.number(side.inputs - 1, work))
    return before.to(call.index_dtype), f.clamp(exact - before, 0, 1)


def _linear(call: Call, side: _Side) -> Taps:
    is_same = side.inputs == side.outputs
    before, beyond = _between(call, side._replace(scale=None) if is_same else side, 0)
    return [(before, 1 - beyond), (before + call.number(int(not is_same), before.dtype), beyond)]


def _near(x: Value, sharpness: float) -> Value:
    return ((sharpness + 2) * x - (sharpness + 3)) * x * x + 1


def _far(x: Value, sharpness: float) -> Value:
    return ((sharpness * x - 5 * sharpness) * x + 8 * sharpness) * x - 4 * sharpness


def cubic_weights(beyond: Value) -> list[Value]:
    """Of the four inputs around a position that lies so far `beyond` the second."""
    distances = (_far, beyond + 1), (_near, beyond), (_near, 1 - beyond), (_far, 1 - beyond + 1)
    return [piece(x, _SHARPNESS) for piece, x in distances]


def cubic_slopes(beyond: Value) -> list[Value]:
    """The derivatives of those."""

    def near(x: Value) -> Value:
        return (3 * (_SHARPNESS + 2) * x - 2 * (_SHARPNESS + 3)) * x

    def far(x: Value) -> Value:
        return (3 * _SHARPNESS * x - 10 * _SHARPNESS) * x + 8 * _SHARPNESS

    return [far(beyond + 1), near(beyond), -near(1 - beyond), -far(2 - beyond)]


def _cubic(call: Call, side: _Side) -> Taps:
    before, beyond = _between(call, side, None)
    return [(before + shift, weight) for shift, weight in enumerate(cubic_weights(beyond), -1)]


def _factors(inputs: Sequence[int], outputs: Sequence[int], scales: Any) -> list[int] | None:
    """How often the nearest input is repeated along each side, if all are repeated alike."""
    factors = [int(o) // int(i) for i, o in zip(inputs[2:], outputs[2:], strict=True)]
    for n, i, o, scale in zip(factors, inputs[2:], outputs[2:], scales, strict=True):
        # Only a power of two has a step that is not rounded.
        if n * i != o or n & (n - 1) or scale not in (None, n) or o >= 2**23:
            return None
    return factors


def _repeats(y: Value, factors: Sequence[int]) -> Value:
    """The enlarged `y`, in the input's shape, with a last dimension for each side's repeats."""
    for dim, n in enumerate(factors, 2):
        y = y.unflatten(dim, (y.shape[dim] // n, n))
        y = y.permute(*(d for d in range(y.rank) if d != dim + 1), dim + 1)
    return y


def _repeated(call: Call, x: Value, factors: Sequence[int]) -> Value:
    result = call.result(0, call.shapes[0])
    if (order := result.attr.memory_order)[-1] != x.attr.memory_order[-1]:
        x = call.materialize(x, order)
    places, x = _repeats(result, factors), x.unsqueeze(*range(x.rank, x.rank + len(factors)))
    if order[-1] == result.rank - 1 and factors[-1] <= 4:  # so that vectors run along the width
        columns = [places.narrow(places.rank - 1, i, 1) for i in range(factors[-1])]
        call.write_together([(column, x) for column in columns])
    else:
        call.write(places, x)
    return result


def _side_by_side(call: Call, x: Value, along: list[Taps]) -> Value:
    """For a CPU, whose vectors cannot gather: a side along which they run gets a pass of its own,
    and so does one with many taps. The outer sides go first if that leaves less to gather."""
    order, shape = x.attr.memory_order, call.shapes[0]
    if order[-1] >= 2 and x.shape[1] >= _VECTOR and shape[order[-1]] <= _NARROW:
        x = call.materialize(x, order := [0, *range(2, x.rank), 1])
    sides = [dim for dim in order if dim >= 2]
    waiting: dict[int, Taps] = {}

    def mixed(chosen: dict[int, Value]) -> Value:
        dim = next((dim for dim in reversed(waiting) if dim not in chosen), None)
        if dim is None:
            return take_at(call, x, chosen)
        terms = []
        for position, weight in waiting[dim]:
            term = mixed(chosen | {dim: position.along(dim, x.rank)})
            terms.append(term if weight is None else term.widened() * weight.along(dim, x.rank))
        return functools.reduce(operator.add, terms)

    sides = sides if math.prod(shape) < math.prod(x.shape) else sides[::-1]
    for dim, following in zip(sides, [*sides[1:], None], strict=True):
        waiting[dim] = along[dim - 2]
        is_full = math.prod(map(len, waiting.values())) >= 4
        if is_full or following is None or order[-1] in (dim, following):
            x, waiting = call.materialize(mixed({}), order), {}
    return x


def _is_worth_a_kernel(_: Target, x: Any, *rest: Any) -> bool:
    return x.dtype.is_floating_point and 0 not in x.shape


def _register(name: str, taps_of: Callable[[Call, _Side], Taps]) -> None:
    count, is_nearest = int(name[-2]), "nearest" in name
    scales = dict.fromkeys(("scales", "scales_d", "scales_h", "scales_w"))
    register = functools.partial(gpu_rule, exact_probe=True, constants=scales)

    def taps(call: Call, inputs: Sequence[int], outputs: Sequence[int], rest: Any) -> list[Taps]:
        aligns_corners = len(rest) > count and rest[0]
        sides = zip(inputs[2:], outputs[2:], rest[-count:], strict=True)
        return [taps_of(call, _Side(int(i), int(o), aligns_corners, s)) for i, o, s in sides]

    def beats_backward(_: Target, grad: Any, size: Any, shape: Sequence[int], *rest: Any) -> bool:
        fits = grad.dtype.is_floating_point and 0 not in (*grad.shape, *shape)
        if not fits or not len(shape) == len(grad.shape) == count + 2:
            return False
        if is_nearest:
            return _factors(shape, grad.shape, rest) is not None
        return bool(grad.shape[1] >= _VECTOR and (grad.strides[1] != 1 or taps_of is _cubic))

    @register(name, beats_native=_is_worth_a_kernel)
    def forward(call: Call, x: Value, _: Any, *rest: Any) -> Value:
        is_host = call.target.is_host
        if is_host and is_nearest and (factors := _factors(x.shape, call.shapes[0], rest)):
            return _repeated(call, x, factors)
        along = taps(call, x.shape, call.shapes[0], rest)
        if is_host:
            return _side_by_side(call, x, along)

        def mixed(*chosen: Value) -> Value:
            if (dim := len(chosen)) == count:
                return pick(call, x, chosen)
            terms = []
            for position, weight in along[dim]:
                term = mixed(*chosen, position.along(dim, count))
                terms.append(term if weight is None else term.widened() * weight.along(dim, count))
            return functools.reduce(operator.add, terms)

        return mixed()

    @register(f"{name}_backward", beats_native=beats_backward)
    def backward(call: Call, grad: Value, _: Any, shape: Sequence[int], *rest: Any) -> Value:
        is_host = call.target.is_host
        if is_host and is_nearest and (factors := _factors(shape, grad.shape, rest)):
            order, repeats = grad.attr.memory_order, _repeats(grad.widened(), factors)
            return call.materialize(over_taps(call, "sum", repeats, order), order)
        if taps_of is _cubic and grad.shape == tuple(shape):  # whatever the scales are
            return grad
        along, grad = taps(call, shape, grad.shape, rest), grad.widened()
        if is_host:  # it adds whole vectors of channels
            grad = call.materialize(grad.permute(0, *range(2, grad.rank), 1))
        for dim, (own, size) in enumerate(zip(along, shape[2:], strict=True), 1 if is_host else 2):
            sizes = *grad.shape[:dim], size, *grad.shape[dim + 1 :]
            total = call.materialize(grad.like(0).expand(sizes))
            for position, weight in own:
                share = grad if weight is None else grad * weight.along(dim, grad.rank)
                put_along(call, total, dim, position.along(dim, grad.rank), share, accumulate=True)
            grad = total
        return grad.permute(0, count + 1, *range(1, count + 1)) if is_host else grad


_KINDS: dict[str, Callable[[Call, _Side], Taps]] = {
    "exact": functools.partial(_nearest, 0.5),
    "nearest": functools.partial(_nearest, 0.0),
    "linear": _linear,
    "cubic": _cubic,
}
for _name in UPSAMPLING:
    _register(_name, next(taps for kind, taps in _KINDS.items() if kind in _name))


def _window(call: Call, side: _Side, is_cubic: bool, dim: int) -> tuple[Value, Value, Value]:
    """For each output along `dim` and its taps along the next: the input, its weight, and whether
    it counts. Shrinking widens the filter."""
    require_dtype(call.dtype, FLOATS)
    work, stretch = widened(call.dtype), max(side.step, 1.0)
    shape = side.outputs, min(2 * math.ceil(stretch * (1 + is_cubic)) + 1, side.inputs)
    centre = (call.coordinate(shape, 0).to(work) + 0.5) * call.number(side.step, work)
    width = call.number(stretch, work)
    reach = width * (1 + is_cubic)
    place = f.maximum(f.trunc(centre - reach + 0.5), 0) + call.coordinate(shape, 1).to(work)
    counts = place < f.minimum(f.trunc(centre + reach + 0.5), call.number(side.inputs, work))
    x = abs((place - centre + 0.5) * (1 / width))
    if is_cubic:
        outer = where(x < 2, _far(x, _ANTIALIASED_SHARPNESS), 0)
        weight = where(counts, where(x < 1, _near(x, _ANTIALIASED_SHARPNESS), outer), 0)
    else:
        weight = where(counts & (x < 1), 1 - x, 0)
    total = call.sum(weight, [1])
    weight = call.materialize(where(total.eq(0), weight, weight / total))
    others = [d for d in range(5) if d not in (dim, dim + 1)]
    place = place.to(call.index_dtype)
    return place.unsqueeze(*others), weight.unsqueeze(*others), counts.unsqueeze(*others)


def _register_antialiased(name: str) -> None:
    scales, is_cubic = dict.fromkeys(("scales_h", "scales_w")), "cubic" in name
    register = functools.partial(gpu_rule, exact_probe=True, constants=scales)

    @register(name)
    def forward(call: Call, x: Value, _: Any, aligns_corners: bool, *scales: Any) -> Value:
        for dim in (d for d in (3, 2) if x.shape[d] != call.shapes[0][d]):
            side = _Side(
                int(x.shape[dim]), int(call.shapes[0][dim]), aligns_corners, scales[dim - 2]
            )
            place, weight, counts = _window(call, side, is_cubic, dim)
            x = x if x.op == "load" else call.materialize(x)
            terms = take_along(call, x.unsqueeze(dim), dim + 1, place).widened() * weight
            x = call.sum(where(counts, terms, 0), [dim + 1]).squeeze([dim + 1])
        return x

    @register(f"{name}_backward")
    def backward(call: Call, grad: Value, _: Any, shape: Sequence[int], *rest: Any) -> Value:
        grad = grad.widened()
        for dim in 2, 3:
            side = _Side(int(shape[dim]), int(grad.shape[dim]), rest[0], rest[dim - 1])
            place, weight, counts = _window(call, side, is_cubic, dim)
            total = call.materialize(
                grad.like(0).expand((*shape[: dim + 1], *grad.shape[dim + 1 :]))
            )
            origin, shift = total.narrow(dim, 0, 1), shift_along(call, total, dim, place)
            shares = where(counts, grad.unsqueeze(dim + 1) * weight, 0)
            put_shifted(call, origin.unsqueeze(dim), shift, shares, [dim, dim + 1], accumulate=True)
            grad = total
        return grad


for _name in ANTIALIASED:
    _register_antialiased(_name)
