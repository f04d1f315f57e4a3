"""The loop nest for matrix products, with the elementwise ops on their results as an epilogue.

The iteration space is (*depth, *outer, rows, columns). A tile's sums are gathered in scratch
memory, and the epilogue reads them from there while they are in the cache. The second factor may be
an expression. The first is memory, in which the depth is as one dimension.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu import tiles
from eagerbackend._codegen.cpu.dot_products import narrow_dot_product
from eagerbackend._codegen.cpu.factors import Factor, Leaf
from eagerbackend._codegen.cpu.loops import CpuLoopNest
from eagerbackend._codegen.cpu.packing import decode, pack
from eagerbackend._codegen.cpu.pointers import CpuBuilder, Matrix, Pointer
from eagerbackend._codegen.cpu.tiles import Panels
from eagerbackend._codegen.loops import Point
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import MOST_PACKED_COLUMNS, TILE_ROWS, Kernel, Node

_SUMS_BYTES = 384 << 10
_PACKED_BYTES = MOST_PACKED_COLUMNS * tiles.DEPTH_BYTES
_PACKED_ROWS = 8 * TILE_ROWS
_STREAMED_BLOCK = 2048
_DECODED_COLUMNS, _DECODED_BYTES = 12, 800 << 10
_MOST_DIRECT_ROWS, _MOST_CHEAP_NODES = 8, 4


class Tile(NamedTuple):
    point: Point
    row: Reg
    column: Reg
    rows: Reg
    columns: Reg


class ProductNest(CpuLoopNest):
    """Work is dealt out in units of some rows by some columns, down one strip of columns after
    another. The schedule starts: a unit's rows, its columns, units per group, units in all.
    A tile is as many units of a strip as its group has, and as fit in scratch memory."""

    is_epilogue = True

    def __init__(self, kernel: Kernel, code: CpuBuilder) -> None:
        self._nodes = {i: node for i, node in enumerate(kernel.nodes) if node.op == "product"}
        nodes = [Node("load", n.dtype) if n.op == "product" else n for n in kernel.nodes]
        super().__init__(kernel._replace(nodes=tuple(nodes)), code)
        self.rows, self.columns = self.kept[-2:]
        self._work = next(iter(self._nodes.values())).dtype

    def _access_dims(self, access: int | None) -> frozenset[int]:
        return frozenset(self.kept) if access is None else super()._access_dims(access)

    def write(self) -> str:
        code, top = self.code, self.start()
        height, width = self.schedule[:2]
        room = _SUMS_BYTES // ITEMSIZE[self._work] // len(self._nodes)
        pitch = width + tiles.SPARE_COLUMNS
        self._sums = {
            n: Matrix(code.tile(self._work, room + self.lanes), pitch) for n in self._nodes
        }
        self._packed = code.tile(self._work, _PACKED_BYTES // ITEMSIZE[self._work])
        most = code.count(room) // pitch // height
        if next(iter(self._nodes.values())).attr.form == "dots":
            most = code.count(1)  # its rows are read again for every few columns
        rows, columns = self.sizes[self.rows], self.sizes[self.columns]
        down, strips = (rows + height - 1) // height, (columns + width - 1) // width
        first, end = self.share()

        def run(unit: Reg) -> list[Reg]:
            place, strip = unit % down, unit // down
            left = (down - place).at_most(end - unit)
            count = (left - 1) // ((left + most - 1) // most) + 1  # in even parts
            point = top.inside(self.unravel(strip // strips, self.kept[:-2]))
            row, column = place * height, strip % strips * width
            extent = (count * height).at_most(rows - row), width.at_most(columns - column)
            self._compute_tile(Tile(point, row, column, *extent))
            return [unit + count]

        code.repeat(lambda unit: unit < end, run, first)
        return code.text()

    def _compute_tile(self, tile: Tile) -> None:
        self._tile_now = tile
        for number, node in self._nodes.items():
            self.sum_tile(node, self._sums[number], tile)
        ranges = [
            (self.rows, tile.row, tile.row + tile.rows),
            (self.columns, tile.column, tile.column + tile.columns),
        ]
        self.compute_rows(tile.point, ranges, self.parts)

    def sum_tile(self, node: Node, sums: Matrix, tile: Tile) -> None:
        left = self.kernel.nodes[node.args[0]].attr
        a = self.matrix(left, tile.point, self.rows, self.reduced[-1]).from_(tile.row)
        b = self._factor(node.args[1], tile.point).from_(0, tile.column)
        if node.attr.form == "dots":
            self._by_dots(a, b, sums, tile)
        elif node.attr.form == "stream":
            self._by_streaming(a, b, sums, tile)
        elif len(node.args) == 2:
            self._by_panels(a, b, sums, tile)
        else:
            copy = self.kernel.accesses[self.kernel.nodes[node.args[2]].attr].buffer
            start = Pointer.at_address(self.bases[copy], self._work)
            self.code.either(
                self.bases[copy].eq(0),
                lambda: self._by_panels(a, b, sums, tile),
                lambda: self._by_kept_panels(a, start, sums, tile),
            )

    def _factor(self, root: int, point: Point) -> Factor:
        nodes, dims = self.kernel.nodes, [*self.reduced, self.columns]
        origin = Point(
            dict.fromkeys(range(len(self.sizes)), self.parts.like(0)) | point.coordinates
        )

        def leaf(node: Node) -> Leaf:
            if node.op == "scalar":
                return Leaf(self.scalars[node.attr], (0,) * len(dims))
            strides = tuple(self.strides[node.attr][dim] for dim in dims)
            if node.op == "index":
                return Leaf(self.position(node.attr, origin).to(node.dtype), strides)
            return Leaf(self.address(node.attr, origin), strides)

        needed = sorted(self._needed([root], {}))
        leaves = [i for i in needed if nodes[i].op in ("load", "index", "scalar")]
        leaves.sort(key=lambda i: (nodes[i].op != "load", -len(self.dims[i].intersection(dims))))
        expression = tuple(
            Node("scalar", nodes[i].dtype, attr=leaves.index(i))
            if i in leaves
            else nodes[i]._replace(args=tuple(map(needed.index, nodes[i].args)))
            for i in needed
        )
        runs = tuple(self.sizes[dim] for dim in self.reduced[1:])
        return Factor(tuple(leaf(nodes[i]) for i in leaves), expression * (len(needed) > 1), runs)

    def _by_dots(self, a: Matrix, b: Factor, sums: Matrix, tile: Tile) -> None:
        """An expression is computed again for every few rows. For many, a few of its columns are
        written out first, if it is costly or the result suits a faster instruction."""
        code, depth, source, dtype = self.code, self.count(self.reduced), b, self._work
        is_half = b.nodes and b.nodes[-1].op == "widen_bf16" and len(b.nodes) > 2
        if is_half and narrow_dot_product(code, a.start.dtype, "bf16"):
            source, dtype = b._replace(nodes=b.nodes[: b.nodes[-1].args[0] + 1]), "bf16"

        def directly() -> None:
            tiles.dots(a, b, sums, (tile.rows, tile.columns, depth), True)

        def in_stages() -> None:
            spare = Matrix(
                Pointer(self._decoded.address, dtype), 1, depth + tiles.SPARE_COLUMNS * 2
            )
            with code.each(0, tile.columns, _DECODED_COLUMNS) as column:
                count = (tile.columns - column).at_most(_DECODED_COLUMNS)
                decode(source.from_(0, column), spare, depth, count)
                sizes = tile.rows, count, depth
                tiles.dots(a, Factor.of(spare), sums.from_(0, column), sizes, True)

        if source is b and len(b.nodes) <= _MOST_CHEAP_NODES:
            return directly()
        longest = _DECODED_BYTES // _DECODED_COLUMNS // ITEMSIZE[dtype] - tiles.SPARE_COLUMNS * 2
        code.either((tile.rows > _MOST_DIRECT_ROWS) & (depth <= longest), in_stages, directly)

    @functools.cached_property
    def _decoded(self) -> Pointer:
        return self.code.tile("u8", _DECODED_BYTES)

    def _by_streaming(self, a: Matrix, b: Factor, sums: Matrix, tile: Tile) -> None:
        """Each later block is summed apart: one running sum would gather rounding errors."""
        code, depth, part = self.code, self.count(self.reduced), sums._replace(start=self._packed)
        lanes, no = code.lanes_of(self._work), code.const(False, "i1")

        def stream(first: Reg, target: Matrix) -> None:
            sizes = tile.rows, tile.columns, (depth - first).at_most(_STREAMED_BLOCK)
            tiles.stream_rows(a.from_(0, first), b.from_(first), target, sizes, no)

        stream(code.count(0), sums)
        with code.each(_STREAMED_BLOCK, depth, _STREAMED_BLOCK) as first:
            stream(first, part)
            with code.each(0, tile.rows) as row, code.each(0, tile.columns, lanes) as column:
                place = sums.at(row, column)
                place.write(place.read(lanes) + part.at(row, column).read(lanes))

    def _by_panels(self, a: Matrix, b: Factor, sums: Matrix, tile: Tile) -> None:
        code, depth, width = self.code, self.count(self.reduced), self.schedule[1]
        block, is_last = self._block(depth), tile.row + tile.rows >= self.sizes[self.rows]
        with code.each(0, depth, block) as first:
            count, has_more = block.at_most(depth - first), first + block < depth
            following = has_more.pick(first + block, 0), (~has_more & is_last).pick(width, 0)
            panels = Panels.dense(self._packed, count)
            pack(b.from_(first), panels, count, tile.columns)
            with self._over_rows(a.from_(0, first), tile.rows, count) as (left, row, rows):
                sizes, upcoming = (rows, tile.columns, count), (b.from_(*following).bulk(), row)
                tiles.multiply(left, panels, sums.from_(row), sizes, first > 0, upcoming)

    def _by_kept_panels(self, a: Matrix, start: Pointer, sums: Matrix, tile: Tile) -> None:
        """In the same blocks, so that the sums are the same."""
        code, depth = self.code, self.count(self.reduced)
        block, whole = self._block(depth), Panels.dense(start, depth)
        is_last = tile.row + tile.rows >= self.sizes[self.rows]
        with code.each(0, depth, block) as first:
            count, has_more = block.at_most(depth - first), first + block < depth
            following = has_more.pick(first + block, 0), (~has_more & is_last).pick(tile.columns, 0)
            panels, upcoming = (
                whole._replace(start=whole.at(row, tile.column + column))
                for row, column in ((first, 0), following)
            )
            sizes = tile.rows, tile.columns, count
            tiles.multiply(a.from_(0, first), panels, sums, sizes, first > 0, None, upcoming)

    def _block(self, depth: Reg) -> Reg:
        most = tiles.DEPTH_BYTES // ITEMSIZE[self._work]
        return (depth - 1) // ((depth + (most - 1)) // most) // 16 * 16 + 16  # in even parts

    @contextlib.contextmanager
    def _over_rows(self, a: Matrix, rows: Reg, depth: Reg) -> Iterator[tuple[Matrix, Reg, Reg]]:
        """Unless its rows are contiguous and of the right type, `a` is copied, a few at a time."""
        code, most = self.code, tiles.DEPTH_BYTES // ITEMSIZE[self._work]
        if a.column_stride == 1 and a.start.dtype == self._work:
            yield a, code.count(0), rows
            return
        spare = code.tile(self._work, _PACKED_ROWS * (most + tiles.SPARE_COLUMNS))
        with code.each(0, rows, _PACKED_ROWS) as row:
            count = (rows - row).at_most(_PACKED_ROWS)
            if a.row_stride == 1:
                copy = Matrix(spare, 1, _PACKED_ROWS)
                pack(a.from_(row).transposed, Panels.of(copy.transposed), depth, count)
            else:
                copy = Matrix(spare, most + tiles.SPARE_COLUMNS)
                pack(a.from_(row), Panels.of(copy), count, depth)
            yield copy, row, count

    def load_all(self, nodes: list[int], point: Point) -> list[Reg]:
        others = [node for node in nodes if node not in self._nodes]
        values = dict(zip(others, super().load_all(others, point), strict=True))
        for node in self._nodes.keys() & set(nodes):
            row = point.coordinates[self.rows] - self._tile_now.row
            column = point.coordinates[self.columns] - self._tile_now.column
            values[node] = self._sums[node].at(row, column).read(self.lanes)
        return [values[node] for node in nodes]
