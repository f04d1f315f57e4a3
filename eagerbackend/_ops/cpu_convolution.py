"""The convolutions that a CPU computes itself. Torch's library takes the others."""

import math
from collections.abc import Sequence
from typing import Any

from eagerbackend._core.contraction import Product
from eagerbackend._core.target import Target
from eagerbackend._ir.value import Value, where
from eagerbackend._ops import tiled, windows
from eagerbackend._ops.rule import Call, require
from eagerbackend._ops.windows import Slide

_MANY_CHANNELS = 128
_MOST_TERMS = 1024  # of a sum in float32


def _is_depthwise(x: Any, weight: Any, groups: int) -> bool:
    return groups > 1 and x.shape[1] == weight.shape[0] == groups


def beats_native(target: Target, x: Any, weight: Any, *rest: Any, backward: bool = False) -> bool:
    """Only rows of an image that has its channels first are slow to read with a stride."""
    _, stride, padding, dilation, transposed, _, groups, *_ = rest
    is_usual = len(x.shape) == len(weight.shape) in (3, 4) and 0 not in (*x.shape, *weight.shape)
    if transposed or not is_usual or x.dtype.itemsize < 4 or not tiled.beats_native(target, x, 1):
        return False
    along = windows.slides(x.shape[2:], x.shape[2:], weight.shape[2:], stride, padding, dilation)
    is_strided = any(s.stride > 1 for s in along)
    has_channels_last = len(x.shape) == 4 and x.strides[1] == 1
    if not _is_depthwise(x, weight, groups):
        is_worth_a_copy = has_channels_last or not is_strided or weight.shape[0] >= _MANY_CHANNELS
        return (
            groups == 1
            and is_worth_a_copy
            and all(s.span <= s.stride and not s.padding for s in along)
        )
    # Torch's kernels for float64 multiply the padding by the weight, and these leave it out.
    if x.dtype.itemsize > 4 or (is_strided and (backward or not has_channels_last)):
        return False
    return all(
        s.taps > 1 and s.padding < s.span and 1 < s.inputs < 1 << 30
        and s.inputs + 2 * s.padding >= s.span + s.stride
        for s in along
    )  # fmt: skip


def maps(call: Call, x: Value, weight: Value, y: Sequence[int], settings: Sequence[Any]) -> Any:
    along = windows.slides(x.shape[2:], y[2:], weight.shape[2:], *settings[:3])
    return (_Depthwise if _is_depthwise(x, weight, settings[-1]) else _Patches)(call, weight, along)


def _has_channels_last(x: Value) -> bool:
    return bool(x.attr.strides[1] == 1 and x.shape[1] > 1)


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
        self._call.write(target, y if bias is None else y + bias)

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
    """Sums over (batch, channel, place, tap, ...), with vectors along contiguous memory."""

    def __init__(self, call: Call, weight: Value, along: list[Slide]) -> None:
        self._call, self._along, rank = call, along, 2 + 2 * len(along)
        self._places = windows.place_dims(rank, len(along))
        self._taps = windows.tap_dims(rank, len(along))
        self._weight = weight.squeeze([1])

    def _convolved(self, x: Value, weight: Value, along: list[Slide], target: Value) -> Value:
        call, is_last = self._call, x.rank == 4 and _has_channels_last(target)
        if is_last:
            weight = call.materialize(weight, [1, 2, 0])
        order = [0, 2, 3, 1] if is_last else list(range(x.rank))
        require(is_last or along[-1].stride == 1, "its result is in another order than its input")
        if x.attr.strides[order[-1]] != 1:
            x = call.materialize(x, order)
        # The dimension of the inner tap comes first.
        sides = [0] if x.rank == 3 else [0, 1] if is_last else [1, 0]
        positions, bounds = windows.inputs_of_taps(call, along), []
        for side in sides:
            bounds += [positions[side], call.number(along[side].inputs, "i64")]
        bounds += [call.number(x.attr.strides[2 + side], "i64") for side in sides[1:]]
        for side, s in reversed(list(enumerate(along))):
            moves = (-s.padding, (s.stride, s.dilation)) if side == sides[0] else (0, (0, 0))
            x = x.windows(2 + side, moves[0], (s.outputs, s.taps), moves[1])
        operands = weight.unsqueeze(0, *self._places), x, *bounds
        taps, kept = [self._taps[side] for side in sides[::-1]], [0, 1, *self._places]
        sums = call.product(operands, taps, [kept[dim] for dim in order], Product("window"))
        return sums.squeeze(taps)

    def write_output(self, x: Value, bias: Value | None, target: Value) -> None:
        y = self._convolved(x, self._weight, self._along, target)
        self._call.write(target, y if bias is None else y + bias)

    def write_input(self, y: Value, target: Value) -> None:
        """With a stride of 1, it is a convolution with the weight turned round."""
        weight, back = self._weight, []
        for dim, s in enumerate(self._along, 1):
            weight = weight.narrow(dim, s.taps - 1, s.taps, -1)
            back.append(Slide(s.outputs, s.inputs, s.taps, 1, s.span - 1 - s.padding, s.dilation))
        self._call.write(target, self._convolved(y, weight, back, target))

    def write_weight(self, x: Value, y: Value, target: Value) -> None:
        """Each image has its own sums, or each of its rows if it is large."""
        call, places = self._call, self._places
        terms = windows.taps_of_outputs(call, x, self._along) * y.unsqueeze(*self._taps)
        if any(s.padding for s in self._along):  # or an infinite gradient would make it NaN
            inside = windows.taps_of_outputs(call, x.like(1).expand(x.shape[2:]), self._along)
            terms = where(inside.ne(0), terms, 0)
        if not _has_channels_last(x):
            inner, order = places, [0, 1, *self._taps, *places]
        else:
            inner = places if math.prod(y.shape[2:]) <= _MOST_TERMS else places[-1:]
            order = [0, *places[: -len(inner)], *self._taps, *inner, 1]
        count = math.prod(terms.shape[dim] for dim in inner)
        partial = call.reduce("sum", terms, inner, count, order)
        call.write(target.squeeze([1]), call.sum(partial, [0, *places]).squeeze([0, *places]))
