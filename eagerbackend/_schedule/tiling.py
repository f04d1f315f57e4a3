"""How a CPU kernel's work is cut into tiles, and into the groups of them that threads take.

Sizes may be traced, so a choice is arithmetic where it can be: a comparison would split the plan.
"""

import math

from eagerbackend._core import recurrent_cells as cells
from eagerbackend._core.contraction import Convolution
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import (
    DYNAMIC,
    MOST_PACKED_COLUMNS,
    MOST_QUERIES,
    TILE_ROWS,
    TRANSPOSE_TILE,
    Geometry,
    Kernel,
    cost_of,
)
from eagerbackend._core.sizes import larger, smaller
from eagerbackend._schedule import convolutions

_THREADED_WORK = 1 << 18
_TILE_ELEMENTS = 1 << 14
_CACHED_WEIGHT = 640 << 10  # bytes that stay in a core's second cache
_LEAST_SLICE = 1 << 17  # multiply-adds between two waits
_LINE = 16  # elements that fill a cache line
_PANEL = 64  # columns; a multiple of every processor's


def schedule(kernel: Kernel, geometry: Geometry, threads: int) -> list[int]:
    """A tile's height and width, tiles per group, tiles in all, and groups."""
    node = kernel.contraction
    tiling = _loops if node is None else _products if node.op == "product" else _attention
    tiling = _recurrence if node and node.op == "recurrence" else tiling
    tiling = _convolutions if node and isinstance(node.attr, Convolution) else tiling
    tiling = _windows if node and node.attr.form == "rows" else tiling
    height, width, tiles, groups = tiling(kernel, geometry, threads)
    per_group = _shares(tiles, larger(groups, 1))
    return [height, width, per_group, tiles, _shares(tiles, per_group)]


def _shares(total: int, each: int) -> int:
    return (total + each - 1) // each


def _rounded_up(size: int, step: int) -> int:
    return _shares(size, step) * step


