"""Products of halves on matrix units. Each warp has a rectangle of the tile."""

import functools
from collections.abc import Callable

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.builders import PtxBuilder
from eagerbackend._codegen.gpu.matrix_units import BLOCK, CHUNK, WARP, HalfTile, Warp, place_of
from eagerbackend._codegen.gpu.products import ProductNest, ScalarProductNest, Side
from eagerbackend._codegen.gpu.tiles import Tile
from eagerbackend._codegen.mathlib.floats import is_finite
from eagerbackend._core.kernel import Kernel, lies_across

_COPIED_SLAB, _COPIED_STAGES = 64, 3  # 96 KiB, which the smallest of these GPUs just gives


class _MatrixProduct(ProductNest):
    """`_factors` are the halves of the tile's rows, and then of its columns, with their sides."""

    code: PtxBuilder

    def _begin(self) -> list[Reg]:
        """Returns sums of zero."""
        casts = [self.kernel.nodes[arg] for arg in self.product.args[:2]]
        self._warp = Warp(self.code, self.thread, casts[0].op.removeprefix("widen_"))
        halves = (cast.args[0] for cast in casts)
        self._factors = list(zip(halves, self.sides, strict=True))[:: -1 if self.is_turned else 1]
        across = self.threads // WARP // 2
        self._height, self._width = self.side // 2, self.side // across
        self._top = self._warp.number // across * self._height
        self._left = self._warp.number % across * self._width
        return [self.code.const(0, "f32")] * (self._height * self._width // WARP)

    def _multiply_slab(self, tiles: list[HalfTile], depth: int, sums: list[Reg]) -> list[Reg]:
        warp = self._warp
        for k in range(0, depth, BLOCK):
            rows, columns = (range(0, size, BLOCK) for size in (self._height, self._width))
            lefts = [warp.block(tiles[0], self._top, i, k, is_left=True) for i in rows]
            rights = [warp.block(tiles[1], self._left, j, k, is_left=False) for j in columns]
            pairs = enumerate((left, right) for left in lefts for right in rights)
            sums = [x for n, pair in pairs for x in warp.multiply(*pair, sums[8 * n :][:8])]
        return sums

    def _finish_whole(self, sums: list[Reg]) -> None:
        warp, pitch, each = self._warp, self.side + 8, self._width // 2
        result = Tile(self.code, self.code.shared("f32", self.side * pitch), 0, (pitch, 1))
        own = result.starting_at(self._top + warp.row, self._left + warp.column)
        for n in range(0, len(sums), 2):
            row, column = place_of(n % each)
            own.write(n // each * BLOCK + row, column, *sums[n : n + 2])
        self.code.barrier()
        self.finish(result, self.side, lambda row: row)


class CopiedMatrixProduct(_MatrixProduct):
    """The factors are plain and aligned, so they are copied ahead without passing registers."""

    threads, workgroups_at_once = 4 * WARP, 2

    def compute_tile(self) -> None:
        code, zeros, size = self.code, self._begin(), self.side * _COPIED_SLAB
        begin, end = self.depth_range(_COPIED_SLAB)
        with code.briefly():
            memory = code.shared("i16", 2 * _COPIED_STAGES * size)
        turned = [lies_across(self.kernel, node, side.dims) for node, side in self._factors]

        def tiles_of(stage: Reg | int) -> list[HalfTile]:
            pitches = (self.side if own else _COPIED_SLAB for own in turned)
            layouts = enumerate(zip(pitches, turned, strict=True))
            return [HalfTile(memory, stage * (2 * size) + i * size, *own) for i, own in layouts]

        copiers = [*map(self._copier, self._factors, tiles_of(0))]

        def copy(start: Reg, stage: Reg | int) -> None:
            for copier, tile in zip(copiers, tiles_of(stage), strict=True):
                copier(tile, start, end)
            self._warp.end_batch()

        for stage in range(_COPIED_STAGES - 1):
            copy(begin + stage * _COPIED_SLAB, stage)
        state = [code.const(stage, "i32") for stage in (0, _COPIED_STAGES - 1)] + zeros
        with code.each(begin, end, _COPIED_SLAB, state) as start:
            full, free, *sums = state
            self._warp.wait(but=_COPIED_STAGES - 2)
            copy(start + (_COPIED_STAGES - 1) * _COPIED_SLAB, free)
            sums = self._multiply_slab(tiles_of(full), _COPIED_SLAB, sums)
            state[:] = full.eq(_COPIED_STAGES - 1).pick(0, full + 1), full, *sums
        self._warp.wait(but=0)
        self._finish_whole(state[2:])

    def _copier(self, factor: tuple[int, Side], layout: HalfTile) -> Callable[..., None]:
        (node, side), across = factor, layout.pitch // CHUNK
        access = self.kernel.nodes[node].attr
        row, column = self.thread // across, self.thread % across * CHUNK
        turns = range(0, self.side * _COPIED_SLAB // layout.pitch, self.threads // across)
        if layout.has_depth_in_rows:
            places = [(self.at(side, column, CHUNK), row + turn) for turn in turns]
        else:
            places = [(self.at(side, row + turn), column) for turn in turns]

        def copy(tile: HalfTile, start: Reg, end: Reg) -> None:
            for turn, (top, k) in zip(turns, places, strict=True):
                exists = start + k < end
                point = top.inside(self.unravel(exists.pick(start + k, 0), self.reduced))
                source = self.code.address(self.buffer_of(access), self.position(access, point))
                self._warp.copy(tile, (row, column, turn), source, exists)

        return copy


class StagedMatrixProduct(_MatrixProduct, ScalarProductNest):
    """Any factors. If some terms are left out and a sum is not finite, plain arithmetic does the
    tile again."""

    def __init__(self, kernel: Kernel, code: PtxBuilder) -> None:
        super().__init__(kernel, code)
        self.workgroups_at_once = 1 if self.side > 64 else 2

    def compute_tile(self) -> None:
        code, zeros, pitch = self.code, self._begin(), self.side + CHUNK
        with code.briefly():
            whole = Tile(code, code.shared("i16", 4 * BLOCK * pitch), 0, (pitch, 1))

        def multiply(tiles: list[Tile], _: Reg, sums: list[Reg]) -> list[Reg]:
            halves = [HalfTile(t.memory, t.start, pitch, has_depth_in_rows=True) for t in tiles]
            return self._multiply_slab(halves, BLOCK, sums)

        sums = self.through_registers(self._factors, whole, BLOCK, multiply, zeros)
        if len(self.product.args) == 2:
            return self._finish_whole(sums)
        is_wild = (~is_finite(functools.reduce(Reg.__add__, sums))).to("i32")
        vote = "{ .reg .pred p; setp.ne.b32 p, $1, 0; bar.red.popc.u32 $0, 0, p; }"
        (wild,) = code.assembly(vote, "=r,r,~{memory}", [is_wild], ["i32"])
        with code.briefly():
            code.either(wild.eq(0), lambda: self._finish_whole(sums))
        code.either(wild.ne(0), lambda: ScalarProductNest.compute_tile(self))
