"""Convolution in any number of dimensions, as sums over the box

(batch, group, output channel, input channel, place, tap, place, tap, ...).
"""

from collections.abc import Sequence
from typing import Any

from eagerbackend._ir.value import Value
from eagerbackend._ops import windows
from eagerbackend._ops.matmul import contract
from eagerbackend._ops.rule import Call, require, rule


class _Convolution:
    """The three linear maps among a convolution's input, weight and output."""

    def __init__(
        self, call: Call, x: Sequence[int], weight: Value, y: Sequence[int], settings: Sequence[Any]
    ) -> None:
        stride, padding, dilation, _, _, self._groups = settings
        require(len(x) == weight.rank and 0 not in (*x, *y), "it is unbatched or empty")
        self._call = call
        self._along = windows.slides(x[2:], y[2:], weight.shape[2:], stride, padding, dilation)
        self._taps = windows.tap_dims(2 * weight.rank, len(self._along))
        self._places = windows.place_dims(2 * weight.rank, len(self._along))
        self._weight = self.grouped(weight, 0).unsqueeze(0, *self._places)

    def grouped(self, x: Value, dim: int = 1) -> Value:
        return x.unflatten(dim, (self._groups, x.shape[dim] // self._groups))

    def _patches(self, x: Value) -> Value:
        return self.grouped(windows.taps_of_outputs(self._call, x, self._along)).unsqueeze(2)

    def to_output(self, x: Value) -> Value:
        return contract(self._call, self._patches(x), self._weight, [3, *self._taps])

    def to_input(self, y: Value) -> Value:
        readers = self.grouped(windows.outputs_of_inputs(self._call, y, self._along)).unsqueeze(3)
        return contract(self._call, readers, self._weight, [2, *self._taps])

    def to_weight(self, x: Value, y: Value) -> Value:
        y = self.grouped(y).unsqueeze(3, *self._taps)
        return contract(self._call, self._patches(x), y, [0, *self._places])


def _oriented(call: Call, x: Value, weight: Value, y: Sequence[int], settings: Any) -> _Convolution:
    """A transposed convolution is an ordinary one with input and output exchanged."""
    ends = (y, x.shape) if settings[3] else (x.shape, y)
    return _Convolution(call, ends[0], weight, ends[1], settings)


@rule("convolution", gpu_only=True, exact_probe=True)
def _convolution(call: Call, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    result = call.result(0, call.shapes[0])
    maps = _oriented(call, x, weight, result.shape, settings)
    y = maps.to_input(x) if settings[3] else maps.to_output(x)
    if bias is not None:
        y = y + maps.grouped(bias.along(1, x.rank)).to(y.dtype)
    call.write(maps.grouped(result), y)
    return result


@rule("convolution_backward", gpu_only=True, exact_probe=True)
def _convolution_backward(
    call: Call, grad: Value, x: Value, weight: Value, _: Any, *settings_and_mask: Any
) -> tuple[Value | None, ...]:
    *settings, wanted = settings_and_mask
    maps, transposed = _oriented(call, x, weight, grad.shape, settings), settings[3]
    results: list[Any] = [d and call.result(i, call.shapes[i]) for i, d in enumerate(call.dtypes)]
    if wanted[0]:
        call.write(
            maps.grouped(results[0]), (maps.to_output if transposed else maps.to_input)(grad)
        )
    if wanted[1]:
        ends = (grad, x) if transposed else (x, grad)
        call.write(maps.grouped(results[1], 0), maps.to_weight(*ends))
    if wanted[2]:
        dims = [0, *range(2, grad.rank)]
        call.write(results[2], call.sum(grad, dims).squeeze(dims))
    return tuple(results)
