"""Convolution in any number of dimensions. On a GPU it is made of sums over the iteration space

(batch, group, output channel, input channel, place, tap, place, tap, ...).
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from eagerbackend._ir.value import Value
from eagerbackend._ops import cpu_convolution, windows
from eagerbackend._ops.cpu_convolution import beats_native
from eagerbackend._ops.indexing import pick
from eagerbackend._ops.matmul import contract
from eagerbackend._ops.rule import Call, gpu_rule, require


class _Convolution:
    """The three linear maps among a convolution's input, weight and output.

    A transposed convolution is an ordinary one with input and output exchanged.
    """

    def __init__(
        self, call: Call, x: Value, weight: Value, y: Sequence[int], settings: Sequence[Any]
    ) -> None:
        stride, padding, dilation, transposed, _, self._groups = settings
        require(x.rank == weight.rank and 0 not in (*x.shape, *y), "it is unbatched or empty")
        inputs, outputs = (y[2:], x.shape[2:]) if transposed else (x.shape[2:], y[2:])
        self._call, self._input, self._weight, self._is_transposed = call, x, weight, transposed
        self._along = windows.slides(inputs, outputs, weight.shape[2:], stride, padding, dilation)
        self._taps = windows.tap_dims(2 * weight.rank, len(self._along))
        self._places = windows.place_dims(2 * weight.rank, len(self._along))

    def grouped(self, x: Value, dim: int = 1) -> Value:
        return x.grouped(self._groups, dim)

    def _counted_taps(self) -> Value | None:
        call, along = self._call, self._along
        if self._input.dtype != "f32" or not any(s.padding for s in along):
            return None
        counted, skips = [], windows.skips_padding(self._input, self._weight, self._groups)
        for s, position in zip(along, windows.inputs_of_taps(call, along), strict=True):
            margin = 0 if skips else s.padding  # so that both share a kernel
            counted.append(windows.within(call, position, -margin, s.inputs + margin))
        return functools.reduce(operator.and_, counted)

    def _over_patches(self, x: Value, factor: Value, dims: list[int]) -> Value:
        patches = self.grouped(windows.taps_of_outputs(self._call, x, self._along)).unsqueeze(2)
        return contract(self._call, patches, factor, dims, self._counted_taps())

    def _forward(self, x: Value) -> Value:
        weight = self.grouped(self._weight, 0).unsqueeze(0, *self._places)
        return self._over_patches(x, weight, [3, *self._taps])

    def _backward(self, y: Value) -> Value:
        outputs, taps, exists = windows.readers(self._call, self._along)
        y = self.grouped(pick(self._call, y, outputs)).unsqueeze(3)
        weight = self.grouped(pick(self._call, self._weight, taps), 0).unsqueeze(0)
        return contract(self._call, y, weight, [2, *self._taps], exists)

    def write_output(self, x: Value, bias: Value | None, target: Value) -> None:
        y = self._backward(x) if self._is_transposed else self._forward(x)
        y = y if bias is None else y + self.grouped(bias).to(y.dtype)
        self._call.write(self.grouped(target), y)

    def write_input(self, y: Value, target: Value) -> None:
        x = self._forward(y) if self._is_transposed else self._backward(y)
        self._call.write(self.grouped(target), x)

    def write_weight(self, x: Value, y: Value, target: Value) -> None:
        x, y = (y, x) if self._is_transposed else (x, y)
        y = self.grouped(y).unsqueeze(3, *self._taps)
        self._call.write(self.grouped(target, 0), self._over_patches(x, y, [0, *self._places]))


def _maps(call: Call, *operands: Any) -> Any:
    return (_Convolution if call.target.is_gpu else cpu_convolution.Maps)(call, *operands)


@gpu_rule("convolution", exact_probe=True, beats_native=beats_native)
def _convolution(call: Call, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    result = call.result(0, call.shapes[0])
    bias = None if bias is None else bias.along(1, x.rank)
    _maps(call, x, weight, result.shape, settings).write_output(x, bias, result)
    return result


@gpu_rule(
    "convolution_backward",
    exact_probe=True,
    beats_native=lambda target, grad, *rest: beats_native(target, *rest, backward=True),
)
def _convolution_backward(
    call: Call, grad: Value, x: Value, weight: Value, _: Any, *settings_and_mask: Any
) -> tuple[Value | None, ...]:
    *settings, wanted = settings_and_mask
    maps = _maps(call, x, weight, grad.shape, settings)
    results: list[Any] = [d and call.result(i, call.shapes[i]) for i, d in enumerate(call.dtypes)]
    if wanted[0]:
        maps.write_input(grad, results[0])
    if wanted[1]:
        maps.write_weight(x, grad, results[1])
    if wanted[2]:
        dims = [0, *range(2, grad.rank)]
        call.write(results[2], call.sum(grad, dims).squeeze(dims))
    return tuple(results)
