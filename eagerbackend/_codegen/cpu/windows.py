"""The loop nest for convolutions with few output channels, whose vectors run along an image's rows.

Taps that lie in the padding are left out, so the input needs no padded copy.
"""

import contextlib

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.pointers import Matrix, Pointer
from eagerbackend._codegen.cpu.products import ProductNest, Tile
from eagerbackend._codegen.cpu.tiles import fma
from eagerbackend._codegen.loops import Point
from eagerbackend._core.contraction import MOST_SPAN
from eagerbackend._core.kernel import Node

_ROWS = 8


class WindowNest(ProductNest):
    """It iterates over (*terms, tap, *outer, rows, columns). Of the padded sides, only that of the
    columns may change with the last tap."""

    def sum_tile(self, node: Node, sums: Matrix, tile: Tile) -> None:
        code, lanes = self.code, self.code.lanes_of(node.dtype)
        self._source, self._weight, _, *sides = (self.kernel.nodes[arg].attr for arg in node.args)
        bounds = [(i, self.scalars[n]) for i, n in zip(sides[::2], sides[1::2], strict=True)]
        self._across = [bound for bound in bounds if self.strides[bound[0]][self.columns] != 0]
        self._down = [bound for bound in bounds if bound not in self._across]
        self._anything = code.tile(node.dtype, MOST_SPAN + 2 * lanes)  # for rows in the padding
        with code.each(0, tile.rows, _ROWS) as row, code.each(0, tile.columns, lanes) as column:
            own = [(row + i).at_most(tile.rows - 1) for i in range(_ROWS)]
            exists = code.first_lanes(tile.columns - column, lanes)
            place = {self.columns: tile.column + column, self.reduced[-1]: code.count(0)}
            totals = [code.const(0, node.dtype, lanes)] * _ROWS
            with contextlib.ExitStack() as loops:
                for dim in self.reduced[:-1]:
                    place[dim] = loops.enter_context(code.each(0, self.sizes[dim], 1, totals))
                points = [tile.point.inside(place | {self.rows: tile.row + i}) for i in own]
                totals[:] = self._with_line(totals, points, exists)
            for own_row, total in zip(own, totals, strict=True):
                sums.at(own_row, column).write(total)

    def _with_line(self, before: list[Reg], points: list[Point], exists: Reg) -> list[Reg]:
        """The totals of the rows at `points`, after all of the last taps."""
        code, tap_dim, step = self.code, self.reduced[-1], self.strides[self._source][self.columns]
        assert isinstance(step, int)
        inside = [self._is_inside(point) for point in points]
        starts = [
            Pointer(
                own.pick(self.address(self._source, point).address, self._anything.address),
                self._work,
            )
            for own, point in zip(inside, points, strict=True)
        ]
        is_shared = self.strides[self._weight][self.rows] == 0
        weights = [
            self.address(self._weight, point) for point in points[: 1 if is_shared else None]
        ]
        with code.each(0, self.sizes[tap_dim], 1, totals := list(before)) as tap:
            mask, numbers = exists, code.lane_numbers("i32", exists.lanes)
            for index, limit in self._across:
                position = numbers * step + self.position(
                    index, points[0].inside({tap_dim: tap})
                ).to("i32")
                mask &= (position >= 0) & (position < limit.to("i32"))
            read = ((one + tap * self.strides[self._weight][tap_dim]).read() for one in weights)
            factors = [mask.pick(one.spread(mask.lanes), 0) for one in read]
            shift = tap * self.strides[self._source][tap_dim]
            for i, start in enumerate(starts):
                values = (start + shift).read_where(mask, step)
                totals[i] = fma(values, factors[i % len(factors)], totals[i])
        choices = zip(inside, totals, before, strict=True)
        return [code.op("arith.select", one, self._work, exists.lanes) for one in choices]

    def _is_inside(self, point: Point) -> Reg:
        is_inside = self.code.const(True, "i1")
        for index, limit in self._down:
            position = self.position(index, point)
            is_inside &= (position >= 0) & (position < limit)
        return is_inside
