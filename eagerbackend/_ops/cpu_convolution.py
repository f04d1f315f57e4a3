"""Convolutions on a CPU: which of three kinds of kernel takes them, if any."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from eagerbackend._core.contraction import MOST_DEPTH, MOST_TAPS, vector_lanes
from eagerbackend._core.dtypes import widened
from eagerbackend._core.sizes import smaller
from eagerbackend._core.target import Target
from eagerbackend._ir.value import Value
from eagerbackend._ops import channels_last, image_rows, tiled, windows
from eagerbackend._ops.patches import Patches
from eagerbackend._ops.rule import Call
from eagerbackend._ops.windows import Slide, has_channels_last

_FEWEST_CHANNELS = 16  # that fill the vectors of the ops around a convolution
_FEW_PIXELS, _FEW_PHASES, _MOST_PHASES = 8, 8, 64
_SHORTEST_LINE = 7


def beats_native(target: Target, x: Any, weight: Any, *rest: Any, backward: bool = False) -> bool:
    _, stride, padding, dilation, transposed, _, groups, *_ = rest
    is_usual = len(x.shape) == len(weight.shape) in (3, 4, 5) and 0 not in (*x.shape, *weight.shape)
    if not is_usual or groups < 1 or not tiled.beats_native(target, x, math.prod(x.shape)):
        return False
    along = windows.slides(x.shape[2:], x.shape[2:], weight.shape[2:], stride, padding, dilation)
    if groups == 1 and _are_apart(along):
        return True
    phases = math.prod(s.stride for s in along) if backward or transposed else 1
    taps, sides = math.prod(weight.shape[2:]), (weight.shape[0] // groups, weight.shape[1])
    return bool(phases <= _MOST_PHASES and taps <= MOST_TAPS and max(sides) <= MOST_DEPTH)


def _are_apart(along: Sequence[Slide]) -> bool:
    return all(s.span <= s.stride and not s.padding for s in along)


class Maps:
    """The three linear maps among a convolution's input, weight and output. `along` describes the
    ordinary convolution, of which a transposed one exchanges input and output."""

    def __init__(
        self, call: Call, x: Value, weight: Value, y: Sequence[int], settings: Sequence[Any]
    ) -> None:
        stride, padding, dilation, self._is_transposed, _, self._groups = settings
        inputs, outputs = (y[2:], x.shape[2:]) if self._is_transposed else (x.shape[2:], y[2:])
        along = windows.slides(inputs, outputs, weight.shape[2:], stride, padding, dilation)
        self._call, self._weight, self._along = call, weight, along
        self._skips_padding = windows.skips_padding(x, weight, self._groups)

    def write_output(self, x: Value, bias: Value | None, target: Value) -> None:
        self._call.weights.append(self._weight.attr.operand)
        self._prefer_channels_last(x, target)
        (self._backward if self._is_transposed else self._forward)(x, bias, target, keeps=True)

    def write_input(self, y: Value, target: Value) -> None:
        self._prefer_channels_last(y, target)
        (self._forward if self._is_transposed else self._backward)(y, None, target, keeps=False)

    def write_weight(self, x: Value, y: Value, target: Value) -> None:
        self._prefer_channels_last(x, y)
        x, y = (y, x) if self._is_transposed else (x, y)
        call, along = self._call, self._along
        if patches := self._as_patches(y, phases=1):
            return patches.write_weight(x, y, target)
        if not self._skips_padding:
            x, along = windows.with_padding_written(call, x, along)
        target = target.grouped(self._groups, 0)
        pairs = target.shape[1] * target.shape[2]
        is_thin = pairs == 1 or max(pairs, x.shape[1], y.shape[1]) < _FEWEST_CHANNELS
        kind = image_rows if is_thin else channels_last
        return kind.write_weight_gradient(call, x, y, along, target)

    def _prefer_channels_last(self, *images: Value) -> None:
        wide = (x for x in images if x.shape[1] >= _FEWEST_CHANNELS)
        self._call.channels_last.update(x.attr.operand for x in wide)

    def _as_patches(self, image: Value, phases: int) -> Patches | None:
        """A plain product, unless the image along whose channels vectors would run suits that."""
        # A lone window overlaps no other.
        along = [s._replace(stride=s.span) if s.outputs == 1 else s for s in self._along]
        if self._groups > 1 or not _are_apart(along):
            return None
        is_listed = (
            has_channels_last(image)
            and self._along == along
            and image.shape[0] * math.prod(image.shape[2:]) > _FEW_PIXELS
            and max(self._weight.shape[:2]) <= MOST_DEPTH
            and math.prod(self._weight.shape[2:]) <= MOST_TAPS
            and phases <= _FEW_PHASES
        )
        return None if is_listed else Patches(self._call, self._weight, along)

    def _suits_rows(self, x: Value, weight: Value, along: Sequence[Slide], target: Value) -> bool:
        """Whether vectors along the channels would be emptier, or need two changes of order."""
        groups, columns, depth = weight.shape[:3]
        lanes = vector_lanes(self._call.target, widened(weight.dtype))
        if groups >= lanes // 2 and channels_last.has_groups_in_vectors(columns, depth, lanes):
            is_thin = columns == 1 and not (has_channels_last(x) or has_channels_last(target))
        else:
            # Along rows each multiplication needs a load, and a tile has eight of them.
            width, others = along[-1].outputs, x.shape[0] * groups * columns
            height = smaller(along[-2].outputs if len(along) > 1 else others, 8)
            filled = width * height * lanes // ((width + lanes - 1) // lanes * lanes)
            is_thin = columns * (40 if has_channels_last(x) and groups == 1 else 24) <= filled
        return is_thin and image_rows.is_possible(weight, along)

    def _convolve(
        self,
        x: Value,
        weight: Value,
        along: Sequence[Slide],
        bias: Value | None,
        target: Value,
        *,
        skips_padding: bool,
        keeps: bool,
    ) -> None:
        call = self._call
        if self._suits_rows(x, weight, along, target):
            sums = image_rows.convolved(call, x, weight, along, skips_padding=skips_padding)
        else:
            is_upright = target.attr.strides[-1] == 1 and target.shape[-1] >= _SHORTEST_LINE
            sums = channels_last.convolved(
                call, x, weight, along,
                skips_padding=skips_padding, keeps_weight=keeps, is_upright=is_upright,
            )  # fmt: skip
        groups = sums.shape[1]
        sums = sums if bias is None else sums + bias.grouped(groups).widened()
        call.write(target.grouped(groups), sums)

    def _forward(self, x: Value, bias: Value | None, target: Value, *, keeps: bool) -> None:
        if patches := self._as_patches(target, phases=1):
            return patches.write_output(x, bias, target)
        weight, skips = self._weight.grouped(self._groups, 0), self._skips_padding
        return self._convolve(
            x, weight, self._along, bias, target, skips_padding=skips, keeps=keeps
        )

    def _backward(self, y: Value, bias: Value | None, target: Value, *, keeps: bool) -> None:
        call, along = self._call, self._along
        if patches := self._as_patches(target, math.prod(s.stride for s in along)):
            return patches.write_input(y, bias, target)
        weight = self._weight.grouped(self._groups, 0).permute(0, 2, 1, *range(3, y.rank + 1))
        if any(s.stride > 1 for s in along):  # once, for all phases
            unstrided = [s._replace(stride=1) for s in along]
            if not self._suits_rows(y, weight, unstrided, target):
                y = channels_last.with_channels_last(call, y)
            elif y.attr.strides[-1] != 1:
                y = call.materialize(y)
        for phases in itertools.product(*map(windows.phases, along)):
            own, place, back = weight, target, [one.back for one in phases if one.back]
            for dim, (s, one) in enumerate(zip(along, phases, strict=True), 2):
                place = place.narrow(dim, one.first, one.places, s.stride)
                if one.back:
                    own = own.narrow(dim + 1, one.last_tap, one.back.taps, -one.step)
            if len(back) < len(along):
                call.write(place, place.like(0) if bias is None else bias)
            else:
                self._convolve(y, own, back, bias, place, skips_padding=True, keeps=keeps)
        return None
