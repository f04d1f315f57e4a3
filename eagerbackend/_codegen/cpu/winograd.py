"""Winograd's F(2x2, 3x3): 16 products for a square of four pixels, where the direct form has 36.

Its errors grow with its products, and not with the results, and it turns an infinity into NaN. So
its sums count only if the products are small, or if the direct form would round about as much: the
weight is dense, and each pixel is as large as its products. Other units are computed again.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.convolution_tiles import Extent, Weights, listed, sum_taps
from eagerbackend._codegen.cpu.convolutions import ConvolutionNest, Line, Unit
from eagerbackend._codegen.cpu.pointers import CpuBuilder, Matrix, Pointer, outlined
from eagerbackend._codegen.cpu.tiles import fma
from eagerbackend._codegen.mathlib.floats import is_finite
from eagerbackend._core.contraction import LIST_LANES, MOST_SQUARE_CHANNELS, MOST_SQUARES
from eagerbackend._core.kernel import Kernel

_PRODUCTS = 16
# For the sum of their squares. A product of 64 is rounded by less than `assert_close` allows.
_LIMIT = 64.0**2
_MOST_EXCESS = 32.0  # of that sum over the squares of the results. For random values it is 3
_LEAST_CORNERS = 1e-3  # their part of a dense weight's squares
_MOST_TERMS = 9 * 32  # of a block in the direct form


def _on_both_sides(change: Callable[..., Sequence[Reg]], square: Sequence[Reg]) -> list[Reg]:
    """`change` maps four values, and is applied to the columns and then to the rows."""
    columns = [change(*square[j::4]) for j in range(4)]
    return [value for row in zip(*columns, strict=True) for value in change(*row)]


def _to_pixels(a: Reg, b: Reg, c: Reg, d: Reg) -> tuple[Reg, Reg]:
    return a + b + c, b - c - d


@outlined
def _transform_inputs(pixels: Matrix, target: Matrix, plane: Reg, count: Reg, depth: Reg) -> None:
    code, dtype = target.start.code, target.start.dtype
    lanes = code.lanes_of(dtype)
    with code.each(0, count) as square, code.each(0, depth, lanes) as k:
        exists = code.first_lanes(depth - k, lanes)
        starts = (listed(pixels.at(tap, square), dtype) for tap in range(_PRODUCTS))
        given = [(start + k).read_where(exists) for start in starts]
        changed = _on_both_sides(lambda a, b, c, d: (a - c, b + c, c - b, b - d), given)
        for n, value in enumerate(changed):
            (target.at(square, k) + n * plane).write(value)


@outlined
def _transform_outputs(
    products: Matrix, plane: int, target: Matrix, count: Reg, columns: Reg, is_large: Pointer
) -> None:
    """A line of squares becomes two lines of pixels."""
    code, dtype = target.start.code, target.start.dtype
    lanes = code.lanes_of(dtype)
    are_small = [code.const(True, "i1", lanes)]
    with code.each(0, count, 1, are_small) as i, code.each(0, columns, lanes, are_small) as column:
        given = [(products.at(i, column) + n * plane).read(lanes) for n in range(_PRODUCTS)]
        sizes = [x * x for x in given[:4]]
        for n, x in enumerate(given[4:]):
            sizes[n % 4] = fma(x, x, sizes[n % 4])
        are_small[0] &= (sizes[0] + sizes[1]) + (sizes[2] + sizes[3]) < _LIMIT
        for n, y in enumerate(_on_both_sides(_to_pixels, given)):
            target.at(2 * (n // 2 * count + i) + n % 2, column).write(y)
    is_large.write(is_large.read() | (~are_small[0]).any().to("i64"))


@outlined
def _judge(products: Matrix, plane: int, weight: Matrix, size: Extent, is_large: Pointer) -> None:
    """Says anew whether the products are too large. The corners of the changed `weight` are those
    of the given one, and the second of its second row is a quarter of their sum over all taps."""
    code, dtype = is_large.code, products.start.dtype
    lanes = code.lanes_of(dtype)
    zero, is_good = code.const(0, dtype, lanes), [code.const(True, "i1")]
    with code.each(0, size.columns, lanes, is_good) as column:
        with code.each(0, size.depth, 1, totals := [zero, zero]) as k:
            for n in (0, 3, 12, 15, 5):
                value = weight.at(n * size.depth + k, column).read(lanes)
                totals[n == 5] = fma(value, value, totals[n == 5])
        is_good[0] &= ~(~(totals[0] >= totals[1] * _LEAST_CORNERS)).any()
    with code.each(0, size.rows, 1, is_good) as i:
        with code.each(0, size.columns, lanes, excesses := [zero] * 4) as column:
            given = [(products.at(i, column) + n * plane).read(lanes) for n in range(_PRODUCTS)]
            sizes = _on_both_sides(
                lambda a, b, c, d: (a + b + c, b + c + d), [x * x for x in given]
            )
            for n, y in enumerate(_on_both_sides(_to_pixels, given)):
                excesses[n] += fma(y, y * -_MOST_EXCESS, sizes[n])
        for excess in excesses:
            total = code.across(Reg.__add__, excess)
            is_good[0] &= is_finite(total) & (total < _LIMIT)
    is_large.write((~is_good[0]).to("i64"))


class WinogradNest(ConvolutionNest):
    """Its rows are the squares of (batch, height, width). A panel of the weight is (product, depth,
    column), and the node's last argument is the weight as it was given."""

    def __init__(self, kernel: Kernel, code: CpuBuilder) -> None:
        super().__init__(kernel, code, 4 * MOST_SQUARES)
        self._plane = (
            MOST_SQUARES + 2
        ) * self.panel + self.lanes  # not a power of two, for the cache
        self._products = Matrix(code.tile(self.dtype, _PRODUCTS * self._plane), self.panel)
        self._inputs = code.tile(self.dtype, _PRODUCTS * (MOST_SQUARE_CHANNELS + self.lanes))
        self._input_rows = Matrix(code.tile("i64", MOST_SQUARES + LIST_LANES), code.count(0))
        self._block = code.tile(self.dtype, _MOST_TERMS * self.panel)
        self._is_large = code.tile("i64", 1)  # from then on, the later units are not even tried

    def _squares(self) -> dict[int, Reg]:
        batch, *sides = self.rows
        return {batch: self.sizes[batch]} | {dim: (self.sizes[dim] + 1) // 2 for dim in sides}

    def row_count(self) -> Reg:
        batch, height, width = self._squares().values()
        return batch * height * width

    def prepare(self) -> None:
        super().prepare()
        code, depth = self.code, self.sizes[self.depth]
        self._pitch = (depth + (self.lanes - 1)) // self.lanes * self.lanes
        self._input_plane = self.schedule[0] * self._pitch + self.lanes
        self._is_large.write(code.count(0))
        with code.each(0, self.schedule[0] + LIST_LANES) as row:
            start = self._inputs + row.at_most(self.schedule[0] - 1) * self._pitch
            self._input_rows.at(0, row).write(start.as_integer())

    def compute_unit(self, unit: Unit) -> None:
        code, pixels = self.code, unit._replace(row=unit.row * 4, rows=unit.rows * 4)

        def directly(panel: Unit) -> None:
            self.sum_directly(self.list_pixels(pixels), panel, code.count(0))

        code.either(self._is_large.read().eq(0), lambda: self._transform_inputs(unit))
        with self.panels_of(unit) as squares:
            panel = squares._replace(row=pixels.row, rows=pixels.rows)
            code.either(self._is_large.read().eq(0), lambda: self._sum_squares(squares))
            code.either(self._is_large.read().ne(0), lambda: directly(panel))
            self.write_out(panel)

    def _transform_inputs(self, unit: Unit) -> None:
        code, pixels, height = self.code, self.new_list(unit.rows), self.rows[1]
        with (
            self.lines(unit.point, self._squares(), unit.row, unit.rows) as line,
            code.each(0, code.count(_PRODUCTS)) as tap,
        ):
            place = dict(zip(self.taps, (tap // 4, tap % 4), strict=True))
            point = line.point.inside(place | {height: line.point.coordinates[height] * 2})
            self.list_line(line._replace(point=point), pixels.at(tap), step=2)
        target = Matrix(self._inputs, self._pitch)
        _transform_inputs(pixels, target, self._input_plane, unit.rows, self.sizes[self.depth])

    def _sum_squares(self, panel: Unit) -> None:
        code, depth = self.code, self.sizes[self.depth]
        start, following = self.packed(panel, depth * _PRODUCTS)
        width, no = self.strides[self.operands[1]][self.depth], code.const(False, "i1")
        size = Extent(panel.rows, panel.columns, code.count(1), depth)
        with code.each(0, code.count(_PRODUCTS)) as n:
            own, later = (start + i * depth * width for i in (n, n + 1))
            upcoming = (n + 1 < _PRODUCTS).pick(later.address, following.address)
            b = Weights(own, width, width, Pointer(upcoming, self.dtype))
            c = self._products.from_(0, n * self._plane)
            sum_taps(self._input_rows, n * self._input_plane, b, c, size, no)
        with self.lines(panel.point, self._squares(), panel.row, panel.rows) as line:
            first, count = line.origin + line.start, line.stop - line.start
            source, target = self._products.from_(first), self.sums.from_(first * 4)
            _transform_outputs(source, self._plane, target, count, panel.columns, self._is_large)
        judged = self._products, self._plane, Matrix(start, width), size, self._is_large
        code.either(self._is_large.read().ne(0), lambda: _judge(*judged))

    @contextlib.contextmanager
    def lines_of(self, unit: Unit) -> Iterator[Line]:
        """Of pixels: each line of squares gives two."""
        _, height, width = self.rows
        with (
            self.lines(unit.point, self._squares(), unit.row // 4, unit.rows // 4) as line,
            self.code.each(0, self.code.count(2)) as half,
        ):
            row, start, stop = (
                line.point.coordinates[height] * 2 + half,
                line.start * 2,
                line.stop * 2,
            )
            end = (row < self.sizes[height]).pick(stop.at_most(self.sizes[width]), start)
            origin = (line.origin + line.start) * 4 + half * (stop - start) - start
            yield Line(line.point.inside({height: row}), start, stop, end, origin)

    def weights(self, panel: Unit, first: Reg, depth: Reg) -> Weights:
        """For the direct form, packed here and now."""
        code, given = self.code, self.operands[-1]
        with (
            code.each(0, panel.columns, self.vector) as column,
            code.each(0, depth) as k,
            code.each(0, code.count(9)) as tap,
        ):
            place = dict(zip(self.taps, (tap // 3, tap % 3), strict=True))
            place |= {self.depth: first + k, self.columns: panel.column + column}
            source = self.address(given, self.filled(panel.point.inside(place)))
            line = source.read_up_to(
                self.vector, panel.columns - column, self.strides[given][self.columns]
            )
            (self._block + ((k * 9 + tap) * self.panel + column)).write(line)
        return Weights(self._block, code.count(self.panel), code.count(9 * self.panel), self._block)
