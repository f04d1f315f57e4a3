"""Convolution in any number of dimensions. On a GPU it is made of sums over the iteration space

(batch, group, output channel, input channel, place, tap, place, tap, ...).
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from eagerbackend._core.kernel import GPU_FEW_ROWS
from eagerbackend._ir.value import Value
from eagerbackend._ops import cpu_convolution, windows
from eagerbackend._ops.cpu_convolution import beats_native
from eagerbackend._ops.indexing import pick
from eagerbackend._ops.matmul import contract
from eagerbackend._ops.rule import Call, gpu_rule, require
from eagerbackend._ops.windows import Phase, Slide

_MOST_PHASES = 64  # each is a launch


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

    def _gathered_back(self, y: Value) -> Value:
        """Each input has taps of its own, so it makes no tiles."""
        outputs, taps, exists = windows.readers(self._call, self._along)
        y = self.grouped(pick(self._call, y, outputs)).unsqueeze(3)
        weight = self.grouped(pick(self._call, self._weight, taps), 0).unsqueeze(0)
        return contract(self._call, y, weight, [2, *self._taps], exists)

    def _write(self, target: Value, sums: Value | None, bias: Value | None) -> None:
        """The `target` is grouped, and may have more dimensions for its places than the bias."""
        if bias is not None:
            bias = self.grouped(bias.squeeze([0, *range(2, bias.rank)]), 0)
            bias = bias.unsqueeze(0, *range(3, target.rank))
            sums = bias if sums is None else sums + bias.to(sums.dtype)
        self._call.write(target, target.like(0) if sums is None else sums)

    def _write_forward(self, x: Value, bias: Value | None, target: Value) -> None:
        self._write(self.grouped(target), self._forward(x), bias)

    def _write_back(self, y: Value, bias: Value | None, target: Value) -> None:
        along, target = self._along, self.grouped(target)
        if all(s.span <= s.stride and not s.padding for s in along):
            return self._write_patches(y, bias, target)
        if target.shape[2] > GPU_FEW_ROWS and math.prod(s.stride for s in along) <= _MOST_PHASES:
            return self._write_phases(y, bias, target)
        return self._write(target, self._gathered_back(y), bias)

    def _write_patches(self, y: Value, bias: Value | None, target: Value) -> None:
        """Windows that do not overlap make a plain product."""
        if any(s.outputs * s.taps != s.inputs for s in self._along):
            self._write(target, None, bias)
        for dim, s in reversed(list(enumerate(self._along, 3))):
            target = target.windows(dim, 0, (s.outputs, s.taps), (s.stride, s.dilation))
        y = self.grouped(y).unsqueeze(3, *self._taps)
        weight = self.grouped(self._weight, 0).unsqueeze(0, *self._places)
        self._write(target, contract(self._call, y, weight, [2]), bias)

    def _write_phases(self, y: Value, bias: Value | None, target: Value) -> None:
        """An ordinary convolution for each phase of the stride. They share one padded copy."""
        call, all_phases = self._call, [*map(windows.phases, self._along)]
        margins = [windows.margins_of(*pair) for pair in zip(self._along, all_phases, strict=True)]
        y = windows.padded(call, y, margins, 0)
        for phases in itertools.product(*all_phases):
            place, backs = target, [one.back for one in phases if one.back]
            for dim, (s, one) in enumerate(zip(self._along, phases, strict=True), 3):
                place = place.narrow(dim, one.first, one.places, s.stride)
            is_reached = len(backs) == len(phases)
            self._write(place, self._phase(y, margins, phases, backs) if is_reached else None, bias)

    def _phase(
        self, y: Value, margins: list[Slide], phases: Sequence[Phase], backs: list[Slide]
    ) -> Value:
        call, weight, inside = self._call, self._weight, []
        for n, position in reversed(list(enumerate(windows.inputs_of_taps(call, backs)))):
            s, start = backs[n], margins[n].padding - backs[n].padding
            y = y.windows(2 + n, start, (s.outputs, s.taps), (1, s.dilation))
            weight = weight.narrow(2 + n, phases[n].last_tap, s.taps, -phases[n].step)
            inside += [windows.within(call, position, 0, s.inputs)] if windows.is_padded(s) else []
        y, weight = (
            self.grouped(y).unsqueeze(3),
            self.grouped(weight, 0).unsqueeze(0, *self._places),
        )
        only = functools.reduce(operator.and_, inside) if inside else None
        return contract(call, y, weight, [2, *self._taps], only)

    def write_output(self, x: Value, bias: Value | None, target: Value) -> None:
        (self._write_back if self._is_transposed else self._write_forward)(x, bias, target)

    def write_input(self, y: Value, target: Value) -> None:
        (self._write_forward if self._is_transposed else self._write_back)(y, None, target)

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
