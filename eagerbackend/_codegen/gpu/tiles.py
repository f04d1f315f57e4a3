"""Tiles in workgroup memory, and their products. The threads of a workgroup form a square.

Threads meet only at barriers, so the code is right for any subgroup size. Unrolling is left to
the driver.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from eagerbackend._codegen.builder import Builder, Reg
from eagerbackend._core.kernel import GPU_WORKGROUP

SIDE = 8


def barrier(code: Builder) -> None:
    code.line("gpu.barrier")


def workgroup_memory(code: Builder, element: str, count: int) -> Reg:
    kind = f"memref<{count}x{element}, #gpu.address_space<workgroup>>"
    return code.at_entry(f"memref.alloc() : {kind} // {code.fresh(element).name}", kind)


class Tile(NamedTuple):
    """An odd pitch keeps the elements of a column in different banks."""

    memory: Reg
    element: str
    start: int
    strides: tuple[int, int]

    @property
    def transposed(self) -> "Tile":
        return self._replace(strides=self.strides[::-1])

    def _place(self, row: Reg, column: Reg | int) -> Reg:
        return (row * self.strides[0] + column * self.strides[1] + self.start).to("index")

    def read(self, row: Reg, column: Reg | int) -> Reg:
        return row.code.op("memref.load", [self.memory, self._place(row, column)], self.element)

    def write(self, row: Reg, column: Reg | int, value: Reg) -> None:
        row.code.effect("memref.store", [value, self.memory, self._place(row, column)])


class Team(NamedTuple):
    """A thread of it has every eighth row and column of a tile's sums."""

    thread: Reg

    def rows(self, count: int) -> list[Reg]:
        return [self.thread // SIDE + first for first in range(0, count, SIDE)]

    def columns(self, count: int) -> list[Reg]:
        return [self.thread % SIDE + first for first in range(0, count, SIDE)]

    def places(self, rows: int, columns: int) -> list[tuple[Reg, Reg]]:
        return [(i, j) for i in self.rows(rows) for j in self.columns(columns)]

    def over(self, rows: int, columns: int, visit: Callable[[Reg, Reg], None]) -> None:
        """Neighbouring threads take neighbouring columns, so that their loads coalesce."""

        def one(turn: Reg, _: list[Reg]) -> list[Reg]:
            flat = turn * GPU_WORKGROUP + self.thread
            visit(flat // columns, flat % columns)
            return []

        self.thread.code.loop((self.thread.like(0), rows * columns // GPU_WORKGROUP, 1), one)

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
        rows, columns = self.rows(sizes[0]), self.columns(sizes[1])

        def step(k: Reg, sums: list[Reg]) -> list[Reg]:
            lefts, rights = [a.read(i, k) for i in rows], [b.read(k, j) for j in columns]
            pairs = ((x, y) for x in lefts for y in rights)
            added = [code.map("math.fma", *pair, s) for pair, s in zip(pairs, sums, strict=True)]
            if counted is None:
                return added
            flags = [counted.read(k, j).ne(0) for j in columns] * len(rows)
            return [*map(Reg.pick, flags, added, sums)]

        return code.loop((self.thread.like(0), sizes[2], 1), step, sums)
