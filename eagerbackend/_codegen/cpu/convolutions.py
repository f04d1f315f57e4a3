"""The loop nests for convolutions of images whose channels lie last.

Vectors run along the output channels. For some pixels, a kernel lists where each tap reads, and a
tap in the padding gets the address of a row of zeros. So there is no padded or unfolded copy.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.convolution_tiles import (
    Extent,
    Weights,
    add_pairs,
    sum_taps,
    sum_taps_in_groups,
    turn_sums,
)
from eagerbackend._codegen.cpu.loops import CpuLoopNest
from eagerbackend._codegen.cpu.pointers import CACHE_LINE, Count, CpuBuilder, Matrix, Pointer
from eagerbackend._codegen.loops import Point
from eagerbackend._codegen.mathlib.floats import is_finite
from eagerbackend._core.contraction import (
    LIST_LANES,
    MOST_DEPTH,
    MOST_LISTED,
    MOST_PIXELS,
    MOST_WEIGHT_ROWS,
    panel_width,
)
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import NO_BUFFER, Kernel

_BLOCK_TERMS, _LEAST_BLOCK = 288, 16  # a sum starts anew after about so many terms, or channels
_PIXEL_BLOCK = 128


class Unit(NamedTuple):
    """A run of rows by a run of columns, in the group at `point`."""

    point: Point
    row: Reg
    rows: Reg
    column: Reg
    columns: Reg


class Line(NamedTuple):
    """A stretch of the last row dimension. Coordinate `i` is the unit's row ``origin + i``. Those
    from `end` on are computed, but do not exist."""

    point: Point
    start: Reg
    stop: Reg
    end: Reg
    origin: Reg


class _Nest(CpuLoopNest):
    """The kept dimensions are (group, *rows, columns). The schedule starts: a unit's rows, its
    columns, units per group, units in all. A panel's sums are gathered in scratch memory."""

    is_epilogue = True

    def __init__(self, kernel: Kernel, code: CpuBuilder, most_rows: int) -> None:
        super().__init__(kernel, code)
        self._product = next(i for i, node in enumerate(kernel.nodes) if node.op == "product")
        node = kernel.nodes[self._product]
        self.dtype, self.settings = node.dtype, node.attr
        self.operands = [kernel.nodes[arg].attr for arg in node.args]
        self.group, *self.rows, self.columns = self.kept
        self.lanes = CACHE_LINE // ITEMSIZE[self.dtype]
        self.vector = code.lanes_of(self.dtype)
        self.panel = panel_width(code.target, self.dtype)
        height = most_rows + 2 * self.lanes  # for whole tiles, and whole vectors of a column
        self.sums = Matrix(code.tile(self.dtype, height * self.panel), self.panel)
        if self.settings.is_upright:
            self._last = self.rows[-1]
            self._upright = Matrix(code.tile(self.dtype, height * self.panel), height)
        # After the two factors and a switch: the position and the limit of each padded side.
        self._bounds = list(zip(self.operands[3::2], self.operands[4::2], strict=False))

    def write(self) -> str:
        code, top = self.code, self.start()
        height, width = self.schedule[:2]
        rows, columns = self.row_count(), self.sizes[self.columns]
        down, strips = (rows + height - 1) // height, (columns + width - 1) // width
        self.prepare()
        with code.each(*self.share()) as number:
            outer, groups = number // strips, self.sizes[self.group]
            row, column = outer // groups % down * height, number % strips * width
            point, self._part = top.inside({self.group: outer % groups}), outer // groups // down
            extent = height.at_most(rows - row), width.at_most(columns - column)
            self.compute_unit(Unit(point, row, extent[0], column, extent[1]))
        return code.text()

    def row_count(self) -> Reg:
        return self.count(self.rows)

    def prepare(self) -> None:
        """Once for all units."""

    def compute_unit(self, unit: Unit) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def panels_of(self, unit: Unit) -> Iterator[Unit]:
        end = unit.column + unit.columns
        with self.code.each(unit.column, end, self.panel) as column:
            yield unit._replace(column=column, columns=(end - column).at_most(self.panel))

    @contextlib.contextmanager
    def lines(self, point: Point, sizes: dict[int, Reg], first: Reg, count: Reg) -> Iterator[Line]:
        """Of `count` points from `first` on, in dimensions of these `sizes`."""
        *outer, last = sizes
        length = sizes[last]
        with self.code.each(first // length, (first + count + length - 1) // length) as line:
            origin, coordinates = line * length - first, {}
            for dim in reversed(outer[1:]):
                coordinates[dim], line = line % sizes[dim], line // sizes[dim]
            stop = (count - origin).at_most(length)
            inside = point.inside(coordinates | dict.fromkeys(outer[:1], line))
            yield Line(inside, (-origin).at_least(0), stop, stop, origin)

    def lines_of(self, unit: Unit) -> contextlib.AbstractContextManager[Line]:
        return self.lines(unit.point, {d: self.sizes[d] for d in self.rows}, unit.row, unit.rows)

    def filled(self, point: Point) -> Point:
        """With zero for each coordinate that it leaves open."""
        return Point(dict.fromkeys(range(len(self.sizes)), self.code.count(0)) | point.coordinates)

    def run_from(self, point: Point, dim: int, steps: Reg) -> tuple[Reg, Reg]:
        """The input's addresses, so many `steps` along `dim`, and whether it has those places."""
        point, source = self.filled(point), self.operands[0]
        address = self.address(source, point).as_integer()
        addresses = steps * (ITEMSIZE[self.dtype] * self.strides[source][dim]) + address
        is_inside = self.code.const(True, "i1", steps.lanes)
        for index, limit in self._bounds:
            position = steps * self.strides[index][dim] + self.position(index, point)
            is_inside &= (position >= 0) & (position < self.scalars[limit])
        return addresses, is_inside

    def write_out(self, panel: Unit) -> None:
        """The epilogue. What depends only on the channel is computed once for all the rows."""
        code, end, sums = self.code, panel.column + panel.columns, self.sums
        if is_upright := self.settings.is_upright:
            turn_sums(sums, self._upright, panel.rows, panel.columns)
            sums = self._upright.transposed
        with code.each(panel.column, end, 1 if is_upright else self.lanes) as column:
            across = panel.point.inside({self.columns: column})
            across.lanes_left = end - column
            self.hoist(across)
            with (
                self.lines_of(panel._replace(point=across)) as line,
                code.each(line.start, line.end, self.lanes if is_upright else 1) as i,
            ):
                point = line.point.inside(dict.fromkeys(self.reduced, i.like(0)))
                point.coordinates[self.rows[-1]] = i
                point.lanes_left = line.end - i if is_upright else point.lanes_left
                place = sums.at(line.origin + i, column - panel.column)
                point.values[self._product] = place.read(self.lanes)
                self._fetch_ahead(point, panel)
                self.compute_row(point, self._part)

    def _fetch_ahead(self, point: Point, panel: Unit) -> None:
        """What the next panel will need in this place, be it of the next rows. A processor does not
        foresee a pass down a column."""
        is_last = panel.column + self.panel >= self.sizes[self.columns]
        moves = is_last.pick(panel.rows, 0), is_last.pick(-panel.column, self.panel)
        ahead = self.filled(point)
        for dim, move in zip((self.rows[-1], self.columns), moves, strict=True):
            ahead.coordinates[dim] += move
        for number, access in enumerate(self.kernel.accesses):
            if (
                access.buffer != NO_BUFFER
                and access.strides[self._last] == 1
                and access.strides[-2]
            ):
                is_written = any(store.access == number for store in self.kernel.stores)
                self.address(number, ahead).prefetch(level=2, to_write=is_written)
        if self.settings.group_size and not self.settings.is_upright:
            last = {dim: self.sizes[dim] - 1 for dim in self.reduced}
            self.address(self.operands[0], ahead.inside(last)).prefetch(level=2)

    def clear(self, start: Pointer, count: Count) -> None:
        with self.code.each(0, self.code.count(count), self.vector) as i:
            (start + i).write(self.code.const(0, self.dtype, self.vector))


class ConvolutionNest(_Nest):
    """It iterates over (*taps, depth, group, *pixels, output channels). The weight lies in panels
    of columns, each as (depth, tap, column)."""

    def __init__(self, kernel: Kernel, code: CpuBuilder, most_rows: int = MOST_PIXELS) -> None:
        super().__init__(kernel, code, most_rows)
        *self.taps, self.depth = self.reduced
        self._list = code.tile("i64", MOST_LISTED)
        self.zeros = code.tile(self.dtype, MOST_DEPTH + self.lanes)
        self._spare = Matrix(code.tile(self.dtype, LIST_LANES * self.panel), self.panel)

    def prepare(self) -> None:
        self.clear(
            self.zeros, self.schedule[1] if self.settings.group_size else self.sizes[self.depth]
        )

    def compute_unit(self, unit: Unit) -> None:
        pixels = self.list_pixels(unit)
        with self.panels_of(unit) as panel:
            self.sum_directly(pixels, panel, panel.column - unit.column)
            self.write_out(panel)

    def new_list(self, rows: Reg) -> Matrix:
        return Matrix(self._list, rows + LIST_LANES)

    def list_pixels(self, unit: Unit) -> Matrix:
        """A row of addresses for each tap."""
        code, pixels = self.code, self.new_list(unit.rows)
        with self.lines_of(unit) as line, contextlib.ExitStack() as loops:
            point, tap = line.point.inside({self.columns: unit.column}), code.count(0)
            for dim in self.taps:
                point.coordinates[dim] = loops.enter_context(code.each(0, self.sizes[dim]))
                tap = tap * self.sizes[dim] + point.coordinates[dim]
            self.list_line(line._replace(point=point), pixels.at(tap))
        return pixels

    def list_line(self, line: Line, entries: Pointer, step: int = 1) -> None:
        """Rows of zeros follow it, which make up a whole tile if it is the last."""
        code, zeros = self.code, self.zeros.as_integer().spread(LIST_LANES)
        with code.each(line.start, line.stop, LIST_LANES) as i:
            steps = (code.lane_numbers("i64", LIST_LANES) + i) * step
            addresses, is_inside = self.run_from(line.point, self.rows[-1], steps)
            (entries + (line.origin + i)).write(is_inside.pick(addresses, zeros))
        (entries + (line.origin + line.stop)).write(zeros)

    def packed(self, panel: Unit, terms: Reg) -> tuple[Pointer, Pointer]:
        """A panel of the weight with so many terms, and the one that is needed next."""
        first = self.address(self.operands[1], self.filled(panel.point))
        following = panel.column + self.panel
        following = (following < self.sizes[self.columns]).pick(following, 0)
        return first + panel.column * terms, first + following * terms

    def weights(self, panel: Unit, first: Reg, depth: Reg) -> Weights:
        strides, whole = self.strides[self.operands[1]], self.sizes[self.depth]
        start, following = self.packed(panel, whole * self.count(self.taps))
        rest = start + (first + depth) * strides[self.depth]
        upcoming = Pointer(
            (first + depth < whole).pick(rest.address, following.address), self.dtype
        )
        start += first * strides[self.depth]
        return Weights(start, strides[self.taps[-1]], strides[self.depth], upcoming)

    def sum_directly(self, pixels: Matrix, panel: Unit, shift: Reg) -> None:
        """`shift` is the panel's place in its unit."""
        code, group_size = self.code, self.settings.group_size
        depth, taps = self.sizes[self.depth], self.count(self.taps)
        most = (code.count(_BLOCK_TERMS) // taps).at_least(_LEAST_BLOCK)
        block = (depth - 1) // ((depth + most - 1) // most) + 1  # in even parts

        def multiply(a: Matrix, b: Weights, c: Matrix, size: Extent, first: Reg, adds: Reg) -> None:
            if group_size:
                sum_taps_in_groups(a, shift, b, c, size, group_size)
            else:
                sum_taps(a, first, b, c, size, adds)

        def over_blocks(add: Callable[[Weights, Extent, Reg], None]) -> None:
            with code.each(0, depth, block) as first:
                size = Extent(panel.rows, panel.columns, taps, block.at_most(depth - first))
                add(self.weights(panel, first, size.depth), size, first)

        def add_inside(b: Weights, size: Extent, first: Reg) -> None:
            one = size._replace(rows=code.count(1), taps=code.count(1))
            with code.each(0, size.rows) as row, code.each(0, taps) as tap:

                def add_tap() -> None:
                    own, no = b._replace(start=b.start + tap * b.tap_stride), code.const(0, "i1")
                    multiply(pixels.from_(tap, row), own, self._spare, one, first, no)
                    with code.each(0, size.columns, self.vector) as column:
                        place, term = self.sums.at(row, column), self._spare.at(0, column)
                        place.write(place.read(self.vector) + term.read(self.vector))

                code.either(pixels.at(tap, row).read().ne(self.zeros.as_integer()), add_tap)

        def without_padding() -> None:
            self.clear(self.sums.start, panel.rows * self.panel)
            over_blocks(add_inside)

        over_blocks(lambda b, size, first: multiply(pixels, b, self.sums, size, first, first > 0))
        if self._bounds:
            # Zeros differ from no term only beside a weight that spoils all of its column.
            skips_padding = self.scalars[self.operands[2]].ne(0)
            code.either(skips_padding & self._is_spoilt(panel.columns), without_padding)

    def _is_spoilt(self, columns: Reg) -> Reg:
        with self.code.each(0, columns, self.vector, found := [self.code.const(0, "i1")]) as column:
            found[0] |= (~is_finite(self.sums.at(0, column).read(self.vector))).any()
        return found[0]


class WeightGradientNest(_Nest):
    """It iterates over (*pixels, group, *taps, input channels, output channels), and its second
    factor is the output's gradient. For each tap, it lists the pixels that are not padding."""

    def __init__(self, kernel: Kernel, code: CpuBuilder) -> None:
        super().__init__(kernel, code, MOST_WEIGHT_ROWS)
        self._pairs = Matrix(code.tile("i64", 2 * _PIXEL_BLOCK + 2), 2)
        self._slopes = Matrix(code.tile(self.dtype, _PIXEL_BLOCK * self.panel), self.panel)

    def compute_unit(self, unit: Unit) -> None:
        code, pixels = self.code, self.count(self.reduced)
        share = (pixels + self.parts - 1) // self.parts
        stop = ((self._part + 1) * share).at_most(pixels)
        with self.panels_of(unit) as panel:
            self.clear(self.sums.start, panel.rows * self.panel)
            with code.each(self._part * share, stop, _PIXEL_BLOCK) as first:
                block = first, (stop - first).at_most(_PIXEL_BLOCK)
                self._copy_slopes(panel, block)
                with self.lines_of(panel) as line:
                    count = self._list_pairs(line.point.inside({self.rows[-1]: line.start}), block)
                    sums, rows = self.sums.from_(line.origin + line.start), line.stop - line.start
                    add_pairs(self._pairs, count, sums, rows, panel.columns)
            self.write_out(panel)

    def _pixel_lines(
        self, point: Point, block: Sequence[Reg]
    ) -> contextlib.AbstractContextManager[Line]:
        return self.lines(point, {dim: self.sizes[dim] for dim in self.reduced}, *block)

    def _copy_slopes(self, panel: Unit, block: Sequence[Reg]) -> None:
        """Where they lie, a stride of a power of two would crowd them into a few cache sets."""
        code = self.code
        with self._pixel_lines(panel.point, block) as line, code.each(line.start, line.stop) as i:
            point = line.point.inside({self.reduced[-1]: i, self.columns: panel.column})
            source = self.address(self.operands[1], self.filled(point))
            with code.each(0, panel.columns, self.vector) as column:
                slopes = (source + column).read_up_to(self.vector, panel.columns - column)
                self._slopes.at(line.origin + i, column).write(slopes)

    def _list_pairs(self, point: Point, block: Sequence[Reg]) -> Reg:
        code, total = self.code, self.code.spilled("i64", 1)
        total.write(code.count(0))
        with self._pixel_lines(point, block) as line:
            with code.each(line.start, line.stop, 1, count := [total.read()]) as i:
                address, is_inside = self.run_from(line.point, self.reduced[-1], i)
                self._pairs.at(count[0], 0).write(address)
                self._pairs.at(count[0], 1).write(self._slopes.at(line.origin + i).as_integer())
                count[0] += is_inside.to("i64")
            total.write(count[0])
        return total.read()
