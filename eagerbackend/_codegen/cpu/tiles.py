"""The inner loops of matrix products, which keep a tile of sums in vector registers.

All write whole vectors, so `c` needs `SPARE_COLUMNS`. A tile that reaches past the last row
computes that row again.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.dot_products import DotProduct, fma, narrow_dot_product
from eagerbackend._codegen.cpu.factors import DEPTH, Factor
from eagerbackend._codegen.cpu.pointers import CACHE_LINE, Count, Matrix, Pointer, outlined
from eagerbackend._core.contraction import has_many_vectors, panel_width
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import TILE_ROWS

SPARE_COLUMNS = 16
# Sums start anew after this much of a row, which keeps them as accurate as a BLAS's.
DEPTH_BYTES = 1024
_STREAMS = 8
_DOT_DEPTH_BYTES = 4096  # so that a few rows of the second operand stay in the first cache


def _panel_width(start: Pointer) -> int:
    return panel_width(start.code.target, start.dtype)


class Panels(NamedTuple):
    """A matrix in strips of `_panel_width` columns. Its rows can be read in whole vectors."""

    start: Pointer
    row_stride: Count
    panel_stride: Count

    @staticmethod
    def of(matrix: Matrix) -> "Panels":
        return Panels(*matrix[:2], _panel_width(matrix.start))

    @staticmethod
    def dense(start: Pointer, rows: Count) -> "Panels":
        width = _panel_width(start)
        return Panels(start, width, rows * width)

    def at(self, row: Count, column: Reg) -> Pointer:
        width = _panel_width(self.start)
        panel, inside = column // width, column % width
        return self.start + (panel * self.panel_stride + row * self.row_stride + inside)


@outlined
def multiply(
    a: Matrix,
    b: Panels,
    c: Matrix,
    sizes: tuple[Reg, Reg, Reg],
    adds: Reg,
    upcoming: tuple[Matrix, Reg] | None = None,
    next_panels: Panels | None = None,
) -> None:
    """`c` becomes, or `adds`, ``a @ b``. `sizes` are rows, columns and depth.

    Meanwhile it fetches an `upcoming` matrix like `b`, of which so many rows have done their part,
    or else dense `next_panels`, at an even pace.
    """
    code, dtype, (rows, columns, depth) = c.start.code, c.start.dtype, sizes
    lanes, width = code.lanes_of(dtype), _panel_width(c.start)
    line = CACHE_LINE // ITEMSIZE[dtype]

    turns = (rows + (TILE_ROWS - 1)) // TILE_ROWS
    pace = ((turns + (width - 1)) // turns).at_most(line)

    def tile(row: Reg, column: Reg, vectors: int, height: int = TILE_ROWS) -> None:
        own = [(row + i).at_most(rows - 1) for i in range(height)]
        starts, panel = [*map(a.at, own)], b.at(0, column)
        # Once all is fetched, the depth is one stretch, and nothing else competes for the core.
        turn = (row + upcoming[1]) // TILE_ROWS if upcoming else code.count(line)
        length = (turn < line).pick(line, depth.at_least(1))
        sums = [code.const(0, dtype, lanes)] * (height * vectors)
        ahead = next_panels and next_panels.at(row // TILE_ROWS * depth // turns, column)
        with code.each(0, depth, length, sums) as first:
            if upcoming is not None:
                coming = upcoming[0].from_(0, column)
                _fetch(coming, turn.at_most(line - 1), first // line, line, width)
                for start in starts if a.column_stride == 1 else ():
                    (start + (first + TILE_ROWS * a.row_stride)).prefetch(level=1)
            with code.each(first, (first + length).at_most(depth), 1, sums) as k:
                places = (panel + (k * b.row_stride + j * lanes) for j in range(vectors))
                rights = [place.read(lanes) for place in places]
                if ahead:
                    (ahead + k * pace).prefetch(level=2)
                for i, start in enumerate(starts):
                    left = (start + k * a.column_stride).read().spread(lanes)
                    for n, right in enumerate(rights, i * vectors):
                        sums[n] = fma(left, right, sums[n])
        finish([c.at(i, column + j * lanes) for i in own for j in range(vectors)], sums, adds)

    def fitting(row: Reg, column: Reg, vectors: int) -> None:
        if vectors == 1:
            return tile(row, column, 1)
        is_needed = columns - column > (vectors - 1) * lanes
        narrower = functools.partial(fitting, row, column, vectors - 1)
        return code.either(is_needed, lambda: tile(row, column, vectors), narrower)

    def whole(row: Reg, column: Reg) -> None:
        """Kept panels have no ragged end, and serve few rows, of which two more would show."""
        low, high = (
            functools.partial(tile, row, column, width // lanes, n) for n in (4, TILE_ROWS)
        )
        code.either(rows - row <= 4, low, high)

    with code.each(0, rows, TILE_ROWS) as row, code.each(0, columns, width) as column:
        whole(row, column) if next_panels else fitting(row, column, width // lanes)


def _fetch(panel: Matrix, turn: Reg, stretch: Reg, line: int, width: int) -> None:
    """Over `line` turns, each with a stretch for each cache line of depth, all of a panel."""
    lines = max(width // line, 1)
    for i in range(lines):
        if panel.column_stride == 1:
            place = panel.at(turn * (DEPTH_BYTES // CACHE_LINE) + stretch, i * line)
        else:
            place = panel.at(stretch * line, turn * lines + i)
        place.prefetch(level=2)


def finish(places: Sequence[Pointer], sums: Sequence[Reg], adds: Reg) -> None:
    def added() -> list[Reg]:
        return [x + place.read(x.lanes) for place, x in zip(places, sums, strict=True)]

    for place, x in zip(places, adds.code.branch(adds, added, lambda: sums), strict=True):
        place.write(x)


def dot_rows(a: Matrix, b: Matrix, c: Matrix, sizes: tuple[Reg, Reg, Reg]) -> None:
    """`c` becomes ``a @ b.T``, straight from contiguous rows that are at least a vector long."""
    dots(a, Factor.of(b.transposed), c, sizes, False)


@outlined
def dots(a: Matrix, b: Factor, c: Matrix, sizes: tuple[Reg, Reg, Reg], is_long: bool) -> None:
    """`c` becomes ``a @ b``, by vectors along the depth. That is at least one vector long, and if
    it has several dimensions, the last is whole vectors. With `is_long` it is at least 64."""
    code, dtype, (rows, columns, depth) = c.start.code, c.start.dtype, sizes
    unit = narrow_dot_product(code, a.start.dtype, b.dtype) if is_long and not b.runs else None
    unit = unit or DotProduct(1, a.start.widened, b.widened, fma)
    zero = code.const(0, dtype, code.lanes_of(dtype))
    lanes, layer = zero.lanes * unit.terms, b.layer
    # NEON cannot multiply from memory, so a tile as wide as AVX2's leaves it no register to spare.
    most_rows, width = (4, 6) if has_many_vectors(code.target) else (3, 4 - code.target.is_arm)
    block = (code.count(_DOT_DEPTH_BYTES // ITEMSIZE[dtype] * unit.terms) // layer).at_least(1)
    extent = depth // layer  # of the outermost dimension, as `block` is
    # Narrow rows are soon done, so they are fetched from further ahead.
    distance = width * (2 if ITEMSIZE[b.bulk().start.dtype] == 1 else 1)

    def tile(row: Reg, column: Reg, first: Reg, height: int) -> None:
        own = [(row + i).at_most(rows - 1) for i in range(height)]
        lefts = [*map(a.at, own)]
        rights = [b.from_(0, (column + j).at_most(columns - 1)) for j in range(width)]
        end = (first + block).at_most(extent)
        # The tiles of these columns share the fetching of the next ones.
        turn, turns = row // most_rows, (rows + most_rows - 1) // most_rows

        def step(place: list[Reg], k: Reg, sums: list[Reg], is_new: Reg | None = None) -> list[Reg]:
            def fresh(value: Reg) -> Reg:
                return value if is_new is None else is_new.pick(value, 0)

            left, updated = [unit.left(fresh((x + k).read(lanes))) for x in lefts], list(sums)
            for j, source in enumerate(rights):
                right = unit.right(fresh(source.read([*place, 0], lanes, DEPTH)))
                for i in range(height):
                    updated[i * width + j] = unit.add(left[i], right, sums[i * width + j])
            return updated

        sums = [zero] * (height * width)
        if b.runs:
            with b.over_runs(first, end, lanes, sums) as (place, k):
                for j in range(width):
                    b.address([*place, column + (distance + j)]).prefetch(level=2)
                sums[:] = step(place, k, sums)
        else:
            pace, start = (turns + (lanes - 1)) // turns, first + turn * (end - first) // turns
            ahead = [b.address([start, column + (distance + j)]) for j in range(width)]
            rest = (end - first) % lanes
            with code.each(first, end - rest, lanes, state := [*sums, pace.like(0)]) as k:
                for line in ahead:
                    (line + state[-1]).prefetch(level=2)
                state[:] = *step([k], k, state[:-1]), state[-1] + pace
            is_new = ~code.first_lanes(lanes - rest, lanes)  # the last overlaps the one before
            last = functools.partial(step, [end - lanes], end - lanes, state[:-1], is_new)
            sums = code.branch(rest > 0, last, lambda: state[:-1])
        totals = [_lane_sums(sums[i * width :][:width]) for i in range(height)]
        finish([c.at(i, column) for i in own], totals, first > 0)

    with (
        code.each(0, columns, width) as column,
        code.each(0, extent, block) as first,
        code.each(0, rows, most_rows) as row,
    ):
        alone, many = (functools.partial(tile, row, column, first, n) for n in (1, most_rows))
        code.either(rows - row < 2, alone, many)
    if unit.excess:
        _take_off_excess(a, c, sizes, unit)


def _take_off_excess(a: Matrix, c: Matrix, sizes: tuple[Reg, Reg, Reg], unit: DotProduct) -> None:
    """It is what a column of zeros would have given."""
    code, (rows, columns, depth) = c.start.code, sizes
    zero = code.const(0, c.start.dtype, code.lanes_of(c.start.dtype))
    lanes = zero.lanes * unit.terms
    right = unit.right(code.const(0, a.start.element, lanes))
    with code.each(0, rows) as row:
        with code.each(0, depth, lanes, total := [zero]) as k:
            total[0] = unit.add(a.at(row, k).read_up_to(lanes, depth - k), right, total[0])
        excess = code.across(Reg.__add__, total[0])
        with code.each(0, columns, zero.lanes) as column:
            c.at(row, column).write(c.at(row, column).read(zero.lanes) - excess)


@outlined
def stream_rows(
    a: Matrix, b: Matrix | Factor, c: Matrix, sizes: tuple[Reg, Reg, Reg], adds: Reg
) -> None:
    """`c` becomes, or `adds`, ``a @ b``. For few rows: `b` is read once, several rows at a time."""
    code, dtype, (rows, columns, depth) = c.start.code, c.start.dtype, sizes
    lanes, b = code.lanes_of(dtype), Factor.of(b)
    whole = depth // _STREAMS * _STREAMS
    for start, stop, count in (code.count(0), whole, _STREAMS), (whole, depth, 1):
        with code.each(start, stop, count) as first:
            places = [b.place(first + k, 0)[:-1] for k in range(2 * count)]
            with code.each(0, columns, lanes) as column:
                now = [[*place, column] for place in places[:count]]
                rights = b.read_across(now, lanes, columns - column)
                for place in places[count:]:
                    b.address([*place, column]).prefetch(level=2)
                with code.each(0, rows) as row:
                    total, sums = rights[0].like(0), c.at(row, column)
                    for k, right in enumerate(rights):
                        total = fma(a.start.widened(a.at(row, first + k).read()), right, total)
                    sums.write((adds | (first > 0)).pick(sums.read(lanes) + total, total))


def _lane_sums(vectors: Sequence[Reg]) -> Reg:
    """A vector that starts with the sum of each of `vectors`, and ends in zeros."""
    count = 1 << (len(vectors) - 1).bit_length()
    while len(vectors) > 1 or vectors[0].lanes > count:
        lanes = vectors[0].lanes * min(len(vectors), 2)
        evens, odds = range(0, lanes, 2), range(1, lanes, 2)
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[0].like(0)], strict=False)
        vectors = [x.shuffle(y, evens) + x.shuffle(y, odds) for x, y in pairs]
    return vectors[0]
