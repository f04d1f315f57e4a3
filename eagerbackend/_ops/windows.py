"""Sliding windows as strided views, which convolution and pooling reduce over."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from eagerbackend._core.sizes import larger
from eagerbackend._ir.value import Number, Value, apply
from eagerbackend._ops import formulas as f
from eagerbackend._ops.rule import Call


class Slide(NamedTuple):
    """Tap `k` of window `o` is input ``o * stride + k * dilation - padding``."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def slides(inputs: Sequence[int], outputs: Sequence[int], *settings: Sequence[int]) -> list[Slide]:
    """`settings` are taps, stride, padding and dilation; one number stands for every dimension."""
    columns = [list(setting) * (len(inputs) // len(setting)) for setting in settings]
    return list(map(Slide, inputs, outputs, *columns))


def skips_padding(x: Value, weight: Value, groups: int) -> bool:
    """Whether torch hands this convolution to oneDNN, which leaves the padding out.

    Its own kernels multiply by zero there, and an infinite factor tells the two apart.
    """
    taps = weight.shape[2:]
    is_wide = len(taps) > 1 and min(taps[-2:]) > 3
    is_large = x.shape[0] > 1 or math.prod(x.shape[:4]) > 20480
    return x.dtype == "f32" and (groups > 1 or is_wide or is_large)


def padded(call: Call, x: Value, along: Sequence[Slide], filler: Number) -> Value:
    first = x.rank - len(along)
    lengths = (max((s.outputs - 1) * s.stride + s.span, s.inputs + s.padding) for s in along)
    shape = (*x.shape[:first], *lengths)
    if shape == x.shape and x.op == "load":
        return x
    order = () if call.target.is_gpu or x.op != "load" else x.attr.memory_order
    larger = inside = call.temporary(x.dtype, shape, order)
    call.write(larger, x.like(filler))
    for dim, s in enumerate(along, first):
        inside = inside.narrow(dim, s.padding, s.inputs)
    call.write(inside, x)
    return larger


def taps_of_outputs(call: Call, x: Value, along: Sequence[Slide], filler: Number = 0) -> Value:
    """Each last dimension of the input `x` becomes (output, tap)."""
    x = padded(call, x, along, filler)
    for dim, s in reversed(list(enumerate(along, x.rank - len(along)))):
        x = x.windows(dim, 0, (s.outputs, s.taps), (s.stride, s.dilation))
    return x


def with_padding_written(call: Call, x: Value, along: Sequence[Slide]) -> tuple[Value, list[Slide]]:
    x = padded(call, x, along, 0)
    return x, [s._replace(inputs=n, padding=0) for s, n in zip(along, x.shape[2:], strict=True)]


def reaching_outside(x: Value, along: Sequence[Slide]) -> Value:
    """As `taps_of_outputs`, for a CPU's convolution, which reads only within its `bounds`."""
    for dim, s in reversed(list(enumerate(along, 2))):
        x = x.windows(dim, -s.padding, (s.outputs, s.taps), (s.stride, s.dilation))
    return x


def is_padded(s: Slide) -> bool:
    return s.padding > 0 or (s.outputs - 1) * s.stride + s.span - s.padding > s.inputs


def bounds(
    call: Call, along: Sequence[Slide], *, skips_padding: bool = True, always: bool = False
) -> list[Value]:
    """The last arguments of a `Convolution`: for its padded sides, or `always` for all."""
    found = [call.number(int(skips_padding), "i64")]
    for s, position in zip(along, inputs_of_taps(call, along), strict=True):
        found += [position, call.number(s.inputs, "i64")] if always or is_padded(s) else []
    return found


class Phase(NamedTuple):
    """The inputs from the `first` on, a stride apart. The way `back` to them from the outputs is a
    convolution without a stride, if any tap reads them. It takes every `step`th tap, backwards."""

    first: int
    places: int
    back: Slide | None = None
    last_tap: int = 0
    step: int = 0


def phases(s: Slide) -> list[Phase]:
    found: list[Phase] = []
    step = s.stride // math.gcd(s.stride, s.dilation)
    for first in (first for first in range(s.stride) if first < s.inputs):
        reaching = (k for k in range(step) if (first + s.padding - k * s.dilation) % s.stride == 0)
        tap, places = next(reaching, None), (s.inputs - first + s.stride - 1) // s.stride
        if tap is None or tap >= s.taps:
            found.append(Phase(first, places))
            continue
        count = (s.taps - tap + step - 1) // step
        last = tap + (count - 1) * step
        padding = (last * s.dilation - first - s.padding) // s.stride
        back = Slide(s.outputs, places, count, 1, padding, s.dilation * step // s.stride)
        found.append(Phase(first, places, back, last, step))
    return found


def margins_of(s: Slide, own: Sequence[Phase]) -> Slide:
    """How to pad the outputs so that the way back of each phase stays inside."""
    backs = [phase.back for phase in own if phase.back]
    before = functools.reduce(larger, (back.padding for back in backs), 0)
    ends = (back.outputs + back.span - 1 - back.padding for back in backs)
    return Slide(s.outputs, before + functools.reduce(larger, ends, 1), 1, 1, before, 1)


def _as_pair(x: Value, pair: int, count: int) -> Value:
    """A matrix, as one of `count` pairs of dimensions."""
    return x.unsqueeze(*(dim for dim in range(2 * count) if dim // 2 != pair))


def inputs_of_taps(call: Call, along: Sequence[Slide]) -> list[Value]:
    """For each (output, tap, ...): the input's coordinates, which may lie in the padding."""
    own = (call.positions((s.outputs, s.taps), (s.stride, s.dilation), -s.padding) for s in along)
    return [_as_pair(position, i, len(along)) for i, position in enumerate(own)]


def within(call: Call, position: Value, start: int, stop: int) -> Value:
    low, high = (call.number(n, position.dtype) for n in (start, stop))
    return (position >= low) & (position < high)


def readers(call: Call, along: Sequence[Slide]) -> tuple[list[Value], list[Value], Value]:
    """For each (input, candidate, ...): an output, its tap, and whether that reads the input."""
    outputs, taps, exists = (
        [_as_pair(x, i, len(along)) for i, x in enumerate(column)]
        for column in zip(*(_readers_along(call, s) for s in along), strict=True)
    )
    return outputs, taps, functools.reduce(operator.and_, exists)


def _readers_along(call: Call, s: Slide) -> tuple[Value, Value, Value]:
    """The candidates are the windows that span an input, or the taps if those are fewer."""
    spanning = min((s.span + s.stride - 1) // s.stride, s.outputs)
    shape = s.inputs, min(spanning, s.taps)
    place, candidate = call.positions(shape, (1, 0), s.padding), call.coordinate(shape, 1)
    stride, dilation, last = (
        call.number(n, place.dtype) for n in (s.stride, s.dilation, s.outputs - 1)
    )
    if spanning <= s.taps:
        output = f.minimum(apply("quotient", place, stride), last) - candidate
        tap = place - output * stride
        tap = tap if s.dilation == 1 else apply("quotient", tap, dilation)
    else:
        output, tap = apply("quotient", place - candidate * dilation, stride), candidate
    exists = within(call, output, 0, s.outputs) & (tap < call.number(s.taps, tap.dtype))
    if s.dilation != 1:
        exists = exists & place.eq(output * stride + tap * dilation)
    return output, tap, exists


def tap_dims(rank: int, count: int) -> list[int]:
    return list(range(rank - 2 * count + 1, rank, 2))


def place_dims(rank: int, count: int) -> list[int]:
    return list(range(rank - 2 * count, rank, 2))


def has_channels_last(x: Value) -> bool:
    return bool(x.attr.strides[1] == 1 and x.shape[1] > 1)
