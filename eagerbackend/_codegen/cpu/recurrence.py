"""All steps of a recurrent layer in one kernel, over (time, sample, hidden unit).

The schedule starts: the samples in a block, and the slices of the hidden units. A thread takes a
slice of a block through all times, so its part of the weight stays in its cache. A slice needs all
others of the time before. A thread takes any that no other has claimed before it waits, so the
kernel ends however few threads turn up.
"""

import functools
from collections.abc import Callable, Sequence

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.loops import CpuLoopNest
from eagerbackend._codegen.cpu.pointers import POINTER, CpuBuilder, Matrix, Pointer, outlined
from eagerbackend._codegen.cpu.tiles import fma
from eagerbackend._codegen.loops import Point
from eagerbackend._codegen.mathlib import exponential, special
from eagerbackend._core import recurrent_cells as cells
from eagerbackend._core.contraction import has_many_vectors
from eagerbackend._core.kernel import Kernel

_TIME, _SAMPLE, _UNIT = range(3)
_ACQUIRE = 4  # among LLVM's atomic orderings
_DEPTH = 128  # so much of a panel stays in the first cache, for all rows
_FUNCTIONS = cells.Functions(lambda x: 1 / (1 + exponential.exp(-x)), special.tanh, Reg.pick)


class _Place:
    """Some hidden units of a sample. An operand's gates or slopes lie one after another."""

    def __init__(self, row: Reg, unit: Reg, units: Reg, lanes: int) -> None:
        self._row, self._unit, self._units, self._lanes = row, unit, units, lanes

    def _at(self, matrix: Matrix, part: int) -> Pointer:
        return matrix.at(self._row, self._unit + self._units * part)

    def read(self, matrix: Matrix, count: int = 1) -> list[Reg]:
        left = self._units - self._unit
        return [self._at(matrix, i).read_up_to(self._lanes, left) for i in range(count)]

    def write(self, matrix: Matrix, *values: Reg) -> None:
        for i, value in enumerate(values):
            self._at(matrix, i).write_up_to(value, self._units - self._unit)

    def prefetch(self, matrix: Matrix, count: int) -> None:
        for i in range(count):
            self._at(matrix, i).prefetch(level=2)


