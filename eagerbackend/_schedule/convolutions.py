"""The iteration space and the tiles of a CPU's convolution."""

import math
from collections.abc import Callable, Mapping

from eagerbackend._core.contraction import (
    LIST_LANES,
    MOST_LISTED,
    MOST_PIXELS,
    MOST_SQUARE_CHANNELS,
    MOST_SQUARES,
    MOST_WEIGHT_ROWS,
    WIDEST_PANEL,
    Convolution,
)
from eagerbackend._core.kernel import DYNAMIC, TILE_ROWS, Geometry, Kernel
from eagerbackend._core.sizes import larger, smaller
from eagerbackend._ir.step import Axis, IndexMap, Step

_USUAL_PIXELS = 96
_MOST_COLUMNS = 512

Kinds = Callable[[IndexMap], list[int]]


def operands_of(step: Step) -> set[int]:
    """Those that a convolution in the step reads."""
    own = (node for node in step.contractions if isinstance(node.attr, Convolution))
    args = (step.nodes[arg] for node in own for arg in node.args)
    return {arg.attr.operand for arg in args if arg.op == "load"}


def has_same_tiles(whole: Mapping[int, Step], cut: Mapping[int, Step]) -> bool:
    """Whether some steps have a convolution that takes any rows, and only those were cut."""
    position = next(position for position, step in whole.items() if step.contractions)
    node = whole[position].contractions[0]
    before, after = (steps[position].nodes[node.args[1]].attr for steps in (whole, cut))
    is_direct = isinstance(node.attr, Convolution) and node.attr.form == "direct"
    return is_direct and sum(map(bool, before.strides)) == sum(map(bool, after.strides))


def arranged(step: Step) -> tuple[Step, Kinds]:
    """With the dimensions that its nest expects, and which strides are part of its code.

    Dimensions of size 1 fill up the ranks, so that convolutions of all kinds share kernels.
    """
    step, settings = step.reordered(range(len(step.sizes))), step.contractions[0].attr
    operands = [step.nodes[arg].attr for arg in step.contractions[0].args]
    source, factor, *others = (access for access in operands if isinstance(access, IndexMap))
    reduced, kept = ([d for d, flag in enumerate(step.reduced) if flag is f] for f in (True, False))
    if settings.form == "rows":
        return _along_rows(step, reduced, kept, [w for w in others if not w.strides[kept[-1]]])
    channels, rows = ([d for d in kept if bool(factor.strides[d]) is f] for f in (True, False))
    window, pixels = (rows, reduced) if settings.form == "weight" else (reduced, rows)
    if settings.group_size:
        depth = window[-1:] if settings.group_size > 1 else []
    else:
        bounds = [access for access in others if access.dtype == "i64"]
        own = window if settings.form == "weight" else window[-1:]
        dense = (dim for dim in own if source.strides[dim] == 1)
        depth = [dim for dim in dense if not any(w.strides[dim] for w in bounds)][-1:]
    is_summed, taps_alone = window is reduced, [dim for dim in window if dim not in depth]
    taps = _axes(step, taps_alone, 2, is_summed) + _axes(step, depth, 1, is_summed)
    places = _axes(step, pixels, 3, not is_summed)
    summed, across = (taps, places) if is_summed else (places, taps)
    # A dimension of size 1 is gone, so a lone one may be either: only groups move in the input.
    groups = [dim for dim in channels if source.strides[dim] and not settings.group_size]
    (group,) = _axes(step, groups, 1, False)
    (column,) = _axes(step, [dim for dim in channels if dim not in groups], 1, False)
    step = step.on_axes([*summed, group, *across, column])
    operands = [step.nodes[arg].attr for arg in step.contractions[0].args]

    def kinds(access: IndexMap) -> list[int]:
        if access in operands:
            return [DYNAMIC] * len(access.strides)
        rows, along = access.strides[len(summed) + 1 : -1], -2 if settings.is_upright else -1
        found = [*[0] * len(summed), DYNAMIC, *[DYNAMIC * any(rows)] * len(rows), DYNAMIC]
        found[along] = _known(access.strides[along], (0, 1))
        return found

    return step, kinds


