"""The loop nest for depthwise convolutions with vectors along an image's rows.

Taps that lie in the padding are left out, so the input needs no padded copy.
"""

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.pointers import Matrix
from eagerbackend._codegen.cpu.products import ProductNest, Tile
from eagerbackend._codegen.cpu.tiles import fma
from eagerbackend._codegen.loops import Point
from eagerbackend._core.kernel import Node

_ROWS = 8


class WindowNest(ProductNest):
    """It iterates over (outer tap, inner tap, *outer, rows, columns); a line has no outer tap.

    After the weight and the input, the node has an index for the inner tap's position, and its
    limit. For the outer tap it has the same, and then the input's stride along that position,
    which the input's index map leaves out. Only that position may change from row to row.
    """

    def sum_tile(self, node: Node, sums: Matrix, tile: Tile) -> None:
        code, lanes = self.code, self.code.lanes_of(node.dtype)
        weight, source, inner, _, *outer = (self.kernel.nodes[arg].attr for arg in node.args)
        numbers = [self.scalars[self.kernel.nodes[arg].attr] for arg in node.args[3::2]]
        inner_tap = self.reduced[-1]

        def added(
            points: list[Point], shifts: list[Reg], totals: list[Reg], mask: Reg
        ) -> list[Reg]:
            def factor(point: Point) -> Reg:
                return mask.pick(self.address(weight, point).read().spread(lanes), 0)

            is_shared = self.strides[weight][self.rows] == 0
            factors = [factor(points[0])] * _ROWS if is_shared else map(factor, points)
            starts = (
                self.address(source, p) + shift for p, shift in zip(points, shifts, strict=True)
            )
            return [*map(fma, (start.read_where(mask) for start in starts), factors, totals)]

        with code.each(0, tile.rows, _ROWS) as row, code.each(0, tile.columns, lanes) as column:
            own = [(row + i).at_most(tile.rows - 1) for i in range(_ROWS)]
            exists = code.first_lanes(tile.columns - column, lanes)

            def at(row: Reg, taps: dict[int, Reg]) -> Point:
                place = {self.rows: tile.row + row, self.columns: tile.column + column}
                return tile.point.inside(place | dict.fromkeys(self.reduced, row.like(0)) | taps)

            def line(taps: dict[int, Reg], shifts: list[Reg], before: list[Reg]) -> list[Reg]:
                with code.each(0, self.sizes[inner_tap], 1, totals := list(before)) as tap:
                    points = [at(i, taps | {inner_tap: tap}) for i in own]
                    position = self.position(inner, points[0]).to("i32")
                    position += code.lane_numbers("i32", lanes)
                    is_inside = (position >= 0) & (position < numbers[0].to("i32"))
                    totals[:] = added(points, shifts, totals, exists & is_inside)
                return totals

            totals = [code.const(0, node.dtype, lanes)] * _ROWS
            if outer:
                with code.each(0, self.sizes[self.reduced[0]], 1, totals) as tap:
                    taps, last = {self.reduced[0]: tap}, numbers[1] - 1
                    positions = [self.position(outer[0], at(i, taps)) for i in own]
                    inside = [position.at_least(0).at_most(last) for position in positions]
                    after = line(taps, [place * self.scalars[outer[2]] for place in inside], totals)
                    for i in range(_ROWS):
                        choice = positions[i].eq(inside[i]), after[i], totals[i]
                        totals[i] = code.op("arith.select", choice, node.dtype, lanes)
            else:
                totals = line({}, [row.like(0)] * _ROWS, totals)
            for own_row, total in zip(own, totals, strict=True):
                sums.at(own_row, column).write(total)