class _Recurrence(CpuLoopNest):
    """The node's arguments are the packed weight, the counters, the carry, two or three more, and
    for packed sequences, where each time's rows start and stop. It writes the counters, the carry,
    and one or two results."""

    _gates: int  # in a panel

    def __init__(self, kernel: Kernel, code: CpuBuilder) -> None:
        super().__init__(kernel, code)
        assert kernel.contraction is not None
        self._work, self._kind = kernel.contraction.dtype, kernel.contraction.attr.form
        loads = [kernel.nodes[node].attr for node in kernel.contraction.args]
        self._weight, self._counters, self._carry, *self._inputs = loads
        self._bounds = self._inputs[-2:] if kernel.contraction.attr.is_packed else []
        self._inputs = self._inputs[: len(self._inputs) - len(self._bounds)]
        self._outputs = [store.access for store in kernel.stores[2:]]
        self.lanes = code.lanes_of(self._work)

    def _factor(self, before: Reg, goes_on: Reg) -> tuple[Matrix, Reg]:
        """What the weight multiplies, and how much of it there is, for samples that go on from the
        time `before`, or that start."""
        raise NotImplementedError

    def _prefetch(self, time: Reg, place: _Place) -> None:
        raise NotImplementedError

    def _finish(self, time: Reg, place: _Place, sums: list[Reg], factor: Matrix) -> None:
        raise NotImplementedError

    def _at(self, access: int, time: Reg | None = None) -> Matrix:
        point = Point({} if time is None else {_TIME: time})
        return self.matrix(access, point, _SAMPLE, _UNIT)._replace(column_stride=1)

    def _time(self, step: Reg) -> tuple[Reg, Reg]:
        """The coordinate of a step in the sequences, and its number of samples."""
        if not self._bounds:
            return step, self.sizes[_SAMPLE]
        start, stop = (self._at(bound, step).start.read() for bound in self._bounds)
        return start, stop - start

    def write(self) -> str:
        self.read_parameters()
        code, (height, slices) = self.code, self.schedule[:2]
        with code.each(*self.share()) as unit:
            block, own = unit // slices, unit % slices

            counters = self._at(self._counters).start + block * slices * (2 * cells.COUNTER_PITCH)
            self._in_step(counters, own, functools.partial(self._step_of, block * height))
        return code.text()

    def _in_step(self, counters: Pointer, own: Reg, compute: Callable[[Reg, Reg], None]) -> None:
        """The first counter has the slices done. Then each slice has the times claimed."""
        code, slices = self.code, self.schedule[1]
        is_shared, yes = slices > 1, code.const(True, "i1")
        (done,) = code.branch(is_shared, lambda: [_acquire(counters)], lambda: [code.count(0)])
        with code.each(done // slices, self.sizes[_TIME]) as time:
            with code.each(own, own + slices) as turn:
                part = turn % slices
                claims = counters + (part + 1) * cells.COUNTER_PITCH

                def take() -> None:
                    compute(time, part)
                    code.either(is_shared, lambda: _atomic("add", counters, time.like(1)))

                (is_mine,) = code.branch(is_shared, lambda: [_claim(claims, time)], lambda: [yes])
                code.either(is_mine, take)
            code.either(is_shared, lambda: _wait(counters, (time + 1) * slices))

    def _step_of(self, top: Reg, step: Reg, part: Reg) -> None:
        (time, samples), (before, earlier) = self._time(step), self._time((step - 1).at_least(0))
        bottom = (top + self.schedule[0]).at_most(samples)
        middle = (step > 0).pick(earlier, 0).at_least(top).at_most(bottom)
        with self.code.each(top.like(0), 2) as turn:
            goes_on = turn.eq(0)
            start, stop = goes_on.pick(top, middle), goes_on.pick(middle, bottom)
            factor = self._factor(before, goes_on)
            self.code.either(
                start < stop, lambda: self._slice(start, stop - start, time, part, *factor)
            )

    def _slice(self, top: Reg, rows: Reg, time: Reg, part: Reg, factor: Matrix, depth: Reg) -> None:
        code, lanes, units, slices = self.code, self.lanes, self.sizes[_UNIT], self.schedule[1]
        span = cells.vectors_a_gate(self._gates) * lanes
        width, panels = span * self._gates, (units + (span - 1)) // span
        sums = Matrix(code.tile(self._work, cells.MOST_ROWS * width), width)

        def each_place(first: Reg, visit: Callable[[_Place, Pointer], None]) -> None:
            count = (units - first).at_most(span)
            with code.each(0, rows) as row, code.each(0, count, lanes) as column:
                visit(_Place(top + row, first + column, units, lanes), sums.at(row, column))

        def finish(place: _Place, own: Pointer) -> None:
            totals = [(own + gate * span).read(lanes) for gate in range(self._gates)]
            self._finish(time, place, totals, factor)

        with code.each(panels * part // slices, panels * (part + 1) // slices) as panel:
            each_place(panel * span, lambda place, _: self._prefetch(time, place))
            weight = self._at(self._weight).start + panel * depth * width
            _times_panel(factor.from_(top), weight, sums, rows, depth)
            each_place(panel * span, finish)


class _Forward(_Recurrence):
    """It reads the input's shares, the first hidden state and perhaps a bias. It writes the hidden
    states, and perhaps the slopes of each time followed by the state before it."""

    def __init__(self, kernel: Kernel, code: CpuBuilder) -> None:
        super().__init__(kernel, code)
        self._gates = cells.GATES[self._kind]

    def _factor(self, before: Reg, goes_on: Reg) -> tuple[Matrix, Reg]:
        last, first = self._at(self._outputs[0], before), self._at(self._inputs[1])
        choice = goes_on, last.start.address, first.start.address
        start = Pointer(self.code.op("llvm.select", choice, POINTER), self._work)
        return last._replace(start=start), self.sizes[_UNIT]

    def _prefetch(self, time: Reg, place: _Place) -> None:
        place.prefetch(self._at(self._inputs[0], time), self._gates)
        place.prefetch(self._at(self._outputs[0], time), 1)
        for memo in self._outputs[1:]:
            place.prefetch(self._at(memo, time), cells.SLOPES[self._kind] + 1)

    def _finish(self, time: Reg, place: _Place, sums: list[Reg], factor: Matrix) -> None:
        for bias in self._inputs[2:]:
            sums = [*map(Reg.__add__, sums, place.read(self._at(bias), self._gates))]
        shares = place.read(self._at(self._inputs[0], time), self._gates)
        (before,), (carry,) = place.read(factor), place.read(self._at(self._carry))
        hidden, passed, slopes = cells.step(self._kind, _FUNCTIONS, shares, sums, before, carry)
        place.write(self._at(self._outputs[0], time), hidden)
        if passed is not carry:
            place.write(self._at(self._carry), passed)
        for memo in self._outputs[1:]:
            place.write(self._at(memo, time), *slopes(), before)


class _Backward(_Recurrence):
    """It reads the states' gradients and the slopes. It writes the gradients of the hidden state's
    shares, and those of the input's if they differ. Its times run against the layer's."""

    _gates = 1

    def _factor(self, before: Reg, goes_on: Reg) -> tuple[Matrix, Reg]:
        depth = goes_on.pick(self.sizes[_UNIT] * cells.GATES[self._kind], 0)
        return self._at(self._outputs[0], before), depth

    def _prefetch(self, time: Reg, place: _Place) -> None:
        place.prefetch(self._at(self._inputs[0], time), 1)
        place.prefetch(self._at(self._inputs[1], time), cells.SLOPES[self._kind])
        for output in self._outputs:
            place.prefetch(self._at(output, time), cells.GATES[self._kind])

    def _finish(self, time: Reg, place: _Place, sums: list[Reg], factor: Matrix) -> None:
        (grad,) = place.read(self._at(self._inputs[0], time))
        slopes = place.read(self._at(self._inputs[1], time), cells.SLOPES[self._kind])
        (carry,) = place.read(self._at(self._carry))
        *shares, passed = cells.step_back(self._kind, _FUNCTIONS, grad + sums[0], carry, slopes)
        for output, gates in zip(self._outputs, shares, strict=False):
            place.write(self._at(output, time), *gates)
        if passed is not carry:
            place.write(self._at(self._carry), passed)


def recurrence_nest(kernel: Kernel, code: CpuBuilder) -> CpuLoopNest:
    assert kernel.contraction is not None
    return (_Backward if kernel.contraction.attr.is_backward else _Forward)(kernel, code)


def _acquire(counter: Pointer) -> Reg:
    props = f"alignment = 8 : i64, ordering = {_ACQUIRE} : i64"
    return counter.code.op("llvm.load", [counter.address], "i64", 1, props)


def _atomic(kind: str, counter: Pointer, value: Reg) -> Reg:
    text = f"llvm.atomicrmw {kind} {counter.address.name}, {value.name} acq_rel : {POINTER}, i64"
    return counter.code.define(text, "i64")


def _claim(claims: Pointer, time: Reg) -> Reg:
    is_free = _acquire(claims) <= time
    return time.code.branch(
        is_free, lambda: [_atomic("max", claims, time + 1) <= time], lambda: [is_free]
    )[0]


def _wait(counter: Pointer, target: Reg) -> None:
    code = counter.code

    def look_again(_: Reg) -> list[Reg]:
        if not (code.is_reference or code.target.is_arm):  # ARM's `yield` does nothing
            code.line('llvm.call_intrinsic "llvm.x86.sse2.pause"() : () -> ()')
        return [_acquire(counter)]

    code.repeat(lambda seen: seen < target, look_again, _acquire(counter))


@outlined
def _times_panel(a: Matrix, panel: Pointer, c: Matrix, rows: Reg, depth: Reg) -> None:
    """`c` becomes ``a @ panel``. A batch has few rows, so each count of them has its own tile."""
    code, width = panel.code, c.row_stride
    assert isinstance(width, int)
    lanes = code.lanes_of(panel.dtype)
    vectors = width // lanes
    most = 6 if has_many_vectors(code.target) else 12 // vectors

    def tile(row: Reg, first: Reg, height: int) -> None:
        starts = [a.at(row + i) for i in range(height)]
        sums = [code.const(0, panel.dtype, lanes)] * (height * vectors)
        with code.each(first, (first + _DEPTH).at_most(depth), 1, sums) as k:
            lefts = [(start + k).read().spread(lanes) for start in starts]
            rights = [(panel + (k * width + j * lanes)).read(lanes) for j in range(vectors)]
            pairs = [(i, j) for i in range(height) for j in range(vectors)]
            for i, j in sorted(pairs, key=lambda pair: pair[height < vectors]):
                sums[i * vectors + j] = fma(lefts[i], rights[j], sums[i * vectors + j])
        places = [c.at(row + i, j * lanes) for i, j in pairs]

        def added() -> Sequence[Reg]:
            return [x + place.read(lanes) for place, x in zip(places, sums, strict=True)]

        for place, x in zip(places, code.branch(first > 0, added, lambda: sums), strict=True):
            place.write(x)

    def fitting(row: Reg, first: Reg, count: Reg, height: int) -> None:
        own = functools.partial(tile, row, first, height)
        lower = functools.partial(fitting, row, first, count, height - 1)
        return own() if height == 1 else code.either(count >= height, own, lower)

    tiles = (rows + (most - 1)) // most
    height, taller = rows // tiles, rows % tiles
    with code.each(0, depth.at_least(1), _DEPTH) as first, code.each(0, tiles) as n:
        fitting(n * height + n.at_most(taller), first, height + (n < taller).to("i64"), most)