def _along_rows(
    step: Step, reduced: list[int], kept: list[int], row_bounds: list[IndexMap]
) -> tuple[Step, Kinds]:
    last = [dim for dim in reduced[-1:] if not any(w.strides[dim] for w in row_bounds)]
    terms = _axes(step, reduced[: len(reduced) - len(last)], 2, True) + _axes(step, last, 1, True)
    step = step.on_axes(terms + _axes(step, kept, 4, False))
    operands = [step.nodes[arg].attr for arg in step.contractions[0].args]

    def kinds(access: IndexMap) -> list[int]:
        *outer, row, column = access.strides
        if access not in operands:
            return [
                *[0] * len(terms),
                *[DYNAMIC] * (len(outer) - len(terms) + 1),
                _known(column, (0, 1)),
            ]
        is_weight = access == operands[1]
        return [*[DYNAMIC] * len(outer), _known(row, (0,) * is_weight), _known(column, (0, 1, 2))]

    return step, kinds


def _known(stride: int, fixed: tuple[int, ...]) -> int:
    return int(stride) if stride in fixed else DYNAMIC


def _axes(step: Step, dims: list[int], rank: int, is_reduced: bool) -> list[Axis]:
    own = [Axis(step.sizes[dim], is_reduced, dim) for dim in dims]
    return [Axis(1, is_reduced, None)] * (rank - len(own)) + own


def _shares(total: int, each: int) -> int:
    return (total + each - 1) // each


def _even_height(rows: int, most: int, least_count: int) -> int:
    """Such that the number of units is a multiple of `least_count`. Many units are whole tiles."""
    count = _shares(_shares(rows, most // TILE_ROWS * TILE_ROWS), least_count) * least_count
    step = 1 + (TILE_ROWS - 1) * smaller(count // (4 * least_count + 1), 1)
    return _shares(_shares(rows, count), step) * step


def _shared_by(count: int, threads: int) -> int:
    """How many threads get equal shares of so many pieces, as far as that is quick to tell."""
    has_rest = smaller(count % threads, 1) * smaller(threads % count, 1)
    return smaller(count, threads) * (1 - has_rest) + has_rest


def units(kernel: Kernel, geometry: Geometry, threads: int) -> tuple[int, int, int]:
    """Their rows, their columns and their number, for so many threads."""
    assert kernel.contraction is not None
    settings, summed = kernel.contraction.attr, sum(kernel.reduced)
    *taps, depth = geometry.sizes[:summed]
    groups, *sides, columns = geometry.sizes[summed:]
    rows, outer, panels = math.prod(sides), groups * geometry.parts, _shares(columns, WIDEST_PANEL)
    if settings.form == "winograd":
        rows = sides[0] * _shares(sides[1], 2) * _shares(sides[2], 2)
        most = smaller(MOST_SQUARES, MOST_SQUARE_CHANNELS // (_shares(depth, 16) * 16))
    elif settings.form == "weight":
        most = MOST_WEIGHT_ROWS
    else:
        # The weight is read once for each run of pixels, so a large one wants a long run.
        most = smaller(larger(math.prod(taps) * depth * columns // 512, _USUAL_PIXELS), MOST_PIXELS)
        most = smaller(most, MOST_LISTED // math.prod(taps) - LIST_LANES)
    # Threads share out the rows, whose input their caches hold. With few rows they take strips.
    runs = outer * _shares(rows, most // TILE_ROWS * TILE_ROWS)
    wanted = _shares(2 * threads, runs) if settings.form != "weight" else panels
    strips = larger(smaller(wanted, panels), _shares(columns, _MOST_COLUMNS))
    width = _shares(panels, strips) * WIDEST_PANEL
    strips = _shares(columns, width)
    height = _even_height(rows, most, _shares(threads, _shared_by(outer * strips, threads)))
    return height, width, outer * strips * _shares(rows, height)
