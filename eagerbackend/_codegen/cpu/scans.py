"""Running totals. Floats are taken one by one, so that they round and overflow as in torch. A sum
of exponentials cannot overflow, and is too slow to take so."""

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.loops import CpuLoopNest
from eagerbackend._codegen.loops import Point, Visit, combine
from eagerbackend._codegen.mathlib.floats import is_finite
from eagerbackend._core.kernel import identity_of


class ScanNest(CpuLoopNest):
    """Each pass over a row carries the totals so far of all its scans."""

    def over_reduced(self, point: Point, visit: Visit, carried: list[Reg]) -> list[Reg]:
        scans = {i: node for i, node in enumerate(self.kernel.nodes) if node.op == "scan"}
        count, lanes = len(carried), 1 if self.kernel.reduced[-1] else self.lanes
        starts = [self.identity(node, lanes) for node in scans.values()]

        def with_totals(inside: Point, carried: list[Reg]) -> list[Reg]:
            self._totals = dict(zip(scans, carried[count:], strict=True))
            return [*visit(inside, carried[:count]), *self._totals.values()]

        return super().over_reduced(point, with_totals, carried + starts)[:count]

    def compute(self, position: int, point: Point) -> Reg:
        node = self.kernel.nodes[position]
        if node.op != "scan":
            return super().compute(position, point)
        total, terms = self._totals[position], point.values[node.args[0]].spread(self.lanes)
        if self.kernel.reduced[-1]:
            is_serial = terms.is_float and node.attr != "logsum"
            along = self._one_by_one if is_serial else self._by_doubling
            running, self._totals[position] = along(node.attr, total, terms, point)
        else:
            running = self._totals[position] = self._joined(node.attr, total, terms)
        return running

    def _one_by_one(self, kind: str, total: Reg, terms: Reg, point: Point) -> tuple[Reg, Reg]:
        lanes = self.code.spilled(terms.element, self.lanes)
        lanes.write(terms)
        with self.code.each(0, self.lanes_that_exist(point), 1, so_far := [total]) as lane:
            (lanes + lane).write(new := self._joined(kind, so_far[0], (lanes + lane).read()))
            so_far[0] = new
        return lanes.read(self.lanes), so_far[0]

    def _by_doubling(self, kind: str, total: Reg, terms: Reg, point: Point) -> tuple[Reg, Reg]:
        nothing, lanes = terms.like(identity_of(kind, terms.element)), self.lanes
        terms = self.masked(terms, nothing, point)
        for gap in (1 << power for power in range(lanes.bit_length() - 1)):
            earlier = nothing.shuffle(terms, range(lanes - gap, 2 * lanes - gap))
            terms = self._joined(kind, earlier, terms)
        running = self._joined(kind, total, terms)
        return running, self.code.lane(running, lanes - 1)

    def _joined(self, kind: str, total: Reg, term: Reg) -> Reg:
        if kind != "logsum":
            return combine(kind, total, term)
        top, element = combine("max", total, term), term.element
        ratio = self.apply("math.exp", [-abs(total - term)], element)
        return is_finite(top).pick(top + self.apply("math.log1p", [ratio], element), top)