def _useful_threads(work: int, threads: int) -> int:
    """The threads, or 0 if one thread is done before the others would have started."""
    return threads * smaller(smaller(work // _THREADED_WORK, threads - 1), 1)


def _cost(kernel: Kernel) -> int:
    return 2 * len(kernel.stores) + sum(map(cost_of, kernel.nodes))


def _loops(kernel: Kernel, geometry: Geometry, threads: int) -> tuple[int, int, int, int]:
    kept = [n for n, reduced in zip(geometry.sizes, kernel.reduced, strict=True) if not reduced]
    *outer, rows, columns = [1, 1, *kept]
    points = math.prod(geometry.sizes)
    per_tile = larger(_TILE_ELEMENTS * math.prod(kept) * geometry.parts // points, 1)
    if any(access.is_transposed for access in kernel.accesses):
        width, per_tile = TRANSPOSE_TILE, TRANSPOSE_TILE**2
    elif kernel.reduced[-1]:
        width = smaller(columns, per_tile)
    elif kernel.is_scattered:  # threads can share out the columns, if those are whole cache lines
        least = _LINE + columns * smaller(columns % _LINE, 1)
        width = smaller(columns, larger(per_tile // _LINE * _LINE, least))
    elif any(access.strides[-1] == DYNAMIC for access in kernel.accesses) and rows > 1:
        width = 64  # square enough that a transposed operand uses each cache line it fetches
    else:
        width = smaller(columns, larger(per_tile // 64, 4) * 64)
    height = larger(per_tile // width, 1)
    tiles = geometry.parts * math.prod(outer) * _shares(rows, height) * _shares(columns, width)
    # Its cost counts each load and store as two instructions.
    return height, width, tiles, 4 * _useful_threads(points * _cost(kernel) // 2, threads)


def _products(kernel: Kernel, geometry: Geometry, threads: int) -> tuple[int, int, int, int]:
    """Each group packs its own operands, so there are no more groups than strips would be."""
    *outer, rows, columns = geometry.sizes[sum(kernel.reduced) :]
    depth = math.prod(geometry.sizes[: sum(kernel.reduced)])
    products = [node for node in kernel.nodes if node.op == "product"]
    count, matrices = len(products), math.prod(outer)
    work = matrices * columns * (depth * (rows + 4) * count // 2 + rows * _cost(kernel))
    useful = _useful_threads(work, threads)
    each = _shares(columns, larger(useful, 1))
    if products[0].attr.form == "dots":
        height = smaller(rows, _rounded_up(_shares(rows, _shares(rows, 96)), 12))
        width = smaller(_rounded_up(each, 24), 96)
    elif products[0].attr.form == "stream":
        widest = 8192 // count // ITEMSIZE[products[0].dtype]  # long rows stream best
        strips = _shares(each, widest)
        height, width = rows, _rounded_up(_shares(each, strips), 16)
    else:
        panels = _shares(columns, _PANEL)
        # Two panels suit the second cache best, but strips of one width share out evenly.
        only_thirds = panels % 2 * (1 - smaller(panels % 3, 1))
        most = MOST_PACKED_COLUMNS // _PANEL - 1 + only_thirds * (count == 1)
        height, width = TILE_ROWS, _PANEL * _shares(panels, _shares(panels, most))
    strips = matrices * _shares(columns, width)
    turns = strips * _shares(rows, 384) // threads
    return height, width, strips * _shares(rows, height), useful * smaller(larger(turns, 1), 8)


def _windows(kernel: Kernel, geometry: Geometry, threads: int) -> tuple[int, int, int, int]:
    *outer, rows, columns = geometry.sizes[sum(kernel.reduced) :]
    height, width = smaller(rows, 32), smaller(_rounded_up(columns, 16), 256)
    units = math.prod(outer) * _shares(rows, height) * _shares(columns, width)
    return height, width, units, 4 * _useful_threads(math.prod(geometry.sizes) * 4, threads)


def _recurrence(kernel: Kernel, geometry: Geometry, threads: int) -> tuple[int, int, int, int]:
    """Threads share out the samples, while each gets enough of them to pay for reading the whole
    weight. Then they share out the weight, and wait for each other after each time."""
    times, samples, units = geometry.sizes
    assert kernel.contraction is not None
    weight = cells.GATES[kernel.contraction.attr.form] * units * units
    useful = larger(_useful_threads(times * (samples + 2) * (weight + 64 * units) // 8, threads), 1)
    fewest = 2 + 14 * smaller(weight * ITEMSIZE[kernel.contraction.dtype] // _CACHED_WEIGHT, 1)
    fewest = 1 + (fewest - 1) * smaller(weight // _LEAST_SLICE, 1)
    wanted = smaller(larger(samples // fewest, 1), useful)
    height = _shares(samples, wanted * _shares(samples, wanted * cells.MOST_ROWS))
    blocks = _shares(samples, height)
    slices = smaller(smaller(useful, cells.MOST_SHARERS) // blocks, _shares(units, _PANEL))
    slices = larger(smaller(slices, weight * (height + 1) // _LEAST_SLICE), 1)
    return height, slices, blocks * slices, blocks * slices * smaller(useful - 1, 1)


def _convolutions(kernel: Kernel, geometry: Geometry, threads: int) -> tuple[int, int, int, int]:
    points = math.prod(geometry.sizes[sum(kernel.reduced) :])
    useful = _useful_threads(math.prod(geometry.sizes) // 2 + points * _cost(kernel), threads)
    return *convolutions.units(kernel, geometry, larger(useful, 1)), 8 * useful


def _attention(kernel: Kernel, geometry: Geometry, threads: int) -> tuple[int, int, int, int]:
    batch, heads, members, queries, keys, channels = geometry.sizes
    assert kernel.contraction is not None
    work = batch * heads * members * (queries + 4) * keys * (channels + 32)
    useful = _useful_threads(work, threads)
    if kernel.contraction.op == "attention_backward":
        return 1, 1, batch * heads, 8 * useful
    if kernel.contraction.attr.is_causal:  # a causal tile must not straddle torch's blocks of keys
        height = MOST_QUERIES // 2 * smaller(_shares(queries, 512), 2)
    else:
        height = _rounded_up(_shares(queries, _shares(queries, MOST_QUERIES - 2)), TILE_ROWS)
    return height, 1, batch * heads * members * _shares(queries, height), 16 * useful
