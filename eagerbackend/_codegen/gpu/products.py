"""Tiled products. The factors are any expressions, so a convolution is one too.

A workgroup has a square tile of the result. It takes the depth in
slabs: while one is multiplied in workgroup memory, the next is on its way through registers.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.builders import GpuBuilder, bytes_of
from eagerbackend._codegen.gpu.loops import GpuLoopNest
from eagerbackend._codegen.gpu.tiles import PADDING, ThreadGrid, Tile
from eagerbackend._codegen.loops import Point
from eagerbackend._codegen.mathlib.floats import is_finite
from eagerbackend._core.kernel import Kernel, Node, lies_across, sides_of

_SLAB_BYTES = 4096
_STRIP_BYTES = 16384
_TILES_DOWN = 8  # workgroups that run together cover a block this high, whose factors stay cached

Staging = Callable[[Tile], list[Reg]]  # writes what was fetched, and returns it


class Side(NamedTuple):
    """The rows or the columns of a workgroup's tile."""

    dims: list[int]
    length: Reg
    start: Reg


class ProductNest(GpuLoopNest):
    """The tile's columns are the side along which the result lies in memory."""

    def __init__(self, kernel: Kernel, code: GpuBuilder) -> None:
        assert kernel.contraction is not None
        self.product, self._dims = kernel.contraction, sides_of(kernel)
        self._number = kernel.nodes.index(self.product)
        nodes = list(kernel.nodes)
        nodes[self._number] = Node("sum of a tile", self.product.dtype)
        super().__init__(kernel._replace(nodes=tuple(nodes)), code)
        self.side: int = self.product.attr.side
        self.lanes, self.vector_dim = 1, kernel.vector_dim  # only the epilogue has vectors
        self.is_turned = self.kept[-1] in self._dims[1]

    def workgroup(self, group: Reg, thread: Reg) -> None:
        self.thread, (batch, *sides) = thread, self._dims
        down, across = ((self.count(dims) + (self.side - 1)) // self.side for dims in sides)
        tile, group = group % (down * across), group // (down * across)
        top, tile = tile // (across * _TILES_DOWN) * _TILES_DOWN, tile % (across * _TILES_DOWN)
        height = (down - top).at_most(_TILES_DOWN)
        starts = (top + tile % height) * self.side, tile // height * self.side
        self.sides = [Side(d, self.count(d), at) for d, at in zip(sides, starts, strict=True)]
        self._part = group // self.count(batch)
        self.point = Point(self.unravel(group % self.count(batch), batch))
        self.compute_tile()

    @abstractmethod
    def compute_tile(self) -> None: ...

    def depth_range(self) -> tuple[Reg, Reg]:
        """A part has whole slabs of any form, since their sums are compared part by part."""
        depth, slab = self.count(self.reduced), 128 if self.product.dtype == "i32" else 64
        share = ((depth - 1) // self.parts // slab + 1) * slab
        return self._part * share, (self._part * share + share).at_most(depth)

    def _loads_of(self, node: int) -> list[int]:
        return [i for i in sorted(self._needed([node], {})) if self.kernel.nodes[i].op == "load"]

    def at(self, side: Side, offset: Reg, lanes: int = 1) -> Point:
        """Past the edge it is the last one, whose second result nobody stores."""
        inside = (side.start + offset).at_most(side.length - lanes)
        return self.point.inside(self.unravel(inside, side.dims))

    def finish(self, strip: Tile, height: int, row_of: Callable[[Reg], Reg]) -> None:
        """The epilogue for some rows of the tile, with neighbouring threads on neighbours."""
        rows, columns = self.sides[::-1] if self.is_turned else self.sides
        lanes = self.lanes = self.kernel.lanes
        across = self.side // lanes
        j = self.thread % across * lanes
        top = self.at(columns, j, lanes)
        with self.code.each(self.thread // across, height, self.threads // across) as i:
            row = rows.start + row_of(i)

            def store() -> None:
                point = top.inside(self.unravel(row, rows.dims))
                point.values[self._number] = self.code.vector(strip.read_along(i, j, lanes))
                self.compute_row(point, self._part)

            self.code.either((row < rows.length) & (columns.start + j < columns.length), store)
        self.lanes = 1

    def through_registers(
        self,
        factors: Sequence[tuple[int, Side]],
        whole: Tile,
        slab: int,
        multiply: Callable[[list[Tile], Reg, list[Reg]], list[Reg]],
        sums: list[Reg],
        watch: Callable[[list[Reg], Reg], None] | None = None,
    ) -> list[Reg]:
        """Goes through the depth, with two slabs of each factor in `whole`. `multiply` and `watch`
        are told which of the two it is; the latter sees the first factor as it is written."""
        run = max(4 // bytes_of(whole.memory.element), 1)
        fetchers = [
            self._vector_fetcher(node, side, slab)
            if self.kernel.has_factors_in_fours and not self.kernel.matrix_form
            else self._fetcher(node, side, slab, run)
            for node, side in factors
        ]

        def tiles_of(buffer: Reg) -> list[Tile]:
            return [whole.starting_at((buffer + 2 * i) * slab, 0) for i in range(len(factors))]

        def stage(stagings: list[Staging], buffer: Reg) -> None:
            written = [write(tile) for write, tile in zip(stagings, tiles_of(buffer), strict=True)]
            if watch:
                watch(written[0], buffer)
            self.code.barrier()

        begin, end = self.depth_range()
        stage([fetch(begin) for fetch in fetchers], buffer := self.code.const(0, "i32"))
        with self.code.each(begin, end, slab, state := [buffer, *sums]) as start:
            buffer, stagings = state[0], [fetch(start + slab) for fetch in fetchers]
            state[1:] = multiply(tiles_of(buffer), buffer, state[1:])
            stage(stagings, buffer ^ 1)
            state[0] = buffer ^ 1
        return state[1:]

    def _vector_fetcher(self, node: int, side: Side, slab: int) -> Callable[[Reg], Staging]:
        """A thread has one run of four in each slab, which may still have to be widened."""
        is_across, cast = lies_across(self.kernel, node, side.dims), self.kernel.nodes[node]
        access = self.kernel.nodes[cast.args[0]].attr if cast.args else cast.attr
        runs = (self.side if is_across else slab) // 4
        outer, inner = self.thread // runs, self.thread % runs * 4
        k, first = (outer, inner) if is_across else (inner, outer)
        top, depth = self.at(side, first, 4 if is_across else 1), self.count(self.reduced)

        def fetch(start: Reg) -> Staging:
            exists = start + k < depth
            point = top.inside(self.unravel(exists.pick(start + k, 0), self.reduced))
            loaded = self.code.load(self.buffer_of(access), self.position(access, point), 4)

            def write(tile: Tile) -> list[Reg]:
                wide = self.apply(cast.op, [loaded], cast.dtype) if cast.args else loaded
                values = [exists.pick(value, 0) for value in self.code.lanes_of(wide)]
                own = tile.starting_at(k, first)
                for i, run in enumerate([values] if is_across else [[x] for x in values]):
                    own.write(i, 0, *run)
                return values

            return write

        return fetch

    def _fetcher(self, node: int, side: Side, slab: int, run: int) -> Callable[[Reg], Staging]:
        """A thread has one depth of each slab, so it works out that one's coordinates only. It
        writes `run` neighbours at once."""
        across = self.threads // slab
        if lies_across(self.kernel, node, side.dims):
            k, first = self.thread // across, self.thread % across
        else:
            k, first = self.thread % slab, self.thread // slab
        first, starts = first * run, range(0, self.side, across * run)
        offsets = [start + i for start in starts for i in range(run)]
        tops = [self.at(side, first + offset) for offset in offsets]

        def fetch(start: Reg) -> Staging:
            depth = self.count(self.reduced)
            coordinates = self.unravel((start + k).at_most(depth - 1), self.reduced)
            points = [top.inside(coordinates) for top in tops]
            for point in points:
                self.evaluate(self._loads_of(node), point)

            def write(tile: Tile) -> list[Reg]:
                written, zero = [], self.code.const(0, tile.memory.element)
                for point in points:
                    self.evaluate([node], point)
                    value = point.values[node]
                    value = value.pick(zero.like(1), zero) if value.element == "i1" else value
                    written.append((start + k < depth).pick(value, zero))
                for i, offset in enumerate(starts):
                    tile.starting_at(k, first).write(0, offset, *written[i * run :][:run])
                return written

            return write

        return fetch


class ScalarProductNest(ProductNest):
    """A third argument of the node says which elements of the second factor count. The others are
    zeros, so it matters only once the first factor has had a value that is not finite."""

    def __init__(self, kernel: Kernel, code: GpuBuilder) -> None:
        super().__init__(kernel, code)
        self.workgroups_at_once = 2 if self.side < 128 else 1  # with two, 64 sums a thread spill

    def compute_tile(self) -> None:
        code, side, work, args = self.code, self.side, self.product.dtype, self.product.args
        self._grid, itemsize = ThreadGrid(code, self.thread, self.threads, side), bytes_of(work)
        self._slab = slab = _SLAB_BYTES // itemsize // side
        pitch, height = side + PADDING, min(_STRIP_BYTES // itemsize // side, side)
        memory = code.shared(work, max(2 * len(args) * slab, height) * pitch)
        whole, zeros = Tile(code, memory, 0, (pitch, 1)), [code.const(0, work)] * self._grid.each**2
        factors = [(node, self.sides[min(i, 1)]) for i, node in enumerate(args)]
        if len(args) == 2:
            sums = self.through_registers(factors, whole, slab, self._multiply, zeros)
        else:
            self._alarms, off = Tile(code, code.shared("i32", 2), 0, (1, 1)), code.const(0, "i32")
            code.either(self.thread < 2, lambda: self._alarms.write(self.thread, 0, off))
            code.barrier()
            sums = self.through_registers(factors, whole, slab, self._carefully, zeros, self._watch)
        self._finish_in_strips(whole, height, sums)

    def _multiply(self, tiles: list[Tile], buffer: Reg, sums: list[Reg]) -> list[Reg]:
        return self.code.unrolled(self._slab, functools.partial(self._grid.step, tiles[:2]), sums)

    def _watch(self, values: list[Reg], buffer: Reg) -> None:
        is_tame = functools.reduce(Reg.__and__, map(is_finite, values))
        self.code.either(~is_tame, lambda: self._alarms.write(buffer, 0, buffer.like(1)))

    def _carefully(self, tiles: list[Tile], buffer: Reg, sums: list[Reg]) -> list[Reg]:
        return self.code.branch(
            self._alarms.read(buffer, 0).eq(0),
            lambda: self._multiply(tiles, buffer, sums),
            lambda: self._grid.multiply(tiles, self._slab, sums),
        )

    def _finish_in_strips(self, strip: Tile, height: int, sums: list[Reg]) -> None:
        """Each strip has as many rows of every thread."""
        code, grid = self.code, self._grid
        if self.is_turned:
            sums = [x for column in range(grid.each) for x in sums[column :: grid.each]]
            across = self.side // grid.each
            grid = grid._replace(thread=self.thread % across * across + self.thread // across)
        own = grid.each * height // self.side
        rows = [grid.corner[0] // grid.run * own + i for i in range(own)]
        with code.each(self.thread.like(0), self.side // height) as number:
            for i in range(self.side // height):
                some = sums[i * own * grid.each :][: own * grid.each]
                code.either(number.eq(i), functools.partial(grid.spill, strip, rows, some))
            code.barrier()

            def row_of(i: Reg) -> Reg:
                nth = number * own + i % own
                return nth // grid.run * grid.runs.step + i // own * grid.run + nth % grid.run

            self.finish(strip, height, row_of)
            code.barrier()
