"""Image filters on a CPU: convolutions whose channels would leave a vector nearly empty.

Vectors run along the rows of planes, over (batch, group, output, input, place, tap, ...).
"""

import math
from collections.abc import Sequence
from typing import Any

from eagerbackend._ir.value import Value, where
from eagerbackend._ops import windows
from eagerbackend._ops.rule import Call
from eagerbackend._ops.windows import Slide

_MOST_CHANNELS = 4
_MOST_PAIRS = 9  # of an output and an input. More are quicker in tiles, which share their loads
_MOST_TERMS = 1024  # of a sum in float32
_FEWEST_PIXELS, _SHORTEST_ROW = 1 << 14, 64


def is_filter(x: Any, weight: Any, along: Sequence[Slide]) -> bool:
    """For tensors and for values alike."""
    if x.shape[1] > _MOST_CHANNELS or weight.shape[0] > _MOST_CHANNELS:
        return False
    if math.prod(weight.shape[:2]) > _MOST_PAIRS or all(s.taps == 1 for s in along):
        return False
    is_large = math.prod(x.shape) >= _FEWEST_PIXELS and x.shape[-1] >= _SHORTEST_ROW
    return bool(is_large and along[-1].stride <= 2 and math.prod(weight.shape[1:]) <= _MOST_TERMS)


def write_output(
    call: Call, x: Value, weight: Value, bias: Value | None, along: Sequence[Slide], target: Value
) -> None:
    groups, rank = x.shape[1] // weight.shape[1], 2 * weight.rank
    places, taps = windows.place_dims(rank, len(along)), windows.tap_dims(rank, len(along))
    planes = x if x.attr.strides[-1] == 1 else call.materialize(x)
    patches = windows.taps_of_outputs(call, planes, along).grouped(groups).unsqueeze(2)
    terms = patches.widened() * weight.grouped(groups, 0).unsqueeze(0, *places).widened()
    if windows.skips_padding(x, weight, groups) and any(s.padding for s in along):
        inside = windows.taps_of_outputs(call, terms.like(1).expand(x.shape[2:]), along)
        terms = where(inside.ne(0), terms, 0)  # or an infinite weight would make it NaN
    dims, order = [3, *taps], [0, 1, 2, *places[:-1], 3, *taps, places[-1]]
    sums = call.reduce("sum", terms, dims, math.prod(weight.shape[1:]), order).squeeze(dims)
    call.write(
        target.grouped(groups), sums if bias is None else sums + bias.grouped(groups).widened()
    )
