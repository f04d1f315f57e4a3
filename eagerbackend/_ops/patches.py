"""Convolutions whose windows do not overlap, as a CPU's plain matrix products."""

from eagerbackend._ir.value import Value
from eagerbackend._ops import tiled, windows
from eagerbackend._ops.rule import Call
from eagerbackend._ops.windows import Slide, has_channels_last


class Patches:
    """Products over (batch, output channel, input channel, place, tap, ...)."""

    def __init__(self, call: Call, weight: Value, along: list[Slide]) -> None:
        self._call, self._along, rank = call, along, 3 + 2 * len(along)
        self._places = windows.place_dims(rank, len(along))
        self._taps = windows.tap_dims(rank, len(along))
        self._weight = weight.unsqueeze(0, *self._places)

    def _patches(self, x: Value) -> Value:
        return windows.taps_of_outputs(self._call, x, self._along).unsqueeze(1)

    def _order(self, target: Value, channels: list[int]) -> list[int]:
        if has_channels_last(target):
            return [0, *self._places, *channels[1:], channels[0]]
        return [0, *channels, *self._places]

    def write_output(self, x: Value, bias: Value | None, target: Value) -> None:
        dims, order = [2, *self._taps], self._order(target, [1])
        y = tiled.product(self._call, self._patches(x), self._weight, dims, order).squeeze(dims)
        self._call.write(target, y if bias is None else y + bias.widened())

    def write_input(self, y: Value, bias: Value | None, target: Value) -> None:
        if any(s.outputs * s.taps != s.inputs for s in self._along):
            self._call.write(target, target.like(0) if bias is None else bias)
        y, order = y.unsqueeze(2, *self._taps), self._order(target, [2, *self._taps])
        x = tiled.product(self._call, y, self._weight, [1], order)
        if bias is not None:
            x += bias.unsqueeze(1, *self._taps).widened()
        self._call.write(self._patches(target), x)

    def write_weight(self, x: Value, y: Value, target: Value) -> None:
        own = [1, 2, *self._taps]
        order, dims = [own[dim] for dim in target.attr.memory_order], [0, *self._places]
        sums = tiled.product(self._call, y.unsqueeze(2, *self._taps), self._patches(x), dims, order)
        self._call.write(target, sums.squeeze(dims))
