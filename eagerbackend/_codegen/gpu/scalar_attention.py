"""Flash attention in plain arithmetic, with tiles of scores in workgroup memory."""

import math
from collections.abc import Callable

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.attention import CHANNEL, KEY, MEMBER, QUERY, Attention
from eagerbackend._codegen.gpu.tiles import PADDING, ThreadGrid, Tile
from eagerbackend._codegen.loops import Point
from eagerbackend._codegen.mathlib import exponential
from eagerbackend._core.kernel import GPU_ATTENTION_TILE as _TILE

_THREADS = 64
_SUMS = _TILE * _TILE // _THREADS

_Rows = tuple[int, Point, int, Reg]  # an access, and the first of a tile's rows along a dimension


class _ScalarAttention(Attention):
    threads, workgroups_at_once = _THREADS, 4

    def _begin(self, group: Reg, thread: Reg) -> None:
        self._grid, size = ThreadGrid(self.code, thread, _THREADS, _TILE), _TILE * (_TILE + PADDING)
        self._zero, memory = self.code.const(0, "f32"), self.code.shared("f32", 3 * size)
        self._a, self._b, self._weights = (
            Tile(self.code, memory, i * size, (_TILE + PADDING, 1)) for i in range(3)
        )
        self.begin(group)

    def _fill(self, tile: Tile, rows: _Rows, channel: Reg | int) -> None:
        access, point, dim, first = rows
        with self._grid.elements() as (i, j):
            at = {dim: first + i, CHANNEL: j + channel}
            tile.write(i, j, self.read_element(access, point, at))

    def _dots(self, lefts: _Rows, rights: _Rows) -> list[Reg]:
        sums = [self._zero] * _SUMS
        with self.code.each(0, self.sizes[CHANNEL], _TILE, sums) as channel:
            self._fill(self._a.transposed, lefts, channel)
            self._fill(self._b.transposed, rights, channel)
            self.code.barrier()
            sums[:] = self._grid.multiply((self._a, self._b), _TILE, sums)
            self.code.barrier()
        return sums

    def _weighted(self, weights: Tile, rows: _Rows, sums: list[Reg]) -> list[Reg]:
        """`sums`, which have the slice's channels, plus the product of the weights and the rows."""
        result = []
        for tile in range(self.own_width):
            self._fill(self._b, rows, self.channel + tile * _TILE)
            self.code.barrier()
            own = sums[tile * _SUMS :][:_SUMS]
            result += self._grid.multiply((weights.transposed, self._b), _TILE, own)
            self.code.barrier()
        return result

    def _spill(self, tile: Tile, sums: list[Reg]) -> None:
        self._grid.spill(tile, self._grid.rows(), sums)

    def _store(self, access: int, sums: list[Reg]) -> None:
        for tile in range(self.own_width):
            self._spill(self._a, sums[tile * _SUMS :][:_SUMS])
            self.code.barrier()
            with self._grid.elements() as (i, j):
                at = {self.dim: self.first + i, CHANNEL: self.channel + j + tile * _TILE}
                self.write_element(access, at, self._a.read(i, j))
            self.code.barrier()


