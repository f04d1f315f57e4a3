"""Products on matrix units. Each subgroup has a rectangle of the tile."""

import functools
import math
from collections.abc import Callable

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.builders import GpuBuilder
from eagerbackend._codegen.gpu.cooperative_matrices import CooperativeMatrices
from eagerbackend._codegen.gpu.matrix_units import FactorTile, Landing, MatrixUnits
from eagerbackend._codegen.gpu.mma import Mma
from eagerbackend._codegen.gpu.products import ProductNest, ScalarProductNest, Side
from eagerbackend._codegen.gpu.ptx import PtxBuilder
from eagerbackend._codegen.gpu.tiles import Tile
from eagerbackend._codegen.mathlib.floats import is_finite
from eagerbackend._core.kernel import Kernel, lies_across

_SLAB_CHUNKS = 8, 4  # the depth of a slab that is copied: the first that there is memory for
_STAGED_SLAB, _STRIP_PADDING = 16, 8


def units_for(code: GpuBuilder, thread: Reg, dtype: str) -> MatrixUnits:
    unit = code.target.unit_for(dtype)
    assert unit is not None
    return (Mma if isinstance(code, PtxBuilder) else CooperativeMatrices)(code, thread, unit)


class _MatrixProduct(ProductNest):
    """`_factors` are the narrow values of the tile's rows, and then of its columns, with their
    sides."""

    def _begin(self) -> list[Reg]:
        """Returns sums of zero."""
        casts = [self.kernel.nodes[arg] for arg in self.product.args[:2]]
        dtype = casts[0].op.removeprefix("widen_") if self.product.dtype == "f32" else "i8"
        units = self._units = units_for(self.code, self.thread, dtype)
        narrow = (cast.args[0] for cast in casts)
        self._factors = list(zip(narrow, self.sides, strict=True))[:: -1 if self.is_turned else 1]
        subgroups = self.threads // units.size
        self._down = 1 << int(math.log2(subgroups)) // 2
        across = subgroups // self._down
        self._height, self._width = self.side // self._down, self.side // across
        self._band, self._left = units.number // across, units.number % across * self._width
        return units.zeros() * (self._height // units.rows * self._width // units.columns)

    def _multiply_slab(self, tiles: list[FactorTile], depth: int, sums: list[Reg]) -> list[Reg]:
        units, top = self._units, self._band * self._height
        rows, columns = range(0, self._height, units.rows), range(0, self._width, units.columns)

        def add(k: Reg | int, sums: list[Reg]) -> list[Reg]:
            lefts = [units.block(tiles[0], top, i, k, is_left=True) for i in rows]
            rights = [units.block(tiles[1], self._left, j, k, is_left=False) for j in columns]
            pairs = ((left, right) for left in lefts for right in rights)
            terms = zip(pairs, units.blocks(sums), strict=True)
            return units.flat([units.multiply(*pair, block) for pair, block in terms])

        return units.over_depth(depth, add, sums)

    def _finish_blocks(self, sums: list[Reg]) -> None:
        """In strips that fit where the factors were. Each has as many rows of every subgroup."""
        code, units, pitch = self.code, self._units, self.side + _STRIP_PADDING
        own, across = self._height, self._width // units.columns
        while own > units.rows and 4 * self._down * own * pitch > code.workgroup_bytes:
            own //= 2
        strip = Tile(code, code.shared(units.sum_type, self._down * own * pitch), 0, (pitch, 1))
        corner, each = strip.starting_at(self._band * own, self._left), own // units.rows * across

        def spill(first: int) -> None:
            for n, block in enumerate(units.blocks(sums)[first : first + each]):
                place = n // across * units.rows, n % across * units.columns
                units.spill(corner.starting_at(*place), block)

        with code.each(self.thread.like(0), self._height // own) as number:
            for i in range(self._height // own):
                code.either(number.eq(i), functools.partial(spill, i * each))
            code.barrier()
            self.finish(
                strip, self._down * own, lambda i: i // own * self._height + number * own + i % own
            )
            code.barrier()


class _CopiedMatrixProduct(_MatrixProduct):
    """The factors are plain and aligned, so they are copied ahead in chunks."""

    workgroups_at_once = 2

    def __init__(self, kernel: Kernel, code: GpuBuilder) -> None:
        super().__init__(kernel, code)
        if isinstance(code, PtxBuilder):  # no copy passes its registers, so they hold more sums
            self.threads //= 2

    def compute_tile(self) -> None:
        zeros, units = self._begin(), self._units
        stages, (slab, size, tiles) = units.most_stages, self._tiles()
        begin, end = self.depth_range()
        copiers = [
            self._copier(*pair, slab, end) for pair in zip(self._factors, tiles, strict=True)
        ]

        def tiles_of(stage: Reg | int) -> list[FactorTile]:
            return [tile._replace(start=stage * size + tile.start) for tile in tiles]

        def copy(start: Reg, stage: Reg | int) -> list[Landing]:
            pairs = zip(copiers, tiles_of(stage), strict=True)
            return [landing for copier, tile in pairs for landing in copier(tile, start)]

        def step(_: Reg, stage: Reg | int, sums: list[Reg]) -> list[Reg]:
            return self._multiply_slab(tiles_of(stage), slab, sums)

        self._finish_blocks(units.stream((begin, end, slab), stages, copy, step, zeros))

    def _tiles(self) -> tuple[int, int, list[FactorTile]]:
        """The slab, the elements of a stage, and the two factors' tiles in the first one."""
        code, units = self.code, self._units
        turned = [lies_across(self.kernel, node, side.dims) for node, side in self._factors]
        for slab in (chunks * units.chunk for chunks in _SLAB_CHUNKS):
            pitches = [units.pitch(self.side if own else slab) for own in turned]
            sizes = [
                n * (slab if own else self.side) for n, own in zip(pitches, turned, strict=True)
            ]
            if units.most_stages * sum(sizes) * 16 // units.chunk <= code.free_bytes:
                break
        with code.briefly():
            memory = code.shared(units.element, units.most_stages * sum(sizes))
        return slab, sum(sizes), [*map(FactorTile, [memory] * 2, (0, sizes[0]), pitches, turned)]

    def _copier(
        self, factor: tuple[int, Side], layout: FactorTile, slab: int, end: Reg
    ) -> Callable[[FactorTile, Reg], list[Landing]]:
        (node, side), units, is_turned = factor, self._units, layout.has_depth_in_rows
        height, width = (slab, self.side) if is_turned else (self.side, slab)
        access, across = self.kernel.nodes[node].attr, width // units.chunk
        row, column = self.thread // across, self.thread % across * units.chunk
        turns = range(0, height, self.threads // across)
        if is_turned:
            places = [(self.at(side, column, units.chunk), row + turn) for turn in turns]
        else:
            places = [(self.at(side, row + turn), column) for turn in turns]

        def copy(tile: FactorTile, start: Reg) -> list[Landing]:
            landings = []
            for turn, (top, k) in zip(turns, places, strict=True):
                exists = start + k < end
                point = top.inside(self.unravel(exists.pick(start + k, 0), self.reduced))
                source = self.buffer_of(access), self.position(access, point)
                landings.append(units.copy(tile, (row, column, turn), *source, exists))
            return landings

        return copy


class _StagedMatrixProduct(_MatrixProduct, ScalarProductNest):
    """Any factors. If some terms are left out and a sum is not finite, plain arithmetic does the
    tile again."""

    def compute_tile(self) -> None:
        code, zeros, units = self.code, self._begin(), self._units
        slab, pitch = max(_STAGED_SLAB, units.depth), self.side + units.chunk
        with code.briefly():
            whole = Tile(code, code.shared(units.element, 4 * slab * pitch), 0, (pitch, 1))

        def multiply(tiles: list[Tile], _: Reg, sums: list[Reg]) -> list[Reg]:
            own = [FactorTile(t.memory, t.start, pitch, has_depth_in_rows=True) for t in tiles]
            return self._multiply_slab(own, slab, sums)

        sums = self.through_registers(self._factors, whole, slab, multiply, zeros)
        if len(self.product.args) == 2:
            return self._finish_blocks(sums)
        is_tame = self._are_all_finite(sums)
        with code.briefly():
            code.either(is_tame, lambda: self._finish_blocks(sums))
        code.either(~is_tame, lambda: ScalarProductNest.compute_tile(self))

    def _are_all_finite(self, sums: list[Reg]) -> Reg:
        """In the whole workgroup."""
        code, units = self.code, self._units
        with code.briefly():
            alarm = Tile(code, code.shared("i32", 1), 0, (1, 1))
            code.either(self.thread.eq(0), lambda: alarm.write(0, 0, code.const(0, "i32")))
            units.prepare(self.threads, units.columns)
        code.barrier()
        total = functools.reduce(
            Reg.__add__, [x for block in units.blocks(sums) for x in units.opened([block])]
        )
        code.either(~is_finite(total), lambda: alarm.write(0, 0, code.const(1, "i32")))
        code.barrier()
        is_tame = alarm.read(0, 0).eq(0)
        code.barrier()
        return is_tame


def nest_for(kernel: Kernel, code: GpuBuilder) -> ProductNest:
    is_copied = kernel.matrix_form == "copied"
    return (_CopiedMatrixProduct if is_copied else _StagedMatrixProduct)(kernel, code)
