"""Convolutions on a CPU: which kernels take them, and the two that run along an image's rows."""

import math
from collections.abc import Sequence
from typing import Any

from eagerbackend._core.contraction import MOST_DEPTH, MOST_TAPS, Product, vector_lanes
from eagerbackend._core.target import Target
from eagerbackend._ir.value import Value, where
from eagerbackend._ops import channels_last, filters, tiled, windows
from eagerbackend._ops.rule import Call
from eagerbackend._ops.windows import Slide

_FEWEST_CHANNELS = 16  # that fill the vectors of the ops around a convolution
_FEWEST_COLUMNS = 4  # of a group that has vectors to itself
_FEW_PIXELS, _FEW_PHASES = 8, 8
_MOST_PHASES = 64
_MOST_TERMS = 1024  # of a sum in float32


def beats_native(target: Target, x: Any, weight: Any, *rest: Any, backward: bool = False) -> bool:
    _, stride, padding, dilation, transposed, _, groups, *_ = rest
    is_usual = len(x.shape) == len(weight.shape) in (3, 4, 5) and 0 not in (*x.shape, *weight.shape)
    if not is_usual or groups < 1 or not tiled.beats_native(target, x, math.prod(x.shape)):
        return False
    along = windows.slides(x.shape[2:], x.shape[2:], weight.shape[2:], stride, padding, dilation)
    if not (backward or transposed) and filters.is_filter(x, weight, along):
        return True
    sides = weight.shape[0] // groups, weight.shape[1]
    lanes = vector_lanes(target, "f64" if x.dtype.itemsize == 8 else "f32")
    if groups > 1 and not channels_last.has_groups_in_vectors(*sides, lanes):
        if (min(sides) if backward else sides[transposed]) < _FEWEST_COLUMNS:
            return False
    elif groups == 1 and not transposed and _are_apart(along):
        return True
    phases = math.prod(s.stride for s in along) if backward or transposed else 1
    taps = math.prod(weight.shape[2:])
    return bool(phases <= _MOST_PHASES and taps <= MOST_TAPS and max(sides) <= MOST_DEPTH)


def _are_apart(along: Sequence[Slide]) -> bool:
    return all(s.span <= s.stride and not s.padding for s in along)


def _has_channels_last(x: Value) -> bool:
    return bool(x.attr.strides[1] == 1 and x.shape[1] > 1)


