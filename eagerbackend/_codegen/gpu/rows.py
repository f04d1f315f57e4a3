"""Reductions along memory: softmax, norms, a matrix times a vector.

A team of threads takes a row's elements in turn, so that their loads coalesce, and joins its totals
in workgroup memory. The schedule's fourth word is the size of a team.
"""

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu import tiles
from eagerbackend._codegen.gpu.loops import GpuLoopNest
from eagerbackend._codegen.gpu.tiles import Tile
from eagerbackend._codegen.loops import Point, combine
from eagerbackend._core.kernel import GPU_SMALL_TEAM, GPU_WORKGROUP, Store


class RowNest(GpuLoopNest):
    def workgroup(self, group: Reg, thread: Reg) -> None:
        """A team past the last row has no elements, but still has to come to each barrier."""
        self._place, self._team = thread, self.schedule[3]
        team, member = group * (thread.like(GPU_WORKGROUP) // self._team), thread % self._team
        team += thread // self._team
        exists = team < self.count(self.kept) * self.parts
        part, row = team % self.parts, exists.pick(team // self.parts, 0)
        first = exists.pick(part * self._team + member, self.count(self.reduced))
        self.share, self._leads = (first, self.parts * self._team), exists & member.eq(0)
        self.compute_row(Point(self.unravel(row, self.kept)), part)

    def across_lanes(self, kind: str, value: Reg) -> Reg:
        """In two rounds. Every member gets the same result, bit for bit."""
        memory = tiles.workgroup_memory(self.code, value.element, 2 * GPU_WORKGROUP)
        totals = Tile(memory, value.element, 0, (1, GPU_WORKGROUP))
        for turn, step in enumerate((1, GPU_SMALL_TEAM)):
            totals.write(self._place, turn, value)
            tiles.barrier(self.code)
            span = self._team.at_most(step * GPU_SMALL_TEAM)
            first = self._place - self._place % span

            def add(other: Reg, total: list[Reg], turn: int = turn) -> list[Reg]:
                return [combine(kind, total[0], totals.read(other, turn))]

            others = first + step, first + span, step
            (value,) = self.code.loop(others, add, [totals.read(first, turn)])
        return value

    def finish_row(self, stores: list[Store], point: Point, part: Reg) -> None:
        def finish() -> list[Reg]:
            super(RowNest, self).finish_row(stores, point, part)
            return []

        if not all(map(self._is_only_written, stores)):  # the others may still have to read it
            tiles.barrier(self.code)
        self.code.branch(self._leads, finish)
