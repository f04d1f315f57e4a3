"""The inner loops of matrix products, which keep a tile of sums in vector registers.

All write whole vectors, so `c` needs `SPARE_COLUMNS`. A tile that reaches past the last row
computes that row again.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.pointers import CACHE_LINE, Count, Matrix, Pointer, outlined
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import TILE_ROWS

SPARE_COLUMNS = 16
# Sums start anew after this much of a row, which keeps them as accurate as a BLAS's.
DEPTH_BYTES = 1024
_STREAMS = 8
_DOT_DEPTH_BYTES = 4096  # so that a few rows of the second operand stay in the first cache


def _panel_width(start: Pointer) -> int:
    """AVX-512 has 32 registers, and narrower instruction sets have 16."""
    return start.code.lanes_of(start.dtype) * (4 if start.code.target.vector_registers >= 32 else 2)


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


def fma(a: Reg, b: Reg, c: Reg) -> Reg:
    return a.code.map("llvm.intr.fmuladd", a, b, c)


@outlined
def multiply(
    a: Matrix,
    b: Panels,
    c: Matrix,
    sizes: tuple[Reg, Reg, Reg],
    adds: Reg,
    upcoming: tuple[Matrix, Reg] | None = None,
) -> None:
    """`c` becomes, or `adds`, ``a @ b``. `sizes` are rows, columns and depth.

    Meanwhile it fetches an `upcoming` matrix like `b`, of which so many rows have done their part.
    """
    code, dtype, (rows, columns, depth) = c.start.code, c.start.dtype, sizes
    lanes, width = code.lanes_of(dtype), _panel_width(c.start)
    line = CACHE_LINE // ITEMSIZE[dtype]

    def tile(row: Reg, column: Reg, vectors: int) -> None:
        own = [(row + i).at_most(rows - 1) for i in range(TILE_ROWS)]
        starts, panel = [*map(a.at, own)], b.at(0, column)
        # Once all is fetched, the depth is one stretch, and nothing else competes for the core.
        turn = (row + upcoming[1]) // TILE_ROWS if upcoming else code.count(line)
        length = (turn < line).pick(line, depth.at_least(1))
        sums = [code.const(0, dtype, lanes)] * (TILE_ROWS * vectors)
        with code.each(0, depth, length, sums) as first:
            if upcoming is not None:
                coming = upcoming[0].from_(0, column)
                _fetch(coming, turn.at_most(line - 1), first // line, line, width)
                for start in starts if a.column_stride == 1 else ():
                    (start + (first + TILE_ROWS * a.row_stride)).prefetch(level=1)
            with code.each(first, (first + length).at_most(depth), 1, sums) as k:
                places = (panel + (k * b.row_stride + j * lanes) for j in range(vectors))
                rights = [place.read(lanes) for place in places]
                for i, start in enumerate(starts):
                    left = (start + k * a.column_stride).read().spread(lanes)
                    for n, right in enumerate(rights, i * vectors):
                        sums[n] = fma(left, right, sums[n])
        _finish([c.at(i, column + j * lanes) for i in own for j in range(vectors)], sums, adds)

    def fitting(row: Reg, column: Reg, vectors: int) -> None:
        if vectors == 1:
            return tile(row, column, 1)
        is_needed = columns - column > (vectors - 1) * lanes
        narrower = functools.partial(fitting, row, column, vectors - 1)
        return code.either(is_needed, lambda: tile(row, column, vectors), narrower)

    with code.each(0, rows, TILE_ROWS) as row, code.each(0, columns, width) as column:
        fitting(row, column, width // lanes)


def _fetch(panel: Matrix, turn: Reg, stretch: Reg, line: int, width: int) -> None:
    """Over `line` turns, each with a stretch for each cache line of depth, all of a panel."""
    lines = max(width // line, 1)
    for i in range(lines):
        if panel.column_stride == 1:
            place = panel.at(turn * (DEPTH_BYTES // CACHE_LINE) + stretch, i * line)
        else:
            place = panel.at(stretch * line, turn * lines + i)
        place.prefetch(level=2)


def _finish(places: Sequence[Pointer], sums: Sequence[Reg], adds: Reg) -> None:
    def added() -> list[Reg]:
        return [x + place.read(x.lanes) for place, x in zip(places, sums, strict=True)]

    for place, x in zip(places, adds.code.branch(adds, added, lambda: sums), strict=True):
        place.write(x)


@outlined
def dot_rows(a: Matrix, b: Matrix, c: Matrix, sizes: tuple[Reg, Reg, Reg]) -> None:
    """`c` becomes ``a @ b.T``, straight from contiguous rows that are at least a vector long."""
    code, dtype, (rows, columns, depth) = c.start.code, c.start.dtype, sizes
    lanes = code.lanes_of(dtype)
    most_rows, width = (4, 6) if code.target.vector_registers >= 32 else (3, 4)
    block = _DOT_DEPTH_BYTES // ITEMSIZE[dtype]

    def tile(row: Reg, column: Reg, first: Reg, height: int) -> None:
        own = [(row + i).at_most(rows - 1) for i in range(height)]
        lefts = [*map(a.at, own)]
        rights = [b.at((column + j).at_most(columns - 1)) for j in range(width)]
        end = (first + block).at_most(depth)
        # The tiles of these columns share the fetching of the next ones.
        turn, turns = row // most_rows, (rows + most_rows - 1) // most_rows

        def step(k: Reg, sums: list[Reg], is_new: Reg | None = None) -> list[Reg]:
            def read(start: Pointer) -> Reg:
                value = start.widened((start + k).read(lanes))
                return value if is_new is None else is_new.pick(value, 0.0)

            left, updated = [*map(read, lefts)], list(sums)
            for j, right in enumerate(map(read, rights)):
                for i in range(height):
                    updated[i * width + j] = fma(left[i], right, sums[i * width + j])
            return updated

        pace = (turns + (lanes - 1)) // turns
        ahead = [
            b.at(column + width + j, first + turn * (end - first) // turns) for j in range(width)
        ]
        rest = (end - first) % lanes
        state = [code.const(0, dtype, lanes)] * (height * width) + [pace.like(0)]
        with code.each(first, end - rest, lanes, state) as k:
            for start in ahead:
                (start + state[-1]).prefetch(level=2)
            state[:] = *step(k, state[:-1]), state[-1] + pace
        sums = state[:-1]
        is_new = ~code.first_lanes(lanes - rest, lanes)  # of a vector that overlaps the one before
        sums = code.branch(rest > 0, lambda: step(end - lanes, sums, is_new), lambda: sums)
        totals = [_lane_sums(sums[i * width :][:width]) for i in range(height)]
        _finish([c.at(i, column) for i in own], totals, first > 0)

    with (
        code.each(0, columns, width) as column,
        code.each(0, depth, block) as first,
        code.each(0, rows, most_rows) as row,
    ):
        alone, many = (functools.partial(tile, row, column, first, n) for n in (1, most_rows))
        code.either(rows - row < 2, alone, many)


@outlined
def stream_rows(a: Matrix, b: Matrix, c: Matrix, sizes: tuple[Reg, Reg, Reg], adds: Reg) -> None:
    """`c` becomes, or `adds`, ``a @ b``. For few rows: `b` is read once, several rows at a time."""
    code, dtype, (rows, columns, depth) = c.start.code, c.start.dtype, sizes
    lanes = code.lanes_of(dtype)
    whole = depth // _STREAMS * _STREAMS
    for start, stop, count in (code.count(0), whole, _STREAMS), (whole, depth, 1):
        with code.each(start, stop, count) as first, code.each(0, columns, lanes) as column:
            left = columns - column
            rights = [b.at(first + k, column).read_up_to(lanes, left) for k in range(count)]
            for k in range(count):
                b.at(first + (count + k), column).prefetch(level=2)
            with code.each(0, rows) as row:
                total, place = rights[0].like(0), c.at(row, column)
                for k, right in enumerate(rights):
                    total = fma(a.start.widened(a.at(row, first + k).read()), right, total)
                place.write((adds | (first > 0)).pick(place.read(lanes) + total, total))


def _lane_sums(vectors: Sequence[Reg]) -> Reg:
    """A vector that starts with the sum of each of `vectors`, and ends in zeros."""
    count = 1 << (len(vectors) - 1).bit_length()
    while len(vectors) > 1 or vectors[0].lanes > count:
        lanes = vectors[0].lanes * min(len(vectors), 2)
        evens, odds = range(0, lanes, 2), range(1, lanes, 2)
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[0].like(0)], strict=False)
        vectors = [x.shuffle(y, evens) + x.shuffle(y, odds) for x, y in pairs]
    return vectors[0]
