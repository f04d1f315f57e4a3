"""Sliding windows as strided views, which convolution and pooling reduce over."""

from collections.abc import Sequence
from typing import NamedTuple

from eagerbackend._ir.value import Number, Value
from eagerbackend._ops.rule import Call


class Slide(NamedTuple):
    """Tap `k` of window `o` is input ``o * stride + k * dilation - padding``."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    padding: int
    dilation: int


def slides(inputs: Sequence[int], outputs: Sequence[int], *settings: Sequence[int]) -> list[Slide]:
    """`settings` are taps, stride, padding and dilation; one number stands for every dimension."""
    columns = [list(setting) * (len(inputs) // len(setting)) for setting in settings]
    return list(map(Slide, inputs, outputs, *columns))


def _embedded(
    call: Call, x: Value, places: Sequence[tuple[int, int, int]], filler: Number
) -> Value:
    """`x` inside a larger array. A place is (length, start, step), for each last dimension."""
    first = x.rank - len(places)
    shape = (*x.shape[:first], *(length for length, _, _ in places))
    if shape == x.shape and x.op == "load":
        return x
    larger = inside = call.temporary(x.dtype, shape)
    call.write(larger, x.like(filler))
    for dim, (_, start, step) in enumerate(places, first):
        inside = inside.narrow(dim, start, x.shape[dim], step)
    call.write(inside, x)
    return larger


def taps_of_outputs(call: Call, x: Value, along: Sequence[Slide], filler: Number = 0) -> Value:
    """Each last dimension of the input `x` becomes (output, tap)."""
    reach = [(s.outputs - 1) * s.stride + (s.taps - 1) * s.dilation + 1 for s in along]
    places = [
        (max(r, s.inputs + s.padding), s.padding, 1) for r, s in zip(reach, along, strict=True)
    ]
    x = _embedded(call, x, places, filler)
    for dim, s in reversed(list(enumerate(along, x.rank - len(along)))):
        x = x.windows(dim, 0, (s.outputs, s.taps), (s.stride, s.dilation))
    return x


def outputs_of_inputs(call: Call, y: Value, along: Sequence[Slide], filler: Number = 0) -> Value:
    """Each last dimension of the output `y` becomes (input, tap): the window that reads that input
    with that tap, or `filler` if none does."""
    leads = [(s.taps - 1) * s.dilation for s in along]
    places = [
        (lead + max(s.inputs + s.padding, (s.outputs - 1) * s.stride + 1), lead, s.stride)
        for lead, s in zip(leads, along, strict=True)
    ]
    first = y.rank - len(along)
    y = _embedded(call, y, places, filler)
    for i, s in reversed(list(enumerate(along))):
        y = y.windows(first + i, s.padding + leads[i], (s.inputs, s.taps), (1, -s.dilation))
    return y


def tap_dims(rank: int, count: int) -> list[int]:
    return list(range(rank - 2 * count + 1, rank, 2))


def place_dims(rank: int, count: int) -> list[int]:
    return list(range(rank - 2 * count, rank, 2))
