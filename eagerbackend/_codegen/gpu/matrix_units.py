"""What products and attention ask of matrix units, whoever made them.

The threads of a subgroup hold a block together: of the left factor, of the right one, or of sums.
Factors come from tiles in workgroup memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.builders import Buffer, GpuBuilder, Shared
from eagerbackend._codegen.gpu.tiles import Tile
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.target import MatrixUnit

CHUNK_BYTES = 16  # are copied at once

Block = list[Reg]
Landing = Callable[[], None]  # ends a copy
Place = tuple[Reg, Reg, int]  # in a tile: a row, a column, and a multiple of 8 rows further on
Add = Callable[[Any, list[Reg]], list[Reg]]  # to sums, from a depth that is a number or a `Reg`
# These two take where a step starts, and which of the stages in memory is its own.
Copy = Callable[[Reg, Reg | int], Sequence[Landing]]
Step = Callable[[Reg, Reg | int, list[Reg]], list[Reg]]


class FactorTile(NamedTuple):
    memory: Shared
    start: Reg | int
    pitch: int
    has_depth_in_rows: bool  # in the product that reads it


class MatrixUnits(ABC):
    """When sums are `opened`, a thread has some of them in each of the `own_rows` of the blocks."""

    most_stages: int  # of copies that can be under way
    own_rows: tuple[int, ...]  # from its `row`

    def __init__(self, code: GpuBuilder, thread: Reg, unit: MatrixUnit) -> None:
        self.code, self.thread = code, thread
        self.dtype, self.rows, self.columns, self.depth = unit
        self.size, itemsize = code.target.subgroup_size, ITEMSIZE[unit.dtype]
        self.number, self.lane = thread // self.size, thread % self.size
        self.element, self.chunk = f"i{8 * itemsize}", CHUNK_BYTES // itemsize
        self.sum_type = "i32" if unit.dtype == "i8" else "f32"

    @abstractmethod
    def pitch(self, columns: int) -> int:
        """Of a tile that is copied to, whose rows should not meet in the memory's banks."""

    @abstractmethod
    def put(self, tile: FactorTile, place: Place, words: Sequence[Reg]) -> None:
        """Writes a chunk."""

    @abstractmethod
    def copy(
        self, tile: FactorTile, place: Place, buffer: Buffer, position: Reg, exists: Reg
    ) -> Landing:
        """Starts to copy a chunk, or zeros. Even then the position is one that can be read."""

    @abstractmethod
    def settle(self, landings: Sequence[Landing]) -> None:
        """Ends all copies, of all threads."""

    @abstractmethod
    def stream(
        self, bounds: tuple[Reg, Reg, int], stages: int, copy: Copy, step: Step, carried: list[Reg]
    ) -> list[Reg]:
        """A loop whose copies are ahead of its steps, also past the end. Its steps see all earlier
        copies too, and afterwards the memory is free."""

    @abstractmethod
    def zeros(self) -> Block: ...

    @abstractmethod
    def over_depth(self, depth: int, add: Add, sums: list[Reg]) -> list[Reg]:
        """Calls `add` for where each block starts."""

    @abstractmethod
    def block(
        self, tile: FactorTile, own: Reg | int, outer: int, k: Reg | int, *, is_left: bool
    ) -> Block:
        """Of a factor, from depth `k` and from row or column `own + outer`."""

    @abstractmethod
    def multiply(self, left: Block, right: Block, sums: Block) -> Block: ...

    @abstractmethod
    def spill(self, tile: Tile, sums: Block) -> None:
        """Writes them at the tile's start."""

    @property
    @abstractmethod
    def row(self) -> Reg: ...

    @abstractmethod
    def prepare(self, threads: int, width: int) -> None:
        """For the methods below, which take a row of blocks with `width` columns. It may take
        workgroup memory."""

    @abstractmethod
    def places(self) -> tuple[Reg, list[tuple[int, int]]]:
        """A thread's first column. For each of its sums: which of its rows it is in, and how many
        columns further on. They come in pairs of neighbours."""

    @abstractmethod
    def opened(self, blocks: Sequence[Block]) -> list[Reg]: ...

    @abstractmethod
    def rounded(self, sums: Sequence[Reg]) -> list[Reg]:
        """As pairs of halves."""

    @abstractmethod
    def as_left(self, sums: Sequence[Reg]) -> AbstractContextManager[Callable[[Any], Block]]:
        """Within it, opened sums are a left factor, with a block for each depth of `over_depth`."""

    @abstractmethod
    def scaled(self, blocks: Sequence[Block], factors: Sequence[Reg]) -> list[Block]:
        """Any number of blocks, by a factor for each of the thread's rows."""

    @property
    @abstractmethod
    def partners(self) -> Sequence[int]:
        """The bits in which the lanes that share a row differ."""

    @abstractmethod
    def larger(self, a: Reg, b: Reg) -> Reg:
        """`a` if `b` is NaN."""

    @abstractmethod
    def exp(self, x: Reg) -> Reg:
        """Good enough for weights that are rounded to halves."""

    def flat(self, blocks: Sequence[Block]) -> list[Reg]:
        return [x for block in blocks for x in block]

    def blocks(self, sums: Sequence[Reg]) -> list[Block]:
        each = len(self.zeros())
        return [list(sums[first : first + each]) for first in range(0, len(sums), each)]