class Maps:
    """The three linear maps among a convolution's input, weight and output. `along` describes the
    ordinary convolution, of which a transposed one exchanges input and output."""

    def __init__(
        self, call: Call, x: Value, weight: Value, y: Sequence[int], settings: Sequence[Any]
    ) -> None:
        stride, padding, dilation, self._is_transposed, _, self._groups = settings
        inputs, outputs = (y[2:], x.shape[2:]) if self._is_transposed else (x.shape[2:], y[2:])
        self._along = windows.slides(inputs, outputs, weight.shape[2:], stride, padding, dilation)
        self._call, self._weight = call, weight
        self._skips_padding = windows.skips_padding(x, weight, self._groups)
        self._is_depthwise = weight.shape[0] == self._groups and weight.shape[1] == 1
        self._has_patches = (
            self._groups == 1 and not self._is_transposed and _are_apart(self._along)
        )

    def _prefer_channels_last(self, *images: Value) -> None:
        wide = (x for x in images if x.shape[1] >= _FEWEST_CHANNELS)
        self._call.channels_last.update(x.attr.operand for x in wide)

    def _as_patches(self, image: Value, phases: int) -> "_Patches | None":
        """A plain product, unless the image along whose channels vectors would run suits that."""
        shape = self._weight.shape
        if not self._has_patches or (
            _has_channels_last(image)
            and image.shape[0] * math.prod(image.shape[2:]) > _FEW_PIXELS
            and max(shape[:2]) <= MOST_DEPTH
            and math.prod(shape[2:]) <= MOST_TAPS
            and phases <= _FEW_PHASES
        ):
            return None
        return _Patches(self._call, self._weight, self._along)

    def _along_rows(self, target: Value, *, skips_padding: bool) -> "_Depthwise | None":
        is_planar = not _has_channels_last(target)
        is_possible = (
            self._is_depthwise
            and (is_planar or filters.is_filter(target, self._weight, self._along))
            and target.dtype == "f32"
            and target.rank <= 4
            and (skips_padding or not any(s.padding for s in self._along))
            and all(
                s.stride == 1 and s.taps > 1 and s.padding < s.span and 1 < s.inputs < 1 << 30
                and s.outputs > 1
                for s in self._along
            )
        )  # fmt: skip
        return _Depthwise(self._call, self._weight, self._along) if is_possible else None

    def _forward(self, x: Value, bias: Value | None, target: Value, *, is_output: bool) -> None:
        call, skips = self._call, self._skips_padding
        if other := self._as_patches(target, phases=1) or self._along_rows(
            target, skips_padding=skips
        ):
            return other.write_output(x, bias, target)
        weight = self._weight.grouped(self._groups, 0)
        sums = channels_last.convolved(
            call, x, weight, self._along, skips_padding=skips, keeps_weight=is_output
        )
        return channels_last.write_biased(call, target, sums, bias)

    def _backward(self, y: Value, bias: Value | None, target: Value, *, is_output: bool) -> None:
        phases = math.prod(s.stride for s in self._along)
        other = self._as_patches(target, phases) or self._along_rows(target, skips_padding=True)
        if other and bias is None:
            return other.write_input(y, target)
        weight = self._weight.grouped(self._groups, 0)
        return channels_last.write_transposed(
            self._call, y, weight, bias, self._along, target, keeps_weight=is_output
        )

    def write_output(self, x: Value, bias: Value | None, target: Value) -> None:
        call, along = self._call, self._along
        is_padded = any(s.padding for s in along)  # that needs no copy along rows
        is_masked = is_padded and self._along_rows(target, skips_padding=self._skips_padding)
        if not (self._is_transposed or is_masked) and filters.is_filter(x, self._weight, along):
            return filters.write_output(call, x, self._weight, bias, along, target)
        self._call.weights.append(self._weight.attr.operand)
        self._prefer_channels_last(x, target)
        write = self._backward if self._is_transposed else self._forward
        return write(x, bias, target, is_output=True)

    def write_input(self, y: Value, target: Value) -> None:
        self._prefer_channels_last(y, target)
        (self._forward if self._is_transposed else self._backward)(y, None, target, is_output=False)

    def write_weight(self, x: Value, y: Value, target: Value) -> None:
        self._prefer_channels_last(x, y)
        x, y = (y, x) if self._is_transposed else (x, y)
        call, along = self._call, self._along
        if patches := self._as_patches(y, phases=1):
            return patches.write_weight(x, y, target)
        if not self._skips_padding:
            x = windows.padded(call, x, along, 0)
            along = [
                s._replace(inputs=n, padding=0) for s, n in zip(along, x.shape[2:], strict=True)
            ]
        if self._is_depthwise:
            return _Depthwise(call, self._weight, along).write_weight(x, y, target)
        return channels_last.write_weight_gradient(
            call, x, y, along, target.grouped(self._groups, 0)
        )


