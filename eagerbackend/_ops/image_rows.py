"""Convolutions with few output channels, for the CPU's kernels that run along an image's rows.

Their iteration space is that of `channels_last`.
"""

import math
from collections.abc import Sequence

from eagerbackend._core.contraction import MOST_SPAN, Convolution
from eagerbackend._core.dtypes import widened
from eagerbackend._ir.value import Value, where
from eagerbackend._ops import windows
from eagerbackend._ops.rule import Call
from eagerbackend._ops.windows import Slide

_FEWEST_COLUMNS = 4
_MOST_TERMS = 1024  # of a gradient's sum in float32


def is_possible(weight: Value, along: Sequence[Slide]) -> bool:
    last = along[-1]
    is_long = last.outputs >= _FEWEST_COLUMNS and 1 < last.inputs < 1 << 30
    is_short = last.span <= MOST_SPAN and math.prod(weight.shape[2:]) <= 8 * _MOST_TERMS
    return is_long and is_short and last.stride <= 2 and weight.dtype == widened(weight.dtype)


def convolved(
    call: Call, x: Value, weight: Value, along: Sequence[Slide], *, skips_padding: bool
) -> Value:
    """`weight` is (group, output channel, input channel, *taps), and the result is grouped so."""
    if x.attr.strides[-1] != 1:
        x = call.materialize(x)
    if not skips_padding:
        x, along = windows.with_padding_written(call, x, along)
    places, taps = (
        windows.place_dims(4 + 2 * len(along), len(along)),
        windows.tap_dims(4 + 2 * len(along), len(along)),
    )
    patches = windows.reaching_outside(x, along).grouped(weight.shape[0]).unsqueeze(2)
    operands = patches, weight.unsqueeze(0, *places), *windows.bounds(call, along)
    return call.product(operands, [3, *taps], [0, 1, 2, *places], Convolution("rows")).squeeze(
        [3, *taps]
    )


def write_weight_gradient(
    call: Call, x: Value, y: Value, along: Sequence[Slide], target: Value
) -> None:
    """As plain sums. Each image has its own, or each of its rows if it is large."""
    groups, rank = target.shape[0], 4 + 2 * len(along)
    places, taps = windows.place_dims(rank, len(along)), windows.tap_dims(rank, len(along))
    patches = windows.taps_of_outputs(call, x, along).grouped(groups).unsqueeze(2)
    terms = patches.widened() * y.grouped(groups).unsqueeze(3, *taps).widened()
    if any(map(windows.is_padded, along)):  # or an infinite gradient would make it NaN
        inside = windows.taps_of_outputs(call, terms.like(1).expand(x.shape[2:]), along)
        terms = where(inside.ne(0), terms, 0)
    if x.attr.strides[1] != 1 or groups < _FEWEST_COLUMNS:
        inner, order = places, [0, 1, 2, 3, *taps, *places]
    else:
        inner = places if math.prod(y.shape[2:]) <= _MOST_TERMS else places[-1:]
        order = [0, *places[: -len(inner)], 2, 3, *taps, *inner, 1]
    partial = call.reduce("sum", terms, inner, math.prod(terms.shape[d] for d in inner), order)
    call.write(target, call.sum(partial, [0, *places]).squeeze([0, *places]))