class AttentionForward(_ScalarAttention):
    """Two threads share each query's softmax, which is online."""

    def workgroup(self, group: Reg, thread: Reg) -> None:
        self._begin(group, thread)
        code, point, first, (query, key, value) = self.code, self.head, self.first, self.inputs
        row, half, weights = thread // 2, thread % 2, self._weights
        notes = Tile(code, code.shared("f32", 5 * _TILE), 0, (5, 1))
        columns = half * (_TILE // 2), (half + 1) * (_TILE // 2), 1
        state = [self._zero.like(-math.inf), *[self._zero] * (1 + _SUMS * self.own_width)]
        with code.each(*self.bounds, _TILE, state) as start:
            before, total, *sums = state
            self._spill(weights, self._dots((query, point, QUERY, first), (key, point, KEY, start)))
            code.barrier()
            with code.each(*columns, tops := [before]) as j:
                score = self.score(weights.read(row, j), point, first + row, start + j)
                weights.write(row, j, score)
                tops[0] = tops[0].at_least(score)
            notes.write(row, half, *tops)
            code.barrier()
            top = notes.read(row, 0).at_least(notes.read(row, 1))
            base = top.eq(-math.inf).pick(0.0, top)
            factor = exponential.exp_of_negative(before - base)
            notes.write(row, half + 2, factor)
            with code.each(*columns, totals := [total * factor]) as j:
                x = exponential.exp_of_negative(weights.read(row, j) - base)
                weights.write(row, j, *self.after_dropout(point, (first + row, start + j), x))
                totals[0] += x
            code.barrier()
            sums = self._by_row(sums, lambda i: notes.read(i, 2))
            state[:] = top, *totals, *self._weighted(weights, (value, point, KEY, start), sums)
        top, total, *sums = state
        notes.write(row, half, total)
        code.barrier()

        def whole(i: Reg) -> Reg:
            return notes.read(i, 0) + notes.read(i, 1)

        self.write_logsumexp(first + row, half.eq(0), top, whole(row))
        # A query that sees no key gives zeros, as in torch.
        sums = self._by_row(sums, lambda i: 1.0 / whole(i).eq(0.0).pick(1.0, whole(i)))
        self._store(self.outputs[0], sums)

    def _by_row(self, sums: list[Reg], factor: Callable[[Reg], Reg]) -> list[Reg]:
        factors, each = [*map(factor, self._grid.rows())], self._grid.each
        return [x * factors[i % _SUMS // each] for i, x in enumerate(sums)]


class AttentionBackward(_ScalarAttention):
    """One launch gives the gradient of the queries, and another those of the keys and values."""

    def workgroup(self, group: Reg, thread: Reg) -> None:
        self._begin(group, thread)
        (self._for_keys if self.dim == KEY else self._for_queries)(self.head, self.first)

    def _slopes(self, point: Point, first: Reg, start: Reg) -> None:
        """Leaves the weights of a tile, and in `_a` the gradient of its products."""
        query, key, value, grad, *_ = self.inputs
        self._spill(
            self._weights, self._dots((query, point, QUERY, first), (key, point, KEY, start))
        )
        self._spill(self._a, self._dots((grad, point, QUERY, first), (value, point, KEY, start)))
        self.code.barrier()
        with self._grid.elements() as (i, j):
            dots, pair = (self._weights.read(i, j), self._a.read(i, j)), (first + i, start + j)
            weight, slope = self.terms(*dots, point, pair, exponential.exp_of_negative)
            self._weights.write(i, j, weight)
            self._a.write(i, j, slope)

    def _for_queries(self, point: Point, first: Reg) -> None:
        sums = [self._zero] * (_SUMS * self.own_width)
        with self.code.each(*self.bounds, _TILE, sums) as start:
            self._slopes(point, first, start)
            sums[:] = self._weighted(self._a, (self.inputs[1], point, KEY, start), sums)
        self._store(self.outputs[0], sums)

    def _for_keys(self, head: Point, start: Reg) -> None:
        code, count = self.code, _SUMS * self.own_width
        with code.each(0, self.sizes[MEMBER], 1, sums := [self._zero] * (2 * count)) as member:
            point = head.inside({MEMBER: member})
            with code.each(*self.bounds, _TILE, sums) as first:
                self._slopes(point, first, start)
                query, grad = ((self.inputs[i], point, QUERY, first) for i in (0, 3))
                sums[:count] = self._weighted(self._a.transposed, query, sums[:count])
                sums[count:] = self._weighted(self._weights.transposed, grad, sums[count:])
        for access, own in zip(self.outputs, (sums[:count], sums[count:]), strict=True):
            self._store(access, own)
