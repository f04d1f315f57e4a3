"""Reductions: softmax, norms, column sums, a matrix times a vector.

A row's threads take its elements in turn, and join their totals in workgroup memory. Their number
is the schedule's third word, a power of two. Its members are neighbours if the row lies along
memory. Otherwise neighbours take neighbouring rows. Either way their loads coalesce.
"""

import functools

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
        at_once, rows = thread.like(self.threads) // self._per_row, self.steps(self.kept)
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
        self.compute_row(Point(self.step_at(exists.pick(row, 0), self.kept)), part)

    def across_lanes(self, kind: str, value: Reg) -> Reg:
        lanes = self.code.lanes_of(value)
        if self.kernel.reduced[-1]:
            lanes = [functools.reduce(functools.partial(combine, kind), lanes)]
        return self.code.vector([self._across_row(kind, lane) for lane in lanes])

    def _across_row(self, kind: str, value: Reg) -> Reg:
        """In two rounds, each with memory of its own, which the other's barrier frees again. Every
        member gets the same result, bit for bit."""
        code, own = self.code, self._thread_number
        if value.element not in self._totals:
            memory = code.shared(value.element, 2 * self.threads)
            self._totals[value.element] = Tile(code, memory, 0, (1, self.threads))
        totals = self._totals[value.element]
        for turn, step in enumerate((1, _JOINED_AT_ONCE)):
            totals.write(own, turn, value)
            code.barrier()
            span = self._per_row.at_most(step * _JOINED_AT_ONCE)
            first, stride = own - (self._member & (span - 1)) * self._spacing, self._spacing * step
            others = first + stride, first + span * self._spacing, stride
            with code.each(*others, total := [totals.read(first, turn)]) as other:
                total[0] = combine(kind, total[0], totals.read(other, turn))
            (value,) = total
        return value

    def finish_row(self, stores: list[Store], point: Point, part: Reg) -> None:
        if not all(map(self._is_only_written, stores)):  # the others may still have to read it
            self.code.barrier()
        self.code.either(self._leads, functools.partial(super().finish_row, stores, point, part))
