"""Flash attention: tiles of scores that never leave workgroup memory.

The box is (batch, head of the keys, head within its group, query, key, channel). The node's `attr`
says whose tiles the workgroups take, whether it is causal and has a mask, and how many tiles of
channels there are. Causal attention skips the blocks of keys that torch skips.
"""

import math
from collections.abc import Callable

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu import tiles
from eagerbackend._codegen.gpu.loops import GpuLoopNest
from eagerbackend._codegen.gpu.tiles import Team, Tile
from eagerbackend._codegen.loops import Point
from eagerbackend._codegen.mathlib import ROUTINES, exponential
from eagerbackend._core.dtypes import HALVES
from eagerbackend._core.kernel import GPU_ATTENTION_TILE as _TILE
from eagerbackend._core.kernel import GPU_WORKGROUP, TORCH_KEY_BLOCK, Kernel, Target

_BATCH, _HEAD, _MEMBER, _QUERY, _KEY, _CHANNEL = range(6)
_SUMS = _TILE * _TILE // GPU_WORKGROUP

_Rows = tuple[int, Point, int, Reg]  # an access, and the first of a tile's rows along a dimension


class _Attention(GpuLoopNest):
    """The node's arguments are as on the CPU."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert kernel.contraction is not None
        self._form, self._is_causal, has_mask, self._width = kernel.contraction.attr
        self._scale_node, *loads = kernel.contraction.args
        self._inputs = [kernel.nodes[node].attr for node in loads]
        self._mask = self._inputs.pop() if has_mask else None
        self._outputs = [store.access for store in kernel.stores]

    def _begin(self, group: Reg, thread: Reg, dim: int) -> tuple[Point, Reg]:
        """The workgroup's head, and the first of its rows along `dim`."""
        self._team, self._zero = Team(thread), self.code.const(0, "f32")
        self.evaluate([self._scale_node], top := Point())
        self._scale, size = top.values[self._scale_node], _TILE * (_TILE + 1)
        memory = tiles.workgroup_memory(self.code, "f32", 3 * size)
        self._a, self._b, self._weights = (
            Tile(memory, "f32", i * size, (_TILE + 1, 1)) for i in range(3)
        )
        down = (self.sizes[dim] + (_TILE - 1)) // _TILE
        heads = self.unravel(group // down, range(_MEMBER + (dim == _QUERY)))
        return Point(dict.fromkeys(range(6), group.like(0)) | heads), group % down * _TILE

    def _where_inside(
        self, coordinates: dict[int, Reg], then: Callable[[], list[Reg]], *rest: Reg
    ) -> list[Reg]:
        first, *others = (at < self.sizes[dim] for dim, at in coordinates.items())
        return self.code.branch(first & others[0] if others else first, then, lambda: rest)

    def _read(self, access: int, point: Point, coordinates: dict[int, Reg]) -> Reg:
        """Zero outside the operand."""
        dtype = self.kernel.buffers[self.kernel.accesses[access].buffer]

        def read() -> list[Reg]:
            value = self.load(*self.locate(access, point.inside(coordinates), None))
            return [ROUTINES[f"widen_{dtype}"](value) if dtype in HALVES else value]

        return self._where_inside(coordinates, read, self._zero)[0]

    def _write(self, access: int, point: Point, coordinates: dict[int, Reg], value: Reg) -> None:
        dtype = self.kernel.buffers[self.kernel.accesses[access].buffer]

        def write() -> list[Reg]:
            rounded = ROUTINES[f"round_to_{dtype}"](value) if dtype in HALVES else value
            self.store(*self.locate(access, point.inside(coordinates), None), rounded)
            return []

        self._where_inside(coordinates, write)

    def _fill(self, tile: Tile, rows: _Rows, channel: Reg | int) -> None:
        access, point, dim, first = rows

        def one(i: Reg, j: Reg) -> None:
            tile.write(i, j, self._read(access, point, {dim: first + i, _CHANNEL: j + channel}))

        self._team.over(_TILE, _TILE, one)

    def _dots(self, lefts: _Rows, rights: _Rows) -> list[Reg]:
        def add(channel: Reg, sums: list[Reg]) -> list[Reg]:
            self._fill(self._a, lefts, channel)
            self._fill(self._b, rights, channel)
            tiles.barrier(self.code)
            sums = self._team.multiply((self._a, self._b.transposed), (_TILE,) * 3, sums)
            tiles.barrier(self.code)
            return sums

        return self.code.loop((0, self.sizes[_CHANNEL], _TILE), add, [self._zero] * _SUMS)

    def _weighted(self, weights: Tile, rows: _Rows, sums: list[Reg]) -> list[Reg]:
        """`sums`, which have all channels, plus the product of the weights and the rows."""
        result = []
        for tile in range(self._width):
            self._fill(self._b, rows, tile * _TILE)
            tiles.barrier(self.code)
            own = sums[tile * _SUMS :][:_SUMS]
            result += self._team.multiply((weights, self._b), (_TILE,) * 3, own)
            tiles.barrier(self.code)
        return result

    def _spill(self, tile: Tile, sums: list[Reg]) -> None:
        self._team.spill(tile, _TILE, sums)

    def _store(self, rows: _Rows, sums: list[Reg]) -> None:
        access, point, dim, first = rows
        for tile in range(self._width):

            def one(i: Reg, j: Reg, channel: int = tile * _TILE) -> None:
                at = {dim: first + i, _CHANNEL: j + channel}
                self._write(access, point, at, self._a.read(i, j))

            self._spill(self._a, sums[tile * _SUMS :][:_SUMS])
            tiles.barrier(self.code)
            self._team.over(_TILE, _TILE, one)
            tiles.barrier(self.code)

    def _score(self, product: Reg, point: Point, query: Reg, key: Reg) -> Reg:
        score = product * self._scale
        if self._mask is not None:
            score += self._read(self._mask, point, {_QUERY: query, _KEY: key})
        counts = (
            (key < self.sizes[_KEY]) & (key <= query) if self._is_causal else key < self.sizes[_KEY]
        )
        return counts.pick(score, -math.inf)

    def _key_limit(self, query: Reg) -> Reg:
        keys = self.sizes[_KEY]
        return ((query | (TORCH_KEY_BLOCK - 1)) + 1).at_most(keys) if self._is_causal else keys


class AttentionForward(_Attention):
    """Two threads share each query's softmax, which is online."""

    def workgroup(self, group: Reg, thread: Reg) -> None:
        code, (point, first) = self.code, self._begin(group, thread, _QUERY)
        query, key, value = self._inputs
        row, half, weights = thread // 2, thread % 2, self._weights
        notes = Tile(tiles.workgroup_memory(code, "f32", 5 * _TILE), "f32", 0, (5, 1))
        columns = half * (_TILE // 2), (half + 1) * (_TILE // 2), 1

        def attend(start: Reg, carried: list[Reg]) -> list[Reg]:
            before, total, *sums = carried
            self._spill(
                weights, self._dots((query, point, _QUERY, first), (key, point, _KEY, start))
            )
            tiles.barrier(code)

            def find_top(j: Reg, top: list[Reg]) -> list[Reg]:
                weights.write(
                    row, j, x := self._score(weights.read(row, j), point, first + row, start + j)
                )
                return [top[0].at_least(x)]

            def grow(j: Reg, total: list[Reg]) -> list[Reg]:
                weights.write(row, j, x := exponential.exp_of_negative(weights.read(row, j) - base))
                return [total[0] + x]

            notes.write(row, half, *code.loop(columns, find_top, [before]))
            tiles.barrier(code)
            top = notes.read(row, 0).at_least(notes.read(row, 1))
            base = top.eq(-math.inf).pick(0.0, top)
            factor = exponential.exp_of_negative(before - base)
            notes.write(row, half + 2, factor)
            (total,) = code.loop(columns, grow, [total * factor])
            tiles.barrier(code)
            sums = self._by_row(sums, lambda i: notes.read(i, 2))
            return [top, total, *self._weighted(weights, (value, point, _KEY, start), sums)]

        start = [self._zero.like(-math.inf), *[self._zero] * (1 + _SUMS * self._width)]
        top, total, *sums = code.loop((0, self._key_limit(first), _TILE), attend, start)
        notes.write(row, half, total)
        tiles.barrier(code)

        def whole(i: Reg) -> Reg:
            """A query that sees no key gives zeros, as in torch."""
            both = notes.read(i, 0) + notes.read(i, 1)
            return both.eq(0.0).pick(1.0, both)

        logsumexp = top.eq(-math.inf).pick(0.0, top) + exponential.log(whole(row))
        place = {_QUERY: half.eq(0).pick(first + row, self.sizes[_QUERY])}
        self._write(self._outputs[1], point, place, logsumexp)
        sums = self._by_row(sums, lambda i: 1.0 / whole(i))
        self._store((self._outputs[0], point, _QUERY, first), sums)

    def _by_row(self, sums: list[Reg], factor: Callable[[Reg], Reg]) -> list[Reg]:
        factors, each = [*map(factor, self._team.rows(_TILE))], _TILE // tiles.SIDE
        return [x * factors[i % _SUMS // each] for i, x in enumerate(sums)]


class AttentionBackward(_Attention):
    """One launch gives the gradient of the queries, and another those of the keys and values."""

    def workgroup(self, group: Reg, thread: Reg) -> None:
        if self._form == "keys":
            self._for_keys(*self._begin(group, thread, _KEY))
        else:
            self._for_queries(*self._begin(group, thread, _QUERY))

    def _slopes(self, point: Point, first: Reg, start: Reg) -> None:
        """Leaves the weights of a tile, and in `_a` the gradient of its products."""
        query, key, value, grad, logsumexp, level = self._inputs
        self._spill(
            self._weights, self._dots((query, point, _QUERY, first), (key, point, _KEY, start))
        )
        self._spill(self._a, self._dots((grad, point, _QUERY, first), (value, point, _KEY, start)))
        tiles.barrier(self.code)

        def one(i: Reg, j: Reg) -> None:
            base, mean = (self._read(x, point, {_QUERY: first + i}) for x in (logsumexp, level))
            score = self._score(self._weights.read(i, j), point, first + i, start + j)
            weight = score.eq(-math.inf).pick(0.0, exponential.exp_of_negative(score - base))
            slope = weight * (self._a.read(i, j) - mean) * self._scale
            exists = (first + i < self.sizes[_QUERY]) & (start + j < self.sizes[_KEY])
            self._weights.write(i, j, exists.pick(weight, 0.0))
            self._a.write(i, j, exists.pick(slope, 0.0))

        self._team.over(_TILE, _TILE, one)

    def _for_queries(self, point: Point, first: Reg) -> None:
        def add(start: Reg, sums: list[Reg]) -> list[Reg]:
            self._slopes(point, first, start)
            return self._weighted(self._a, (self._inputs[1], point, _KEY, start), sums)

        zeros = [self._zero] * (_SUMS * self._width)
        sums = self.code.loop((0, self._key_limit(first), _TILE), add, zeros)
        self._store((self._outputs[0], point, _QUERY, first), sums)

    def _for_keys(self, head: Point, start: Reg) -> None:
        count = _SUMS * self._width
        earliest = start & -TORCH_KEY_BLOCK if self._is_causal else start.like(0)

        def add_member(member: Reg, sums: list[Reg]) -> list[Reg]:
            point = head.inside({_MEMBER: member})

            def add(first: Reg, sums: list[Reg]) -> list[Reg]:
                self._slopes(point, first, start)
                query, grad = ((self._inputs[i], point, _QUERY, first) for i in (0, 3))
                to_key = self._weighted(self._a.transposed, query, sums[:count])
                return to_key + self._weighted(self._weights.transposed, grad, sums[count:])

            return self.code.loop((earliest, self.sizes[_QUERY], _TILE), add, sums)

        sums = self.code.loop((0, self.sizes[_MEMBER], 1), add_member, [self._zero] * (2 * count))
        for access, own in zip(self._outputs, (sums[:count], sums[count:]), strict=True):
            self._store((access, head, _KEY, start), own)
