"""Tiles in workgroup memory, and their products. The threads of a workgroup form a square.

Threads meet only at barriers, so the code is right for any subgroup size.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.builders import GpuBuilder, Shared

# A pitch that is so much over a multiple of 32 keeps vectors aligned, and rows in different banks.
PADDING = 4
_TURNS_AT_ONCE = 4


class Tile(NamedTuple):
    code: GpuBuilder
    memory: Shared
    start: Reg | int
    strides: tuple[int, int]

    @property
    def transposed(self) -> "Tile":
        return self._replace(strides=self.strides[::-1])

    def starting_at(self, row: Reg | int, column: Reg | int) -> "Tile":
        """Constant places in it share one register for their address."""
        return self._replace(start=self.place(row, column))

    def place(self, row: Reg | int, column: Reg | int) -> Reg:
        terms = (row, self.strides[0]), (column, self.strides[1]), (self.start, 1)
        known = self.code.const(sum(x * n for x, n in terms if isinstance(x, int)), "i32")
        return sum((x.to("i32") * n for x, n in terms if isinstance(x, Reg)), known)

    def read(self, row: Reg | int, column: Reg | int) -> Reg:
        return self.read_along(row, column, 1)[0]

    def read_along(self, row: Reg | int, column: Reg | int, count: int) -> list[Reg]:
        """The column, the start and the pitch are multiples of `count`."""
        if self.strides[1] == 1 or count == 1:
            return self.code.read(self.memory, self.place(row, column), count)
        return [self.read(row, column + i) for i in range(count)]

    def write(self, row: Reg | int, column: Reg | int, *values: Reg) -> None:
        assert self.strides[1] == 1 or len(values) == 1
        self.code.write(self.memory, self.place(row, column), values)


class ThreadGrid(NamedTuple):
    """Each thread has the same number of a square's sums, in runs of rows and of columns."""

    code: GpuBuilder
    thread: Reg
    size: int
    side: int  # of the square

    @property
    def each(self) -> int:
        """A thread's rows, and its columns."""
        return self.side // math.isqrt(self.size)

    @property
    def run(self) -> int:
        return min(self.each, 4)

    @property
    def runs(self) -> range:
        """Where they start, from the thread's corner."""
        return range(0, self.side, self.run * math.isqrt(self.size))

    @property
    def corner(self) -> tuple[Reg, Reg]:
        across = math.isqrt(self.size)
        return self.thread // across * self.run, self.thread % across * self.run

    def rows(self) -> list[Reg]:
        return [self.corner[0] + (first + i) for first in self.runs for i in range(self.run)]

    def spill(self, tile: Tile, rows: Sequence[Reg], sums: Sequence[Reg]) -> None:
        """So that a loop can go on with them, and not a copy of its body for each."""
        for number, (row, first) in enumerate(itertools.product(rows, self.runs)):
            tile.write(row, self.corner[1] + first, *sums[number * self.run :][: self.run])

    @contextlib.contextmanager
    def elements(self) -> Iterator[tuple[Reg, Reg]]:
        """Loops over the square, with neighbouring threads on neighbours, so that loads coalesce.

        A driver cannot count the outer loop. If it unrolled all turns, their addresses would stay
        in the registers that the sums need.
        """
        code, side, step = self.code, self.side, self.size // self.side
        with (
            code.each(self.thread // side, side, step * _TURNS_AT_ONCE) as first,
            code.each(first.like(0), _TURNS_AT_ONCE) as turn,
        ):
            yield first + turn * step, self.thread % side

    def step(self, tiles: Sequence[Tile], k: Reg, sums: Sequence[Reg]) -> list[Reg]:
        """`sums` plus the outer product of row `k` of two tiles. A third says which elements of
        the second count."""

        def own(tile: Tile, first: Reg) -> list[Reg]:
            tile = tile.starting_at(k, first)
            return [x for start in self.runs for x in tile.read_along(0, start, self.run)]

        row, column = self.corner
        pairs = itertools.product(own(tiles[0], row), own(tiles[1], column))
        terms = zip(pairs, sums, strict=True)
        added = [x.fma(y, total) if x.is_float else x * y + total for (x, y), total in terms]
        if len(tiles) == 2:
            return added
        counts = [mark.ne(0) for mark in own(tiles[2], column)] * self.each
        return [*map(Reg.pick, counts, added, sums)]

    def multiply(self, tiles: Sequence[Tile], depth: int, sums: Sequence[Reg]) -> list[Reg]:
        with self.code.each(self.code.const(0, "i32"), depth, 1, sums := list(sums)) as k:
            sums[:] = self.step(tiles, k, sums)
        return sums
