"""Tiles in workgroup memory, and their products. The threads of a workgroup form a square.

Threads meet only at barriers, so the code is right for any subgroup size. Unrolling is left to
the driver.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from eagerbackend._codegen.builder import Builder, Reg
from eagerbackend._core.kernel import GPU_WORKGROUP

SIDE = 8
_TURNS_AT_ONCE = 4


def barrier(code: Builder) -> None:
    code.line("gpu.barrier")


def workgroup_memory(code: Builder, element: str, count: int) -> Reg:
    kind = f"memref<{count}x{element}, #gpu.address_space<workgroup>>"
    return code.at_entry(f"memref.alloc() : {kind} // {code.fresh(element).name}", kind)


class Tile(NamedTuple):
    """An odd pitch keeps the elements of a column in different banks."""

    memory: Reg
    element: str
    start: Reg | int
    strides: tuple[int, int]

    @property
    def transposed(self) -> "Tile":
        return self._replace(strides=self.strides[::-1])

    def starting_at(self, row: Reg | int, column: Reg | int) -> "Tile":
        """Constant places in it share one register for their address."""
        return self._replace(start=row * self.strides[0] + column * self.strides[1] + self.start)

    def _place(self, row: Reg | int, column: Reg | int) -> list[Reg]:
        place = self.starting_at(row, column).start
        assert isinstance(place, Reg)
        return [self.memory, place.to("index")]

    def read(self, row: Reg | int, column: Reg | int) -> Reg:
        return self.memory.code.op("memref.load", self._place(row, column), self.element)

    def write(self, row: Reg | int, column: Reg | int, value: Reg) -> None:
        self.memory.code.effect("memref.store", [value, *self._place(row, column)])


class Team(NamedTuple):
    """A thread of it has every eighth row and column of a tile's sums."""

    thread: Reg

    def rows(self, count: int) -> list[Reg]:
        return [self.thread // SIDE + first for first in range(0, count, SIDE)]

    def spill(self, tile: Tile, side: int, sums: Sequence[Reg]) -> None:
        """So that a loop can go on with them, and not a copy of its body for each."""
        own = tile.starting_at(self.thread // SIDE, self.thread % SIDE)
        places = itertools.product(range(0, side, SIDE), repeat=2)
        for (i, j), value in zip(places, sums, strict=True):
            own.write(i, j, value)

    def over(self, rows: int, columns: int, visit: Callable[[Reg, Reg], None]) -> None:
        """Neighbouring threads take neighbouring columns, so that their loads coalesce.

        A driver cannot count the outer loop. If it unrolled all turns, their addresses would stay
        in the registers that the sums need.
        """
        code, step = self.thread.code, GPU_WORKGROUP // columns

        def some(first: Reg, _: list[Reg]) -> list[Reg]:
            def one(turn: Reg, _: list[Reg]) -> list[Reg]:
                visit(first + turn * step, self.thread % columns)
                return []

            return code.loop((first.like(0), _TURNS_AT_ONCE, 1), one)

        code.loop((self.thread // columns, rows, step * _TURNS_AT_ONCE), some)

    def multiply(
        self,
        factors: tuple[Tile, Tile],
        sizes: tuple[int, int, int],
        sums: Sequence[Reg],
        counted: Tile | None = None,
    ) -> list[Reg]:
        """`sums` plus a product of these rows, columns and depth. Elements of the second factor
        whose `counted` is zero are left out."""
        (a, b), code = factors, self.thread.code
        rows, columns = (range(0, size, SIDE) for size in sizes[:2])
        row, column = self.thread // SIDE, self.thread % SIDE

        def step(k: Reg, sums: list[Reg]) -> list[Reg]:
            left, right = a.starting_at(row, k), b.starting_at(k, column)
            lefts, rights = [left.read(i, 0) for i in rows], [right.read(0, j) for j in columns]
            pairs = ((x, y) for x in lefts for y in rights)
            added = [code.map("math.fma", *pair, s) for pair, s in zip(pairs, sums, strict=True)]
            if counted is None:
                return added
            marks = counted.starting_at(k, column)
            flags = [marks.read(0, j).ne(0) for j in columns] * len(rows)
            return [*map(Reg.pick, flags, added, sums)]

        return code.loop((self.thread.like(0), sizes[2], 1), step, sums)
