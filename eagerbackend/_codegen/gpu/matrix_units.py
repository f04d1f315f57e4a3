"""NVIDIA's matrix units, which multiply float16 or bfloat16 into float32 sums, from sm_80 on.

A warp's 32 threads hold a block together. Of 16 by 8 sums, a thread has two neighbours in row
``lane // 4``, and the two that are eight rows below. Factors are pairs of halves in 32 bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.builders import PtxBuilder, Shared

WARP = 32
BLOCK = 16
CHUNK = 8  # halves that are copied at once


class HalfTile(NamedTuple):
    """If its pitch is a multiple of all banks, each row permutes its chunks in its own way, so that
    the same chunk of eight rows lies in different banks."""

    memory: Shared
    start: Reg | int
    pitch: int
    has_depth_in_rows: bool  # in the product that reads it


class Warp(NamedTuple):
    code: PtxBuilder
    thread: Reg
    dtype: str

    @property
    def number(self) -> Reg:
        return self.thread // WARP

    @property
    def row(self) -> Reg:
        return self.thread % WARP // 4

    @property
    def column(self) -> Reg:
        return self.thread % 4 * 2

    def _address(self, tile: HalfTile, row: Reg, column: Reg, rows_on: int) -> Reg:
        """`rows_on` is a multiple of 8."""
        row, column = row.to("i32"), column.to("i32")
        column = column if tile.pitch % 64 else column ^ (row % 8 * CHUNK)
        origin = self.code.op("llvm.ptrtoint", [tile.memory.handle], "i32")
        return origin + (row * tile.pitch + column) * 2 + tile.start * 2 + rows_on * tile.pitch * 2

    def copy(self, tile: HalfTile, place: tuple[Reg, Reg, int], source: Reg, exists: Reg) -> None:
        """Starts to copy a chunk from global memory, or zeros."""
        size = exists.pick(self.code.const(2 * CHUNK, "i32"), 0)
        operands = self._address(tile, *place), source, size
        self.code.assembly(
            "cp.async.cg.shared.global [$0], [$1], 16, $2;", "r,l,r,~{memory}", operands
        )

    def end_batch(self) -> None:
        self.code.assembly("cp.async.commit_group;", "~{memory}", [])

    def wait(self, but: int) -> None:
        """For all threads' batches of copies, but for the last so many."""
        self.code.assembly(f"cp.async.wait_group {but};", "~{memory}", [])
        self.code.barrier()

    def block(
        self, tile: HalfTile, own: Reg | int, outer: int, k: int, *, is_left: bool
    ) -> list[Reg]:
        """16 by 16 of a factor, from depth `k` and from row or column `own + outer`."""
        halves = self.thread // 8 % 2 * 8, self.thread // 16 % 2 * 8
        (side, depth), within = halves if is_left else halves[::-1], self.thread % 8
        if tile.has_depth_in_rows:
            address = self._address(tile, depth + within, side + own + outer, k)
        else:
            address = self._address(tile, side + own + within, depth + k, outer)
        shape = "x4.trans" if tile.has_depth_in_rows else "x4"
        text = f"ldmatrix.sync.aligned.m8n8.{shape}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
        return self.code.assembly(text, "=r,=r,=r,=r,r,~{memory}", [address], ["i32"] * 4)

    def multiply(self, left: Sequence[Reg], right: Sequence[Reg], sums: Sequence[Reg]) -> list[Reg]:
        """The eight `sums` of a block, plus the product of two blocks."""
        text = (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{self.dtype}.{self.dtype}.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        )
        constraints, added = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", []
        for half in (0, 1):
            operands = *left, *right[2 * half :][:2], *sums[4 * half :][:4]
            added += self.code.assembly(
                text, constraints, operands, ["f32"] * 4, is_collective=True
            )
        return added

    def rounded(self, sums: Sequence[Reg]) -> list[Reg]:
        """Pairs of halves. Those of a block of sums are that block as a left factor."""
        text = f"cvt.rn.{self.dtype}x2.f32 $0, $2, $1;"
        pairs = zip(sums[::2], sums[1::2], strict=True)
        return [self.code.assembly(text, "=r,f,f", pair, ["i32"])[0] for pair in pairs]

    def from_neighbour(self, value: Reg, flipped: int) -> Reg:
        """That of the lane whose number differs in these bits."""
        text = f"shfl.sync.bfly.b32 $0, $1, {flipped}, 31, 0xffffffff;"
        return self.code.assembly(text, "=f,f", [value], ["f32"], is_collective=True)[0]


def place_of(number: int) -> tuple[int, int]:
    """Of one of a thread's sums in a row of blocks, from its `row` and `column`."""
    return number // 2 % 2 * 8, number // 4 * 8 + number % 2
