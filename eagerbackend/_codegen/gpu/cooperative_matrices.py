"""Matrix units on Vulkan, in any shape.

Nobody is told which thread holds which element of a cooperative matrix. So sums are opened through
scratch memory that their subgroup has to itself, where a thread takes a stretch of one row.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.builders import Buffer
from eagerbackend._codegen.gpu.matrix_units import (
    Add,
    Block,
    Copy,
    FactorTile,
    Landing,
    MatrixUnits,
    Place,
    Step,
)
from eagerbackend._codegen.gpu.spirv import PooledSpirvBuilder
from eagerbackend._codegen.gpu.tiles import PADDING, Tile
from eagerbackend._codegen.mathlib import ROUTINES

_UNDERFLOW = -200.0  # Vulkan's exp need not take an infinity


class CooperativeMatrices(MatrixUnits):
    code: PooledSpirvBuilder
    most_stages, own_rows = 1, (0,)

    def _type(self, use: str) -> str:
        rows = self.depth if use == "B" else self.rows
        columns = self.depth if use == "A" else self.columns
        element = self.sum_type if use == "Acc" else self.dtype
        return f"!spirv.coopmatrix<{rows}x{columns}x{element}, Subgroup, Matrix{use}>"

    def _operands(self, tile: Tile) -> tuple[str, str]:
        """A pointer and a stride, for a tile of words."""
        stride = self.code.const(tile.strides[0], "i32")
        return self.code.address(tile.memory, tile.place(0, 0)).name, stride.name

    def _load(self, use: str, tile: Tile, major: str) -> Reg:
        operands = ", ".join(self._operands(tile))
        types = f"{self.code.WORD}, i32 -> {self._type(use)}"
        text = f"CooperativeMatrixLoad {operands}, <{major}Major>, <NonPrivatePointer> : {types}"
        return self.code.define(f"spirv.KHR.{text}", self._type(use))

    def pitch(self, columns: int) -> int:
        return columns + self.chunk

    def _words(self, tile: FactorTile, row: Reg | int, column: Reg | int, run: int) -> Tile:
        """From a place whose column is a multiple of `run`. Written so that a driver sees that too,
        and moves 16 bytes at once."""
        each = self.chunk // 4
        start, column = (x // run * (run // each) for x in (tile.start, column))
        words = Tile(self.code, tile.memory._replace(element="i32"), start, (tile.pitch // each, 1))
        return words.starting_at(row, column)

    def put(self, tile: FactorTile, place: Place, words: Sequence[Reg]) -> None:
        self._words(tile, *place[:2], self.chunk).write(place[2], 0, *words)

    def copy(
        self, tile: FactorTile, place: Place, buffer: Buffer, position: Reg, exists: Reg
    ) -> Landing:
        words = self.code.load(buffer._replace(element="i32"), position // (self.chunk // 4), 4)
        return lambda: self.put(tile, place, [exists.pick(x, 0) for x in self.code.lanes_of(words)])

    def settle(self, landings: Sequence[Landing]) -> None:
        for land in landings:
            land()
        self.code.barrier()

    def stream(
        self, bounds: tuple[Reg, Reg, int], stages: int, copy: Copy, step: Step, carried: list[Reg]
    ) -> list[Reg]:
        """The next step's factors wait in registers."""
        self.settle(copy(bounds[0], 0))
        with self.code.each(*bounds, carried := list(carried)) as start:
            landings = copy(start + bounds[2], 0)
            carried[:] = step(start, 0, carried)
            self.code.barrier()
            self.settle(landings)
        return carried

    def zeros(self) -> Block:
        zero, kind = self.code.const(0, self.sum_type), self._type("Acc")
        text = f"spirv.CompositeConstruct {zero.name} : ({zero.type}) -> {kind}"
        return [self.code.at_entry(text, kind)]

    def over_depth(self, depth: int, add: Add, sums: list[Reg]) -> list[Reg]:
        """A driver unrolls it if that pays. Lavapipe takes long to compile each multiplication."""
        turns = depth // self.depth
        return self.code.unrolled(turns, lambda turn, sums: add(turn * self.depth, sums), sums)

    def block(
        self, tile: FactorTile, own: Reg | int, outer: int, k: Reg | int, *, is_left: bool
    ) -> Block:
        run = min(self.chunk, self.rows, self.columns, self.depth)
        if tile.has_depth_in_rows:
            words = self._words(tile, k, own, run).starting_at(0, outer * 4 // self.chunk)
        else:
            words = self._words(tile, own, k, run).starting_at(outer, 0)
        major = "Row" if is_left != tile.has_depth_in_rows else "Column"
        return [self._load("A" if is_left else "B", words, major)]

    def multiply(self, left: Block, right: Block, sums: Block) -> Block:
        a, b, c = *left, *right, *sums
        signs = ", <ASigned|BSigned|CSigned|ResultSigned>" * (self.dtype == "i8")
        operands = f"{a.name}, {b.name}, {c.name}{signs} : {a.type}, {b.type} -> {c.type}"
        return [self.code.define(f"spirv.KHR.CooperativeMatrixMulAdd {operands}", c.type)]

    def spill(self, tile: Tile, sums: Block) -> None:
        pointer, stride = self._operands(tile)
        operands = f"{pointer}, {sums[0].name}, {stride}, <RowMajor>, <NonPrivatePointer>"
        types = f"{self.code.WORD}, {sums[0].type}, i32"
        self.code.line(f"spirv.KHR.CooperativeMatrixStore {operands} : {types}")

    @property
    def row(self) -> Reg:
        return self.lane % self.rows

    def prepare(self, threads: int, width: int) -> None:
        memory = self.code.shared("f32", threads // self.size * self.rows * (width + PADDING))
        whole = Tile(self.code, memory, 0, (width + PADDING, 1))
        self._scratch, self._width = whole.starting_at(self.number * self.rows, 0), width

    def _meet(self) -> None:
        self.code.barrier("Subgroup")

    def places(self) -> tuple[Reg, list[tuple[int, int]]]:
        each = self._width * self.rows // self.size
        return self.lane // self.rows * each, [(0, column) for column in range(each)]

    def opened(self, blocks: Sequence[Block]) -> list[Reg]:
        for n, block in enumerate(blocks):
            self.spill(self._scratch.starting_at(0, n * self.columns), block)
        self._meet()
        first, places = self.places()
        sums = self._scratch.read_along(self.row, first, len(places))
        self._meet()
        return sums

    def rounded(self, sums: Sequence[Reg]) -> list[Reg]:
        if self.dtype == "f16" and self.code.converts_halves:
            return self.code.packed([x.to("f16").bitcast("i16") for x in sums])
        return self.code.packed([*map(ROUTINES[f"round_to_{self.dtype}"], sums)])

    @contextlib.contextmanager
    def as_left(self, sums: Sequence[Reg]) -> Iterator[Callable[[Reg], Block]]:
        memory, start = self._scratch.memory, self._scratch.start * 2
        tile = FactorTile(memory, start, self.pitch(self._width), has_depth_in_rows=False)
        self.put(tile, (self.row, self.places()[0], 0), self.rounded(sums))
        self._meet()
        yield lambda k: self.block(tile, 0, 0, k, is_left=True)
        self._meet()

    def scaled(self, blocks: Sequence[Block], factors: Sequence[Reg]) -> list[Block]:
        """With a stride of zero, each column of a block is the first lanes' factors."""
        self._scratch.write(0, self.lane, *factors)
        self._meet()
        by = self._load("Acc", self._scratch._replace(strides=(0, 1)), "Column")
        self._meet()
        text = f"spirv.FMul {{}}, {by.name} : {by.type}"
        return [[self.code.define(text.format(block.name), by.type)] for (block,) in blocks]

    @property
    def partners(self) -> Sequence[int]:
        return range(self.rows, self.size, self.rows)

    def larger(self, a: Reg, b: Reg) -> Reg:
        return a.at_least(b)

    def exp(self, x: Reg) -> Reg:
        return self.code.define(f"spirv.GL.Exp {x.at_least(_UNDERFLOW).name} : f32", "f32")
