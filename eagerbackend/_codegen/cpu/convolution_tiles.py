"""The inner loops of convolutions. They find the input's pixels in a list of addresses.

As those of `tiles`, they write whole vectors.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.pointers import CACHE_LINE, POINTER, Count, Matrix, Pointer, outlined
from eagerbackend._codegen.cpu.tiles import finish, fma
from eagerbackend._codegen.cpu.transposing import transposed
from eagerbackend._core.contraction import LIST_LANES, has_many_vectors, panel_width
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import TILE_ROWS

_LOW_TILE = 2  # rows, for the last of an image such as 7 by 7


class Weights(NamedTuple):
    """A block of one panel. `upcoming` is the next block, to be fetched meanwhile."""

    start: Pointer
    tap_stride: Count
    depth_stride: Count
    upcoming: Pointer


class Extent(NamedTuple):
    rows: Reg
    columns: Reg
    taps: Reg
    depth: Reg


def listed(entry: Pointer, dtype: str) -> Pointer:
    """What an entry of a list points at."""
    return Pointer(entry.code.op("llvm.inttoptr", [entry.read()], POINTER), dtype)


def _with_fewest_vectors(start: Pointer, columns: Reg, tile: Callable[[int], None]) -> None:
    code, lanes = start.code, start.code.lanes_of(start.dtype)

    def fitting(vectors: int) -> None:
        if vectors == 1:
            return tile(1)
        narrower = functools.partial(fitting, vectors - 1)
        return code.either(columns > (vectors - 1) * lanes, lambda: tile(vectors), narrower)

    fitting(panel_width(code.target, start.dtype) // lanes)


@outlined
def sum_taps(pixels: Matrix, shift: Reg, b: Weights, c: Matrix, size: Extent, adds: Reg) -> None:
    """`c` becomes, or `adds`, the sum over taps of ``a @ b``. The rows of `a` start `shift`
    elements past the addresses in a row of `pixels`. Both have whole tiles of rows."""
    code, dtype = c.start.code, c.start.dtype
    lanes = code.lanes_of(dtype)

    def tile(row: Reg, height: int, vectors: int, pace: Reg | None) -> None:
        """It fetches `pace` elements of the upcoming block for each term."""
        fetched = [] if pace is None else [row // TILE_ROWS * size.taps * size.depth * pace]
        state = [*[code.const(0, dtype, lanes)] * (height * vectors), *fetched]
        with code.each(0, size.taps, 1, state) as tap:
            starts = [listed(pixels.at(tap, row + i), dtype) + shift for i in range(height)]
            with code.each(0, size.depth, 1, state) as k:
                line = b.start + (tap * b.tap_stride + k * b.depth_stride)
                rights = [(line + j * lanes).read(lanes) for j in range(vectors)]
                for i, start in enumerate(starts):
                    left = (start + k).read().spread(lanes)
                    for n, right in enumerate(rights, i * vectors):
                        state[n] = fma(left, right, state[n])
                if pace is not None:
                    (b.upcoming + state[-1]).prefetch(level=2)
                    state[-1] += pace
        places = [c.at(row + i, j * lanes) for i in range(height) for j in range(vectors)]
        finish(places, state[: len(places)], adds)

    def by_tiles(vectors: int) -> None:
        is_widest = vectors * lanes == panel_width(code.target, dtype)
        end = size.rows - _LOW_TILE * is_widest
        tiles = (size.rows // TILE_ROWS).at_least(1)
        pace = ((tiles + (vectors * lanes - 1)) // tiles).at_most(CACHE_LINE // ITEMSIZE[dtype])
        # A narrow tile needs more rows to hide latency. It has a small weight, and no spare load.
        height = TILE_ROWS if vectors > 1 else LIST_LANES
        with code.each(0, end, height, rest := [code.count(0)]) as row:
            tile(row, height, vectors, pace if vectors > 1 else None)
            rest[0] = row + height
        if is_widest:
            code.either(rest[0] < size.rows, lambda: tile(rest[0], _LOW_TILE, vectors, None))

    _with_fewest_vectors(c.start, size.columns, by_tiles)


@outlined
def sum_taps_in_groups(
    pixels: Matrix, shift: Reg, b: Weights, c: Matrix, size: Extent, group_size: int
) -> None:
    """As `sum_taps`, but each column sums over the few channels of its own group, which lie in the
    same vector of the input."""
    code, dtype = c.start.code, c.start.dtype
    lanes = code.lanes_of(dtype)
    has_registers = has_many_vectors(code.target) and group_size <= 2
    vectors = 2 if has_registers or group_size in (1, lanes) else 1

    def inputs(starts: list[Pointer], mask: Reg | None) -> Iterator[list[Reg]]:
        """For each channel of a group: its value in each row, in all of that group's lanes."""
        if group_size == lanes:  # a load spreads it, where shuffles would hold up the products
            yield from ([(x + k).read().spread(lanes) for x in starts] for k in range(lanes))
            return
        lefts = [x.read(lanes) if mask is None else x.read_where(mask) for x in starts]
        for k in range(group_size):
            picks = [lane - lane % group_size + k for lane in range(lanes)]
            yield [left.shuffle(left, picks) for left in lefts]

    def tiles(column: Reg, count: int, mask: Reg | None = None) -> None:
        own = [column + j * lanes for j in range(count)]
        with code.each(0, size.rows, TILE_ROWS) as row:
            sums = [code.const(0, dtype, lanes)] * (TILE_ROWS * count)
            with code.each(0, size.taps, 1, sums) as tap:
                starts = [listed(pixels.at(tap, row + i), dtype) + shift for i in range(TILE_ROWS)]
                for j, first in enumerate(own):
                    for k, lefts in enumerate(inputs([x + first for x in starts], mask)):
                        line = b.start + (tap * b.tap_stride + k * b.depth_stride)
                        right = (line + first).read(lanes)
                        for n, left in enumerate(lefts, j * TILE_ROWS):
                            sums[n] = fma(left, right, sums[n])
            for n, total in enumerate(sums):
                c.at(row + n % TILE_ROWS, own[n // TILE_ROWS]).write(total)

    whole = size.columns // (vectors * lanes) * (vectors * lanes)
    with code.each(0, whole, vectors * lanes) as column:
        tiles(column, vectors)
    with code.each(whole, size.columns, lanes) as column:
        tiles(column, 1, code.first_lanes(size.columns - column, lanes))


@outlined
def turn_sums(source: Matrix, target: Matrix, rows: Reg, columns: Reg) -> None:
    """Transposes them, in whole squares."""
    code, lanes = rows.code, source.start.code.lanes_of(source.start.dtype)
    with code.each(0, rows, lanes) as row, code.each(0, columns, lanes) as column:
        lines = transposed([source.at(row + i, column).read(lanes) for i in range(lanes)])
        for j, line in enumerate(lines):
            target.at(column + j, row).write(line)


@outlined
def add_pairs(pairs: Matrix, count: Reg, c: Matrix, rows: Reg, columns: Reg) -> None:
    """Adds to `c` the outer products of `count` pairs of vectors, whose addresses are the rows of
    `pairs`. The second of each can be read in whole vectors."""
    code, dtype = c.start.code, c.start.dtype
    lanes = code.lanes_of(dtype)

    def by_tiles(vectors: int) -> None:
        with code.each(0, rows, TILE_ROWS) as row:
            own = [(row + i).at_most(rows - 1) for i in range(TILE_ROWS)]
            sums = [code.const(0, dtype, lanes)] * (TILE_ROWS * vectors)
            with code.each(0, count, 1, sums) as k:
                a, b = (listed(pairs.at(k, side), dtype) for side in (0, 1))
                rights = [(b + j * lanes).read(lanes) for j in range(vectors)]
                for i, channel in enumerate(own):
                    left = (a + channel).read().spread(lanes)
                    for n, right in enumerate(rights, i * vectors):
                        sums[n] = fma(left, right, sums[n])
            places = [c.at(i, j * lanes) for i in own for j in range(vectors)]
            finish(places, sums, code.const(True, "i1"))

    _with_fewest_vectors(c.start, columns, by_tiles)
