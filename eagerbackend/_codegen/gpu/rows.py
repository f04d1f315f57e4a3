"""Reductions: softmax, norms, column sums, a matrix times a vector.

A row's threads take its elements in turn, and join their totals: within a subgroup, where the GPU
has those, and otherwise in workgroup memory. Their number is the schedule's third word, a power of
two. Its members are neighbours if the row lies along memory. Otherwise neighbours take neighbouring
rows. Either way their loads coalesce.
"""

import functools
import itertools

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.loops import GpuLoopNest
from eagerbackend._codegen.gpu.tiles import Tile
from eagerbackend._codegen.loops import Point, combine
from eagerbackend._core.kernel import Store

_JOINED_AT_ONCE = 16


class RowNest(GpuLoopNest):
    def workgroup(self, group: Reg, thread: Reg) -> None:
        """A thread past the last row has no elements, but still has to come to each barrier."""
        self._totals: dict[str, Tile] = {}
        self._per_row, self._thread_number = self.schedule[2], thread
        dims = [dim for dim in self.kept if dim not in self.kernel.few_rows]
        at_once, rows = thread.like(self.threads) // self._per_row, self.steps(dims)
        if self.kernel.reduced[-1]:
            self._spacing, self._member = thread.like(1), thread % self._per_row
            slot = group * at_once + thread // self._per_row
            part, row = slot % self.parts, slot // self.parts
        else:
            self._spacing, self._member = at_once, thread // at_once
            slot = group * at_once + thread % at_once
            part, row = slot // rows, slot % rows
        exists = slot < rows * self.parts
        first = exists.pick(part * self._per_row + self._member, self.steps(self.reduced))
        self.share, self._leads = (first, self.parts * self._per_row), exists & self._member.eq(0)
        self.compute_row(Point(self.step_at(exists.pick(row, 0), dims)), part)

    def across_lanes(self, kind: str, value: Reg) -> Reg:
        lanes = self.code.lanes_of(value)
        if self.kernel.reduced[-1]:
            lanes = [functools.reduce(functools.partial(combine, kind), lanes)]
        return self.code.vector(self._across_row(kind, lanes))

    def _across_row(self, kind: str, values: list[Reg]) -> list[Reg]:
        """Every member gets the same results, bit for bit."""
        if self.code.target.subgroup_size:
            return self._by_subgroups(kind, values)
        return [self._in_two_rounds(kind, value) for value in values]

    def _memory_for(self, element: str) -> Tile:
        """Two places for each thread."""
        if element not in self._totals:
            memory = self.code.shared(element, 2 * self.threads)
            self._totals[element] = Tile(self.code, memory, 0, (1, self.threads))
        return self._totals[element]

    def _by_subgroups(self, kind: str, values: list[Reg]) -> list[Reg]:
        """The numbers of a row's threads differ in some bits. Each of those that lies within a
        subgroup is one exchange, and the others are joined through memory."""
        code, own, size = self.code, self._thread_number, self.code.target.subgroup_size
        differing = (self._per_row - 1) * self._spacing
        for bit in (1 << n for n in range(size.bit_length() - 1)):
            is_upper, is_own = (own & bit).ne(0), (differing & bit).ne(0)
            for i, value in enumerate(values):
                pair = value, code.exchange(value, bit)
                if kind in ("max", "min"):  # of two zeros, the first one stays
                    pair = is_upper.pick(*pair[::-1]), is_upper.pick(*pair)
                values[i] = is_own.pick(combine(kind, *pair), value)
        rest, totals = differing & -size, self._memory_for(values[0].element)
        first, stride = own & ~rest, self._spacing.at_least(size)

        def through_memory() -> list[Reg]:
            """The two places take turns, so that one barrier serves each value."""
            joined = []
            for i, value in enumerate(values):
                totals.write(own, i % 2, value)
                code.barrier()
                joined.append(self._total(kind, totals, i % 2, first, first + rest + 1, stride))
            code.barrier()
            return joined

        return code.branch(rest.ne(0), through_memory, lambda: values)

    def _total(self, kind: str, totals: Tile, turn: int, first: Reg, end: Reg, stride: Reg) -> Reg:
        with self.code.each(first + stride, end, stride, total := [totals.read(first, turn)]) as at:
            total[0] = combine(kind, total[0], totals.read(at, turn))
        return total[0]

    def _in_two_rounds(self, kind: str, value: Reg) -> Reg:
        """Each has memory of its own, which the other's barrier frees again."""
        code, own, totals = self.code, self._thread_number, self._memory_for(value.element)
        for turn, step in enumerate((1, _JOINED_AT_ONCE)):
            totals.write(own, turn, value)
            code.barrier()
            span = self._per_row.at_most(step * _JOINED_AT_ONCE)
            first, stride = own - (self._member & (span - 1)) * self._spacing, self._spacing * step
            value = self._total(kind, totals, turn, first, first + span * self._spacing, stride)
        return value

    def _await_readers(self, stores: list[Store]) -> None:
        """The row's other threads may still have to read what its first one overwrites."""
        if not all(map(self._is_only_written, stores)):
            self.code.barrier()

    def finish_row(self, stores: list[Store], point: Point, part: Reg) -> None:
        self._await_readers(stores)
        self.code.either(self._leads, functools.partial(super().finish_row, stores, point, part))


class FewRowsNest(RowNest):
    """A product with a few rows. A thread sums for all of them, so the weight is read once. As in
    a BLAS, its sums are not compensated."""

    def compute_row(self, point: Point, part: Reg) -> None:
        code, kernel, count = self.code, self.kernel, self.count(self.kernel.few_rows)
        sums = {i: node.args[0] for i, node in enumerate(kernel.nodes) if node.op == "reduce"}
        numbers = [count.like(number) for number in range(kernel.most_rows)]
        rows = [point.inside(self.unravel(n.at_most(count - 1), kernel.few_rows)) for n in numbers]
        places, lanes = list(itertools.product(rows, sums)), 1 if kernel.reduced[-1] else self.lanes

        def visit(inside: Point, totals: list[Reg]) -> list[Reg]:
            self.evaluate(sums.values(), inside)  # all that the rows share
            terms = []
            for row in rows:
                self.evaluate(sums.values(), own := inside.inside(row.coordinates))
                terms += [own.values[term].spread(self.lanes) for term in sums.values()]
            if lanes < self.lanes:
                terms = [functools.reduce(Reg.__add__, code.lanes_of(term)) for term in terms]
            return [*map(Reg.__add__, totals, terms)]

        zeros = [self.identity(kernel.nodes[node], lanes) for _, node in places]
        totals = self.over_reduced(point, visit, zeros)
        totals = self._across_row("sum", [x for total in totals for x in code.lanes_of(total)])
        for i, (row, node) in enumerate(places):
            row.values[node] = code.vector(totals[i * lanes :][:lanes])
        stores, finish = list(kernel.stores), super(RowNest, self).finish_row
        self._await_readers(stores)
        for number, row in zip(numbers, rows, strict=True):
            code.either(
                self._leads & (number < count), functools.partial(finish, stores, row, part)
            )
