"""NVIDIA's matrix units in PTX, from sm_80 on.

Of 16 by 8 sums, a thread has two neighbours in row ``lane // 4``, and the two that are eight rows
below. Factors are pairs of halves in 32 bits. So sums are open as they are, and scores never leave
the registers.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.builders import Buffer
from eagerbackend._codegen.gpu.matrix_units import (
    CHUNK_BYTES,
    Add,
    Block,
    Copy,
    FactorTile,
    Landing,
    MatrixUnits,
    Place,
    Step,
)
from eagerbackend._codegen.gpu.ptx import PtxBuilder
from eagerbackend._codegen.gpu.tiles import Tile

_BANKS = 64  # in halves


def _places(count: int) -> list[tuple[int, int]]:
    return [(n // 2 % 2, n // 4 * 8 + n % 2) for n in range(count)]


class Mma(MatrixUnits):
    code: PtxBuilder
    most_stages, own_rows, partners = 3, (0, 8), (1, 2)

    def pitch(self, columns: int) -> int:
        return -(-columns // _BANKS) * _BANKS

    def _position(self, tile: FactorTile, row: Reg, column: Reg, rows_on: int) -> Reg:
        """If the pitch is a multiple of all banks, each row permutes its chunks in its own way."""
        row, column = row.to("i32"), column.to("i32")
        column = column if tile.pitch % _BANKS else column ^ (row % 8 * self.chunk)
        return row * tile.pitch + column + tile.start + rows_on * tile.pitch

    def _address(self, tile: FactorTile, row: Reg, column: Reg, rows_on: int) -> Reg:
        origin = self.code.op("llvm.ptrtoint", [tile.memory.handle], "i32")
        own = self._position(tile._replace(start=0), row, column, 0)
        return origin + own * 2 + tile.start * 2 + rows_on * tile.pitch * 2

    def put(self, tile: FactorTile, place: Place, words: Sequence[Reg]) -> None:
        self.code.write(tile.memory, self._position(tile, *place), words)

    def copy(
        self, tile: FactorTile, place: Place, buffer: Buffer, position: Reg, exists: Reg
    ) -> Landing:
        size = exists.pick(self.code.const(CHUNK_BYTES, "i32"), 0)
        operands = self._address(tile, *place), self.code.address(buffer, position), size
        text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"
        self.code.assembly(text, "r,l,r,~{memory}", operands)
        return lambda: None

    def _wait(self, but: int) -> None:
        """For all threads' batches of copies, but for the last so many."""
        self.code.assembly(f"cp.async.wait_group {but};", "~{memory}", [])
        self.code.barrier()

    def _end_batch(self, landings: Sequence[Landing]) -> None:
        for land in landings:
            land()
        self.code.assembly("cp.async.commit_group;", "~{memory}", [])

    def settle(self, landings: Sequence[Landing]) -> None:
        self._end_batch(landings)
        self._wait(but=0)

    def stream(
        self, bounds: tuple[Reg, Reg, int], stages: int, copy: Copy, step: Step, carried: list[Reg]
    ) -> list[Reg]:
        code, (begin, _, stride) = self.code, bounds
        for stage in range(stages - 1):
            self._end_batch(copy(begin + stage * stride, stage))
        state = [code.const(stage, "i32") for stage in (0, stages - 1)] + carried
        with code.each(*bounds, state) as start:
            full, free, *rest = state
            self._wait(but=stages - 2)
            self._end_batch(copy(start + (stages - 1) * stride, free))
            state[:] = full.eq(stages - 1).pick(0, full + 1), full, *step(start, full, rest)
        self._wait(but=0)
        return state[2:]

    def zeros(self) -> Block:
        return [self.code.const(0, "f32")] * 8

    def over_depth(self, depth: int, add: Add, sums: list[Reg]) -> list[Reg]:
        for k in range(0, depth, self.depth):
            sums = add(k, sums)
        return sums

    def block(
        self, tile: FactorTile, own: Reg | int, outer: int, k: Reg | int, *, is_left: bool
    ) -> Block:
        assert isinstance(k, int)
        halves = self.thread // 8 % 2 * 8, self.thread // 16 % 2 * 8
        (side, depth), within = halves if is_left else halves[::-1], self.thread % 8
        if tile.has_depth_in_rows:
            address = self._address(tile, depth + within, side + own + outer, k)
        else:
            address = self._address(tile, side + own + within, depth + k, outer)
        shape = "x4.trans" if tile.has_depth_in_rows else "x4"
        text = f"ldmatrix.sync.aligned.m8n8.{shape}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
        return self.code.assembly(text, "=r,=r,=r,=r,r,~{memory}", [address], ["i32"] * 4)

    def multiply(self, left: Block, right: Block, sums: Block) -> Block:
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

    def spill(self, tile: Tile, sums: Block) -> None:
        own = tile.starting_at(self.row, self.lane % 4 * 2)
        for n, (row, column) in list(enumerate(_places(8)))[::2]:
            own.write(self.own_rows[row], column, *sums[n : n + 2])

    @property
    def row(self) -> Reg:
        return self.lane // 4

    def prepare(self, threads: int, width: int) -> None:
        self._width = width

    def places(self) -> tuple[Reg, list[tuple[int, int]]]:
        return self.lane % 4 * 2, _places(self._width // 2)

    def opened(self, blocks: Sequence[Block]) -> list[Reg]:
        return self.flat(blocks)

    def rounded(self, sums: Sequence[Reg]) -> list[Reg]:
        text = f"cvt.rn.{self.dtype}x2.f32 $0, $2, $1;"
        pairs = zip(sums[::2], sums[1::2], strict=True)
        return [self.code.assembly(text, "=r,f,f", pair, ["i32"])[0] for pair in pairs]

    @contextlib.contextmanager
    def as_left(self, sums: Sequence[Reg]) -> Iterator[Callable[[int], Block]]:
        yield lambda k: self.rounded(self.blocks(sums)[k // self.depth])

    def scaled(self, blocks: Sequence[Block], factors: Sequence[Reg]) -> list[Block]:
        return [[x * factors[n // 2 % 2] for n, x in enumerate(block)] for block in blocks]

    def larger(self, a: Reg, b: Reg) -> Reg:
        return self.code.map("arith.maxnumf", a, b)

    def exp(self, x: Reg) -> Reg:
        operands = [x * math.log2(math.e)]
        return self.code.assembly("ex2.approx.ftz.f32 $0, $1;", "=f,f", operands, ["f32"])[0]
