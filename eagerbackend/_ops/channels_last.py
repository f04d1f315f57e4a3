"""Convolutions for the CPU's kernels that run along the channels, with their packed weights.

Their iteration space is (batch, group, output channel, input channel, place, tap, place, tap, ...).
"""

import math
from collections.abc import Sequence

from eagerbackend._core.contraction import Convolution, panel_width, vector_lanes
from eagerbackend._core.dtypes import widened
from eagerbackend._core.sizes import larger, smaller
from eagerbackend._ir.value import Value
from eagerbackend._ops import windows
from eagerbackend._ops.rule import Call
from eagerbackend._ops.windows import Slide

_FEWEST_SQUARES = 48  # with fewer, Winograd's larger weight takes longer to read than it saves
_FEW_CHANNELS = 16
_WINOGRAD_CHANNELS = 16, 640
_PART_PIXELS, _MOST_PARTS, _MOST_PARTIAL_SUMS = 1024, 32, 1 << 20


def with_channels_last(call: Call, x: Value) -> Value:
    if x.dtype == widened(x.dtype) and (x.shape[1] == 1 or x.attr.strides[1] == 1):
        return x
    return call.materialize(x.widened(), [0, *range(2, x.rank), 1])


def _packed(call: Call, planes: Sequence[Value], source: Value | None) -> Value:
    """Each of the `planes` is (group, block, column of a block, *terms). They are laid out as
    (group, panel, plane, *terms, column), and the result is the first, as (group, column, *terms).
    The copy is kept while its `source` stays the same."""
    groups, blocks, inner, *terms = planes[0].shape
    dtype, lanes = planes[0].dtype, vector_lanes(call.target, planes[0].dtype)
    width = smaller(panel_width(call.target, dtype), (blocks * inner + lanes - 1) // lanes * lanes)
    each = width // inner
    whole, rest = divmod(blocks, each)
    shape = len(planes), groups, (blocks + each - 1) // each, each, inner, *terms
    packed = call.temporary(dtype, shape, [1, 2, 0, *range(5, len(shape)), 3, 4])
    if source is not None:
        call.prepared[packed.attr.operand] = source.attr.operand
    places = [packed.narrow(0, n, 1).squeeze([0]) for n in range(len(planes))]
    for first, panels, count in (0, whole, each), (whole, 1, rest):
        own = (place.narrow(1, first, panels).narrow(2, 0, count) for place in places)
        given = (plane.windows(1, first * each, (panels, count), (each, 1)) for plane in planes)
        call.write_together(list(zip(own, given, strict=True)))
    if rest * inner % lanes:
        call.write(packed.narrow(2, whole, 1).narrow(3, rest, each - rest), packed.like(0))
    first_panel = places[0].narrow(1, 0, 1).narrow(2, 0, 1).squeeze([1, 2])
    return first_panel.viewed(
        (groups, blocks * inner, *terms),
        lambda access: access._replace(strides=(access.strides[0], 1, *access.strides[2:])),
    )


def _for_winograd(weight: Value) -> list[Value]:
    def changed(a: Value, b: Value, c: Value) -> list[Value]:
        return [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]

    def tap(i: int, j: int) -> Value:
        return weight.narrow(4, i, 1).narrow(5, j, 1)

    columns = [changed(*(tap(i, j) for i in range(3))) for j in range(3)]
    return [plane for row in zip(*columns, strict=True) for plane in changed(*row)]


def _suits_winograd(x: Value, weight: Value, along: Sequence[Slide]) -> bool:
    (groups, columns, depth), (fewest, most) = weight.shape[:3], _WINOGRAD_CHANNELS
    return (
        x.dtype == "f32"
        and len(along) == 2
        and all((s.stride, s.dilation, s.taps) == (1, 1, 3) and s.outputs > 1 for s in along)
        and groups == 1
        and fewest <= depth <= most
        and columns >= fewest
        and x.shape[0] * math.prod((s.outputs + 1) // 2 for s in along) >= _FEWEST_SQUARES
    )


def convolved(
    call: Call,
    x: Value,
    weight: Value,
    along: Sequence[Slide],
    *,
    skips_padding: bool,
    keeps_weight: bool,
    is_upright: bool,
) -> Value:
    """`weight` is (group, output channel, input channel, *taps). The result's channels are cut into
    two dimensions, as `Value.grouped` does. If it `is_upright`, they come before its places."""
    x, source = with_channels_last(call, x), weight if keeps_weight else None
    rank = 4 + 2 * len(along)
    places, taps = windows.place_dims(rank, len(along)), windows.tap_dims(rank, len(along))
    groups, columns, depth = weight.shape[:3]
    patches, wide, extra = windows.reaching_outside(x, along), weight.widened(), []
    if groups > 1 and has_groups_in_vectors(columns, depth, vector_lanes(call.target, x.dtype)):
        settings, planes = Convolution("direct", int(depth)), [wide.unsqueeze(0)]
        patches = patches.unsqueeze(1, 3)
    else:
        settings, planes = Convolution("direct"), [wide.unsqueeze(2)]
        patches = patches.grouped(groups).unsqueeze(2)
    if is_winograd := _suits_winograd(x, weight, along):
        settings, planes = Convolution("winograd"), _for_winograd(planes[0])
        extra = [weight.unsqueeze(0, *places)]
    if depth < _FEW_CHANNELS and not settings.group_size:  # so that a line of taps is one run
        packed = _packed(call, [planes[0].permute(0, 1, 2, *range(4, weight.rank + 1), 3)], source)
        packed = packed.permute(0, 1, weight.rank - 1, *range(2, weight.rank - 1))
    else:
        packed = _packed(call, planes, source)
    operands = [patches, packed.unsqueeze(0, *places)]
    operands += windows.bounds(call, along, skips_padding=skips_padding, always=is_winograd)
    order = [0, 1, 2, *places] if is_upright else [0, *places, 1, 2]
    settings = settings._replace(is_upright=is_upright)
    sums = call.product([*operands, *extra], [*taps, 3], order, settings)
    return sums.squeeze([3, *taps])


def has_groups_in_vectors(columns: int, depth: int, lanes: int) -> bool:
    """Whether groups of so many output and input channels lie side by side in a vector."""
    return columns == depth and any(depth == size for size in (1, 2, 4, 8) if size <= lanes)


def write_weight_gradient(
    call: Call, x: Value, y: Value, along: Sequence[Slide], target: Value
) -> None:
    """`target` is (group, output channel, input channel, *taps). Padding is left out."""
    groups, rank = target.shape[0], 4 + 2 * len(along)
    places, taps = windows.place_dims(rank, len(along)), windows.tap_dims(rank, len(along))
    patches = (
        windows.reaching_outside(with_channels_last(call, x), along).grouped(groups).unsqueeze(2)
    )
    slopes = with_channels_last(call, y).grouped(groups).unsqueeze(3, *taps)
    pixels = y.shape[0] * math.prod(y.shape[2:])
    parts = smaller(pixels // _PART_PIXELS, _MOST_PARTIAL_SUMS // math.prod(target.shape))
    operands = patches, slopes, *windows.bounds(call, along)
    parts, dims = larger(smaller(parts, _MOST_PARTS), 1), [0, *places]
    # A few channels make longer rows together with the last tap. Many lie as in the usual weight.
    order = [1, *taps, 3, 2] if target.shape[2] < _FEW_CHANNELS else [1, 3, *taps, 2]
    sums = call.product(operands, dims, order, Convolution("weight"), parts)
    call.write(target, sums.squeeze(dims))
