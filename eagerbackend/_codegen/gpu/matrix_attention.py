"""Flash attention for halves on matrix units. Its scores never leave the registers.

A warp has 16 of the workgroup's own rows, which are queries or keys. Those of the other kind pass
through workgroup memory, a tile ahead of their use. See `attention` for the iteration space.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.attention import CHANNEL, KEY, MEMBER, QUERY, Attention
from eagerbackend._codegen.gpu.builders import PtxBuilder
from eagerbackend._codegen.gpu.matrix_units import BLOCK, CHUNK, WARP, HalfTile, Warp, place_of
from eagerbackend._codegen.loops import Point
from eagerbackend._codegen.mathlib import exponential
from eagerbackend._core.kernel import GPU_ATTENTION_TILE, Kernel

_PASSING = 64  # rows of a passing tile

Visit = Callable[[Point, Reg, list[HalfTile], list[Reg]], list[Reg]]


class _MatrixAttention(Attention):
    code: PtxBuilder

    def __init__(self, kernel: Kernel, code: PtxBuilder) -> None:
        super().__init__(kernel, code)
        self.threads, self.workgroups_at_once = self.tile_rows // BLOCK * WARP, 2
        self._channels = self.width * GPU_ATTENTION_TILE
        self._pitch = -(-self._channels // 64) * 64

    def _begin(self, group: Reg, thread: Reg, dim: int, accesses: Sequence[int]) -> None:
        """Starts to copy the workgroup's own rows of these operands."""
        self._head, self._first = self.place(group, dim)
        self._warp, self._dim = Warp(self.code, thread, self.dtype_of(accesses[0])), dim
        self._rows = [self._first + self._warp.number * BLOCK + self._warp.row + i for i in (0, 8)]
        self._own = [self._new_tile(self.tile_rows) for _ in accesses]
        for tile, access in zip(self._own, accesses, strict=True):
            self._copy(tile, self.tile_rows, access, self._head, dim, self._first)
        self._zeros = [self.code.const(0, "f32")] * (self._channels // 2)

    def _new_tile(self, rows: int) -> HalfTile:
        memory = self.code.shared("i16", rows * self._pitch)
        return HalfTile(memory, 0, self._pitch, has_depth_in_rows=False)

    def _copy(
        self, tile: HalfTile, rows: int, access: int, point: Point, dim: int, first: Reg
    ) -> None:
        thread, across = self._warp.thread, self._pitch // CHUNK
        row, channel = thread // across, thread % across * CHUNK
        for turn in range(0, rows, self.threads // across):
            exists = (first + row + turn < self.sizes[dim]) & (channel < self.sizes[CHANNEL])
            position = self.position(
                access, point.inside({dim: first + row + turn, CHANNEL: channel})
            )
            source = self.code.address(self.buffer_of(access), exists.pick(position, 0))
            self._warp.copy(tile, (row, channel, turn), source, exists)

    def _pass(
        self, accesses: Sequence[int], bounds: tuple[Reg, Reg], visit: Visit, carried: list[Reg]
    ) -> list[Reg]:
        """Visits tiles of two operands. Keys meet the queries of every member of their group."""
        code, rows, (begin, end) = self.code, _PASSING, bounds
        with code.briefly():
            dim, whole = QUERY + KEY - self._dim, self._new_tile(4 * rows)

        def tiles_of(stage: Reg) -> list[HalfTile]:
            return [whole._replace(start=(stage * 2 + i) * (rows * self._pitch)) for i in (0, 1)]

        with contextlib.ExitStack() as members:
            point = self._head
            if dim == QUERY:
                member = members.enter_context(code.each(0, self.sizes[MEMBER], 1, carried))
                point = point.inside({MEMBER: member})

            def copy(first: Reg, stage: Reg) -> None:
                for tile, access in zip(tiles_of(stage), accesses, strict=True):
                    self._copy(tile, rows, access, point, dim, first)
                self._warp.end_batch()

            copy(begin, stage := code.const(0, "i32"))
            with code.each(begin, end, rows, state := [stage, *carried]) as first:
                stage, *rest = state
                self._warp.wait(but=0)
                code.either(first + rows < end, lambda: copy(first + rows, stage ^ 1))
                state[:] = stage ^ 1, *visit(point, first, tiles_of(stage), rest)
            self._warp.wait(but=0)
            carried[:] = state[1:]
        return carried

    def _dots(self, own: HalfTile, other: HalfTile) -> list[Reg]:
        warp, blocks = self._warp, [self._zeros[:8]] * (_PASSING // BLOCK)
        for k in range(0, self._channels, BLOCK):
            left = warp.block(own, warp.number * BLOCK, 0, k, is_left=True)
            rights = (warp.block(other, 0, n * BLOCK, k, is_left=False) for n in range(len(blocks)))
            blocks = [warp.multiply(left, *pair) for pair in zip(rights, blocks, strict=True)]
        return [x for block in blocks for x in block]

    def _weighted(self, weights: list[Reg], other: HalfTile, sums: list[Reg]) -> list[Reg]:
        warp, other, sums = self._warp, other._replace(has_depth_in_rows=True), list(sums)
        for k in range(0, _PASSING, BLOCK):
            left = warp.rounded(weights[k // 2 :][:8])
            for n in range(0, len(sums), 8):
                right = warp.block(other, 0, 2 * n, k, is_left=False)
                sums[n : n + 8] = warp.multiply(left, right, sums[n : n + 8])
        return sums

    def _pair(self, first: Reg, number: int) -> tuple[Reg, Reg]:
        """The query and the key of one of a thread's scores."""
        row, column = place_of(number)
        own, other = self._rows[row // 8], first + self._warp.column + column
        return (own, other) if self._dim == QUERY else (other, own)

    def _exp(self, x: Reg) -> Reg:
        """It is within a few float32 units, and the weights are rounded to halves."""
        operands = [x * math.log2(math.e)]
        return self.code.assembly("ex2.approx.ftz.f32 $0, $1;", "=f,f", operands, ["f32"])[0]

    def _store(self, access: int, sums: list[Reg]) -> None:
        for number, pair in enumerate(self._warp.rounded(sums)):
            row, column = place_of(2 * number)
            at = {self._dim: self._rows[row // 8], CHANNEL: self._warp.column + column}
            position, buffer = self.position(access, self._head.inside(at)), self.buffer_of(access)
            self.code.either(
                self.is_inside(at), functools.partial(self.code.store, buffer, position, pair)
            )


class MatrixAttentionForward(_MatrixAttention):
    """Four threads share each query's softmax, which is online."""

    def workgroup(self, group: Reg, thread: Reg) -> None:
        self._begin(group, thread, QUERY, self.inputs[:1])
        lowest = self._zeros[0].like(-math.inf)
        bounds = self._first.like(0), self.key_limit(self._first)
        start = [lowest, lowest, *self._zeros[:2], *self._zeros]
        state = self._pass(self.inputs[1:], bounds, self._attend, start)
        factors, totals = [], [self._across_row(Reg.__add__, [total]) for total in state[2:4]]
        for row, top, total in zip(self._rows, state[:2], totals, strict=True):
            total = total.eq(0.0).pick(1.0, total)  # a query that sees no key gives zeros
            logsumexp = top.eq(-math.inf).pick(0.0, top) + exponential.log(total)
            place = {QUERY: self._warp.column.eq(0).pick(row, self.sizes[QUERY])}
            self.write_element(self.outputs[1], self._head, place, logsumexp)
            factors.append(1.0 / total)
        self._store(self.outputs[0], _by_row(state[4:], factors))

    def _across_row(self, join: Callable[[Reg, Reg], Reg], values: list[Reg]) -> Reg:
        value = functools.reduce(join, values)
        for flipped in (1, 2):
            value = join(value, self._warp.from_neighbour(value, flipped))
        return value

    def _attend(
        self, point: Point, first: Reg, tiles: list[HalfTile], state: list[Reg]
    ) -> list[Reg]:
        dots = enumerate(self._dots(self._own[0], tiles[0]))
        scores = [self.score(x, point, *self._pair(first, n)) for n, x in dots]
        larger = functools.partial(self.code.map, "arith.maxnumf")
        tops = [self._across_row(larger, [state[i], *_of_row(scores, i)]) for i in (0, 1)]
        bases = [top.eq(-math.inf).pick(0.0, top) for top in tops]
        factors = [self._exp(state[i] - bases[i]) for i in (0, 1)]
        weights = [self._exp(x - bases[n // 2 % 2]) for n, x in enumerate(scores)]
        totals = [sum(_of_row(weights, i), state[2 + i] * factors[i]) for i in (0, 1)]
        return [*tops, *totals, *self._weighted(weights, tiles[1], _by_row(state[4:], factors))]


class MatrixAttentionBackward(_MatrixAttention):
    """Output 0 is the gradient of the queries or the keys, and output 1 that of the values."""

    def workgroup(self, group: Reg, thread: Reg) -> None:
        query, key, value, grad, *_ = self.inputs
        if self.form == "keys":
            self._begin(group, thread, KEY, (key, value))
            others, bounds = (query, grad), (self.earliest_query(self._first), self.sizes[QUERY])
            passes = [[0, 1]] if self._channels <= 64 else [[0], [1]]  # as the registers allow
        else:
            self._begin(group, thread, QUERY, (query, grad))
            others, bounds = (key, value), (self._first.like(0), self.key_limit(self._first))
            passes = [[0]]
        for outputs in passes:
            add = functools.partial(self._add, outputs)
            sums = self._pass(others, bounds, add, self._zeros * len(outputs))
            for output, own in self._shares(outputs, sums):
                self._store(self.outputs[output], own)

    def _shares(self, outputs: list[int], sums: list[Reg]) -> list[tuple[int, list[Reg]]]:
        count = len(self._zeros)
        return [(output, sums[i * count :][:count]) for i, output in enumerate(outputs)]

    def _add(
        self, outputs: list[int], point: Point, first: Reg, tiles: list[HalfTile], sums: list[Reg]
    ) -> list[Reg]:
        products = self._dots(self._own[0], tiles[0])
        pulls = self._dots(self._own[1], tiles[1]) if 0 in outputs else products
        terms = [
            self.terms(product, pull, point, self._pair(first, n), self._exp)
            for n, (product, pull) in enumerate(zip(products, pulls, strict=True))
        ]
        factors = [slope for _, slope in terms], [weight for weight, _ in terms]
        shares = self._shares(outputs, sums)
        return [x for i, own in shares for x in self._weighted(factors[i], tiles[i], own)]


def _of_row(values: list[Reg], row: int) -> list[Reg]:
    return [x for n, x in enumerate(values) if n // 2 % 2 == row]


def _by_row(sums: list[Reg], factors: list[Reg]) -> list[Reg]:
    return [x * factors[n // 2 % 2] for n, x in enumerate(sums)]