class _Patches:
    """Windows that do not overlap, as those of one tap, make a matrix product over
    (batch, output channel, input channel, place, tap, ...)."""

    def __init__(self, call: Call, weight: Value, along: list[Slide]) -> None:
        self._call, self._along, rank = call, along, 3 + 2 * len(along)
        self._places = windows.place_dims(rank, len(along))
        self._taps = windows.tap_dims(rank, len(along))
        self._weight = weight.unsqueeze(0, *self._places)

    def _patches(self, x: Value) -> Value:
        return windows.taps_of_outputs(self._call, x, self._along).unsqueeze(1)

    def _order(self, target: Value, channels: list[int]) -> list[int]:
        if _has_channels_last(target):
            return [0, *self._places, *channels[1:], channels[0]]
        return [0, *channels, *self._places]

    def write_output(self, x: Value, bias: Value | None, target: Value) -> None:
        dims, order = [2, *self._taps], self._order(target, [1])
        y = tiled.product(self._call, self._patches(x), self._weight, dims, order).squeeze(dims)
        self._call.write(target, y if bias is None else y + bias.widened())

    def write_input(self, y: Value, target: Value) -> None:
        if any(s.outputs * s.taps != s.inputs for s in self._along):
            self._call.write(target, target.like(0))
        y, order = y.unsqueeze(2, *self._taps), self._order(target, [2, *self._taps])
        self._call.write(
            self._patches(target), tiled.product(self._call, y, self._weight, [1], order)
        )

    def write_weight(self, x: Value, y: Value, target: Value) -> None:
        own = [1, 2, *self._taps]
        order, dims = [own[dim] for dim in target.attr.memory_order], [0, *self._places]
        sums = tiled.product(self._call, y.unsqueeze(2, *self._taps), self._patches(x), dims, order)
        self._call.write(target, sums.squeeze(dims))


class _Depthwise:
    """Sums over (batch, channel, place, tap, ...). Only the weight's gradient takes a stride, or
    channels that lie last."""

    def __init__(self, call: Call, weight: Value, along: list[Slide]) -> None:
        self._call, self._along, rank = call, along, 2 + 2 * len(along)
        self._places = windows.place_dims(rank, len(along))
        self._taps = windows.tap_dims(rank, len(along))
        self._weight = weight.squeeze([1])

    def _convolved(self, x: Value, weight: Value, along: list[Slide]) -> Value:
        call, sides = self._call, [*reversed(range(len(along)))]  # that of the inner tap first
        if x.attr.strides[-1] != 1:
            x = call.materialize(x)
        positions, bounds = windows.inputs_of_taps(call, along), []
        for side in sides:
            bounds += [positions[side], call.number(along[side].inputs, "i64")]
        bounds += [call.number(x.attr.strides[2 + side], "i64") for side in sides[1:]]
        for side, s in reversed(list(enumerate(along))):
            moves = (-s.padding, (s.stride, s.dilation)) if side == sides[0] else (0, (0, 0))
            x = x.windows(2 + side, moves[0], (s.outputs, s.taps), moves[1])
        operands = weight.unsqueeze(0, *self._places), x, *bounds
        sums = call.product(operands, self._taps, [0, 1, *self._places], Product("window"))
        return sums.squeeze(self._taps)

    def write_output(self, x: Value, bias: Value | None, target: Value) -> None:
        y = self._convolved(x, self._weight, self._along)
        self._call.write(target, y if bias is None else y + bias)

    def write_input(self, y: Value, target: Value) -> None:
        """With a stride of 1, it is a convolution with the weight turned round."""
        weight, back = self._weight, []
        for dim, s in enumerate(self._along, 1):
            weight = weight.narrow(dim, s.taps - 1, s.taps, -1)
            back.append(Slide(s.outputs, s.inputs, s.taps, 1, s.span - 1 - s.padding, s.dilation))
        self._call.write(target, self._convolved(y, weight, back))

    def write_weight(self, x: Value, y: Value, target: Value) -> None:
        """Each image has its own sums, or each of its rows if it is large."""
        call, places = self._call, self._places
        patches = windows.taps_of_outputs(call, x, self._along)
        terms = patches.widened() * y.unsqueeze(*self._taps).widened()
        if any(s.padding for s in self._along):  # or an infinite gradient would make it NaN
            inside = windows.taps_of_outputs(call, terms.like(1).expand(x.shape[2:]), self._along)
            terms = where(inside.ne(0), terms, 0)
        if not _has_channels_last(x):
            inner, order = places, [0, 1, *self._taps, *places]
        else:
            inner = places if math.prod(y.shape[2:]) <= _MOST_TERMS else places[-1:]
            order = [0, *places[: -len(inner)], *self._taps, *inner, 1]
        count = math.prod(terms.shape[dim] for dim in inner)
        partial = call.reduce("sum", terms, inner, count, order)
        call.write(target.squeeze([1]), call.sum(partial, [0, *places]).squeeze([0, *places]))
