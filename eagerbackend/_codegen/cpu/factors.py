"""The second factor of a product, as the inner loops read it: memory, or an expression of it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.loops import CpuLoopNest
from eagerbackend._codegen.cpu.pointers import Count, Matrix, Pointer
from eagerbackend._codegen.loops import Point
from eagerbackend._core.kernel import Kernel, Node

DEPTH, COLUMNS = -2, -1  # the directions of a vector: the last dimension of the depth, or across
Place = Sequence[Count]  # a coordinate for each dimension of the depth, and then the column


class Leaf(NamedTuple):
    """Memory, or a number that moves by the `strides` as a position does."""

    start: Pointer | Reg
    strides: tuple[Count, ...]

    def distance(self, place: Place) -> Count:
        terms = (at * stride for at, stride in zip(place, self.strides, strict=True) if stride != 0)
        return sum(terms)

    def moved(self, place: Place) -> Leaf:
        start, distance = self.start, self.distance(place)
        if isinstance(start, Pointer):
            return self._replace(start=start + distance)
        if isinstance(distance, Reg) or distance:
            start = start + (distance.to(start.element) if isinstance(distance, Reg) else distance)
        return self._replace(start=start)

    def read(self, place: Place, lanes: int, along: int, count: Reg | None) -> Reg:
        start, step = self.moved(place).start, self.strides[along]
        if isinstance(start, Pointer):
            value = start.read() if step == 0 else start.read(lanes, step, count)
            return value.ne(0) if start.dtype == "bool" else value
        if step == 0:
            return start
        step = step.to(start.element) if isinstance(step, Reg) else step
        return start.code.const(list(range(lanes)), start.element, lanes) * step + start


class _Expression(CpuLoopNest):
    """Spares the inner loop some conversions: a half type holds any byte exactly."""

    def compute(self, position: int, point: Point) -> Reg:
        node = self.kernel.nodes[position]
        if node.op == "round_to_bf16" and self._is_byte(node.args[0]):
            return (point.values[node.args[0]].bitcast("i32") >> 16).to("i16")
        if node.op.startswith("widen_"):
            half = self.kernel.nodes[node.args[0]]
            if half.op == node.op.replace("widen", "round_to") and self._is_byte(half.args[0]):
                return point.values[half.args[0]]
            if node.op == "widen_f16":
                return point.values[node.args[0]].bitcast("f16").to("f32")
        return super().compute(position, point)

    def _is_byte(self, position: int) -> bool:
        node = self.kernel.nodes[position]
        return node.op.endswith("itofp") and self.kernel.nodes[node.args[0]].dtype == "i8"


class Factor(NamedTuple):
    """Depth by columns. The first of the `leaves` holds most of its bytes. Without `nodes` that is
    all there is. Otherwise the last node is the value, and scalar nodes stand for the leaves.

    The depth may have several dimensions: `runs` are the sizes of all but the outermost.
    """

    leaves: tuple[Leaf, ...]
    nodes: tuple[Node, ...] = ()
    runs: tuple[Reg, ...] = ()
    first: Count = 0  # of the depth, counted through all its dimensions

    @staticmethod
    def of(matrix: Matrix | Factor) -> Factor:
        return Factor((Leaf(matrix.start, matrix[1:]),)) if isinstance(matrix, Matrix) else matrix

    @property
    def dtype(self) -> str:
        return self.nodes[-1].dtype if self.nodes else self._memory.dtype

    @property
    def strides(self) -> tuple[Count, ...]:
        return self.leaves[0].strides

    @property
    def layer(self) -> Reg:
        """The depth that one step along its outermost dimension covers."""
        return math.prod(self.runs, start=self._memory.code.count(1))

    @property
    def _memory(self) -> Pointer:
        assert isinstance(self.leaves[0].start, Pointer)
        return self.leaves[0].start

    def from_(self, depth: Count, column: Count = 0) -> Factor:
        corner = [*[0] * len(self.runs), 0 if self.runs else depth, column]
        leaves = tuple(leaf.moved(corner) for leaf in self.leaves)
        return self._replace(leaves=leaves, first=self.first + depth if self.runs else 0)

    def place(self, depth: Count, column: Count) -> Place:
        flat, inner = self.first + depth, []
        for run in reversed(self.runs):
            flat = run.like(flat)
            flat, rest = flat // run, flat % run
            inner.append(rest)
        return [flat, *inner[::-1], column]

    def address(self, place: Place) -> Pointer:
        """Of the first leaf's element, to be fetched ahead."""
        return self._memory + self.leaves[0].distance(place)

    def bulk(self) -> Matrix:
        """Roughly the memory that it reads."""
        return Matrix(self.address(self.place(0, 0)), *self.strides[DEPTH:])

    def read(self, place: Place, lanes: int, along: int, count: Reg | None = None) -> Reg:
        """A vector of `dtype`, within one run. `count` of its lanes exist."""
        values = [leaf.read(place, lanes, along, count) for leaf in self.leaves]
        if not self.nodes:
            return values[0].spread(lanes)
        nest = _Expression(Kernel((False,), False, (), (), (), self.nodes, ()), self._memory.code)
        nest.scalars, point = values, Point()
        nest.hoist(point)
        return point.values[len(self.nodes) - 1].spread(lanes)

    @contextlib.contextmanager
    def over_runs(
        self, first: Reg, end: Reg, lanes: int, carried: list[Reg]
    ) -> Iterator[tuple[list[Reg], Reg]]:
        """Loops over a range of the outermost depth, and all within it, a vector at a time. The
        block gets the coordinates, and their number through all dimensions."""
        with contextlib.ExitStack() as loops:
            steps = iter([*[1] * len(self.runs), lanes])
            place = [flat := loops.enter_context(first.code.each(first, end, next(steps), carried))]
            for run in self.runs:
                place.append(loops.enter_context(run.code.each(0, run, next(steps), carried)))
                flat = flat * run + place[-1]
            yield place, flat

    def widened(self, value: Reg) -> Reg:
        return dataclasses.replace(self._memory, dtype=self.dtype).widened(value)

    def read_across(self, places: Sequence[Place], lanes: int, left: Reg) -> list[Reg]:
        """Widened vectors, from rows that have `left` more columns."""

        def read(count: Reg | None) -> list[Reg]:
            return [self.read(place, lanes, COLUMNS, count) for place in places]

        values = left.code.branch(left >= lanes, lambda: read(None), lambda: read(left))
        return [*map(self.widened, values)]
