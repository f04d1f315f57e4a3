"""Attention, block by block, with no matrix of all scores.

The iteration space is (batch, head of the keys, head within its group, query, key, channel).

Torch's causal attention multiplies by zero up to the end of a large block of keys, so NaN and
infinity spread that far. These kernels skip those keys only where all is finite.
"""

import math
import operator
from collections.abc import Callable

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu import tiles
from eagerbackend._codegen.cpu.loops import CpuLoopNest
from eagerbackend._codegen.cpu.packing import pack
from eagerbackend._codegen.cpu.pointers import CpuBuilder, Matrix
from eagerbackend._codegen.cpu.tiles import Panels
from eagerbackend._codegen.loops import Point
from eagerbackend._codegen.mathlib import exponential
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import MOST_CHANNELS, MOST_QUERIES, TORCH_KEY_BLOCK, Kernel

_BATCH, _HEAD, _MEMBER, _QUERY, _KEY, _CHANNEL = range(6)
_Scorer = Callable[[Reg, Reg], tuple[Reg, Reg]]


class _Attention(CpuLoopNest):
    """The node's arguments are the scale, the query, key and value, perhaps others, and the mask
    if there is one."""

    def __init__(self, kernel: Kernel, code: CpuBuilder) -> None:
        super().__init__(kernel, code)
        assert kernel.contraction is not None
        self._work, (self._form, self._is_causal, has_mask, *_) = kernel.contraction[1::2]
        self._scale_node, *loads = kernel.contraction.args
        self._inputs = [kernel.nodes[node].attr for node in loads]
        self._mask = self._inputs.pop() if has_mask else None
        self._outputs = [store.access for store in kernel.stores]
        self.lanes = code.lanes_of(self._work)

    def write(self) -> str:
        self.read_parameters()
        self.evaluate([self._scale_node], top := Point())
        self._scale = top.values[self._scale_node]
        self._queries, self._keys, self._channels = self.sizes[_QUERY:]
        self._pitch = (self._channels + 15) // 16 * 16 + tiles.SPARE_COLUMNS
        with self.code.each(*self.share()) as unit:
            self._unit(unit)
        return self.code.text()

    def _unit(self, unit: Reg) -> None:
        raise NotImplementedError

    def _rows(self, access: int, point: Point, dim: int) -> Matrix:
        return self.matrix(access, point, dim, _CHANNEL)

    def _scratch(self, rows: int, columns: int | None = None) -> Matrix:
        """By default it has a column for each channel."""
        pitch = (columns or MOST_CHANNELS) + tiles.SPARE_COLUMNS
        start = self.code.tile(self._work, rows * pitch)
        return Matrix(start, pitch if columns else self._pitch)

    def _copied(self, source: Matrix, rows: Reg, most: int) -> Matrix:
        copy = self._scratch(most)
        pack(source, Panels.of(copy), rows, self._channels)
        return copy

    def _packed(self, source: Matrix, rows: Reg, columns: Reg, most: int) -> Panels:
        panels = Panels.dense(self.code.tile(self._work, most * MOST_CHANNELS), rows)
        pack(source, panels, rows, columns)
        return panels

    def _is_finite(self, source: Matrix, rows: Reg, columns: Reg) -> Reg:
        code, lanes, wild = self.code, self.lanes, [self.code.const(False, "i1", self.lanes)]
        with code.each(0, rows, 1, wild) as row, code.each(0, columns, lanes, wild) as at:
            x = source.at(row, at).read_up_to(lanes, columns - at, source.column_stride)
            wild[0] |= ~(abs(x) < math.inf)
        return ~wild[0].any()

    def _torch_limit(self, query: Reg) -> Reg:
        return ((query | (TORCH_KEY_BLOCK - 1)) + 1).at_most(self._keys)

    def _scorer(self, point: Point, query: Reg, key: Reg, keys: Reg) -> _Scorer:
        """What takes a vector of a query's products with the `keys` from `key` on, and its place
        among them. It gives their scores, and which of them count."""
        counted = (query - key + 1).at_most(keys) if self._is_causal else keys
        mask = None if self._mask is None else self.matrix(self._mask, point, _QUERY, _KEY)

        def score(products: Reg, at: Reg) -> tuple[Reg, Reg]:
            counts = self.code.first_lanes((counted - at).at_least(0), self.lanes)
            if mask is None:
                return products * self._scale, counts
            bias = mask.at(query, key + at).read_up_to(self.lanes, keys - at, mask.column_stride)
            return products.fma(self._scale, bias), counts

        return score


class AttentionForward(_Attention):
    """A unit is as many queries of a head as the schedule's first word says. The softmax is online:
    what was summed so far is scaled down whenever a larger score turns up."""

    def _unit(self, unit: Reg) -> None:
        code, height = self.code, self.schedule[0]
        down = (self._queries + height - 1) // height
        point = Point(self.unravel(unit // down, [_BATCH, _HEAD, _MEMBER]))
        first = unit % down * height
        rows = height.at_most(self._queries - first)
        query = self._rows(self._inputs[0], point, _QUERY).from_(first)
        query = self._copied(query, rows, MOST_QUERIES)
        key, value = (self._rows(access, point, _KEY) for access in self._inputs[1:])
        limit = self._limit(first + rows, value) if self._is_causal else self._keys

        most = tiles.DEPTH_BYTES // ITEMSIZE[self._work]
        block = ((limit - 1) // ((limit + most - 1) // most) // 64 + 1) * 64  # in even parts
        scores, sums = self._scratch(MOST_QUERIES, most), self._scratch(MOST_QUERIES)
        self._tops, self._totals = (code.tile(self._work, MOST_QUERIES) for _ in range(2))
        with code.each(0, limit, block) as start:
            keys = block.at_most(limit - start)
            sizes = rows, keys, self._channels
            if self._form == "dots":
                tiles.dot_rows(query, key.from_(start), scores, sizes)
            else:
                turned = self._packed(key.from_(start).transposed, self._channels, keys, most)
                tiles.multiply(query, turned, scores, sizes, code.const(False, "i1"))
            with code.each(0, rows) as row:
                score = self._scorer(point, first + row, start, keys)
                self._weigh(scores, sums, row, keys, score, start > 0)
            sizes = rows, self._channels, keys
            if self._form == "dots":
                tiles.stream_rows(scores, value.from_(start), sums, sizes, start > 0)
            else:
                values = self._packed(value.from_(start), keys, self._channels, most)
                tiles.multiply(scores, values, sums, sizes, start > 0)
        with code.each(0, rows) as row:
            self._finish(point, sums, row, first + row)

    def _limit(self, end: Reg, value: Matrix) -> Reg:
        near, far = end.at_most(self._keys), self._torch_limit(end - 1)
        return self._is_finite(value.from_(near), far - near, self._channels).pick(near, far)

    def _weigh(
        self, scores: Matrix, sums: Matrix, row: Reg, keys: Reg, score: _Scorer, goes_on: Reg
    ) -> None:
        """Turn a row of products into weights."""
        code, lanes = self.code, self.lanes
        lowest = code.const(-math.inf, self._work, lanes)
        before = goes_on.pick((self._tops + row).read(), -math.inf)
        with code.each(0, keys, lanes, tops := [before.spread(lanes)]) as at:
            value, counts = score(scores.at(row, at).read(lanes), at)
            scores.at(row, at).write(value := counts.pick(value, lowest))
            tops[0] = tops[0].at_least(value)
        (self._tops + row).write(top := code.across(Reg.at_least, *tops))
        base = top.eq(-math.inf).pick(0.0, top)
        with code.each(0, keys, lanes, totals := [lowest.like(0)]) as at:
            weights = exponential.exp_of_negative(scores.at(row, at).read(lanes) - base)
            scores.at(row, at).write(weights)
            totals[0] += weights

        def carried_over() -> list[Reg]:
            factor = exponential.exp_of_negative(before - base)
            with code.each(0, self._channels, lanes) as at:
                sums.at(row, at).write(sums.at(row, at).read(lanes) * factor)
            return [(self._totals + row).read() * factor]

        (earlier,) = code.branch(goes_on, carried_over, lambda: [top.like(0)])
        (self._totals + row).write(earlier + code.across(operator.add, *totals))

    def _finish(self, point: Point, sums: Matrix, row: Reg, query: Reg) -> None:
        """A query that sees no key gives zeros, as in torch."""
        top, total = ((vector + row).read() for vector in (self._tops, self._totals))
        top, total = top.eq(-math.inf).pick(0.0, top), total.eq(0.0).pick(1.0, total)
        result, logsumexp = (self._rows(access, point, _QUERY) for access in self._outputs)
        logsumexp.at(query).write(top + exponential.log(total))
        share = 1.0 / total
        with self.code.each(0, self._channels, self.lanes) as at:
            left, values = self._channels - at, sums.at(row, at).read(self.lanes) * share
            result.at(query, at).write_up_to(values, left, result.column_stride)


class AttentionBackward(_Attention):
    """A unit is a head of the keys. Its further arguments are the result's gradient, and for each
    query the logsumexp and the product of the result with its gradient."""

    _HEIGHT = 64

    def _unit(self, unit: Reg) -> None:
        code, head = self.code, Point(self.unravel(unit, [_BATCH, _HEAD]))
        self._most = most = tiles.DEPTH_BYTES // ITEMSIZE[self._work] // 2
        key, value = (self._rows(access, head, _KEY) for access in self._inputs[1:3])
        may_skip = self._all_finite(head, key, value) if self._is_causal else None
        self._to_key, self._to_value = self._scratch(most), self._scratch(most)
        lanes, channels, sums = self.lanes, self._channels, (self._to_key, self._to_value)
        with code.each(0, self._keys, most) as start:
            keys = (self._keys - start).at_most(most)
            self._key = self._packed(key.from_(start), keys, channels, most)
            self._turned_key = self._packed(key.from_(start).transposed, channels, keys, most)
            self._turned_value = self._packed(value.from_(start).transposed, channels, keys, most)
            with code.each(0, keys) as row, code.each(0, channels, lanes) as at:
                for own in sums:
                    own.at(row, at).write(code.const(0, self._work, lanes))
            members, queries = self.sizes[_MEMBER], self._queries
            with code.each(0, members) as member, code.each(0, queries, self._HEIGHT) as first:
                rows, seen = (queries - first).at_most(self._HEIGHT), keys
                if may_skip is not None:
                    seen = may_skip.pick(first + rows, self._torch_limit(first)) - start
                    seen = seen.at_most(keys)
                point = head.inside({_MEMBER: member})
                code.either(seen > 0, lambda: self._block(point, first, rows, start, seen))
            with code.each(0, keys) as row, code.each(0, channels, lanes) as at:
                left = channels - at
                for access, own in zip(self._outputs[1:], sums, strict=True):
                    target, values = self._rows(access, head, _KEY), own.at(row, at).read(lanes)
                    target.at(start + row, at).write_up_to(values, left, target.column_stride)

    def _all_finite(self, head: Point, key: Matrix, value: Matrix) -> Reg:
        keys = self._torch_limit(self._queries - 1)
        finite = [self._is_finite(key, keys, self._channels)]
        finite[0] &= self._is_finite(value, keys, self._channels)
        with self.code.each(0, self.sizes[_MEMBER], 1, finite) as member:
            point = head.inside({_MEMBER: member})
            query, *_, level = (self._rows(access, point, _QUERY) for access in self._inputs)
            finite[0] &= self._is_finite(query, self._queries, self._channels)
            # The level is finite only if the gradient is.
            finite[0] &= self._is_finite(level.transposed, keys.like(1), self._queries)
        return finite[0]

    def _block(self, point: Point, first: Reg, rows: Reg, start: Reg, keys: Reg) -> None:
        code, lanes, channels = self.code, self.lanes, self._channels
        query, _, _, grad, logsumexp, level = (
            self._rows(access, point, _QUERY).from_(first) for access in self._inputs
        )
        key = self._rows(self._inputs[1], point, _KEY).from_(start)
        query, grad = (self._copied(source, rows, self._HEIGHT) for source in (query, grad))
        weights, slopes = (self._scratch(self._HEIGHT, self._most) for _ in range(2))
        anew, adding = code.const(False, "i1"), code.const(True, "i1")
        if self._form == "dots":
            tiles.dot_rows(query, key, weights, (rows, keys, channels))
        else:
            tiles.multiply(query, self._turned_key, weights, (rows, keys, channels), anew)
        tiles.multiply(grad, self._turned_value, slopes, (rows, keys, channels), anew)
        with code.each(0, rows) as row:
            score = self._scorer(point, first + row, start, keys)
            base, mean = logsumexp.at(row).read(), level.at(row).read()
            with code.each(0, keys, lanes) as at:
                value, counts = score(weights.at(row, at).read(lanes), at)
                weight = counts.pick(exponential.exp_of_negative(value - base), 0.0)
                weights.at(row, at).write(weight)
                slope = weight * (slopes.at(row, at).read(lanes) - mean)
                slopes.at(row, at).write(slope * self._scale)
        sizes, sums = (keys, channels, rows), self._scratch(self._HEIGHT)
        tiles.multiply(weights.transposed, Panels.of(grad), self._to_value, sizes, adding)
        tiles.multiply(slopes.transposed, Panels.of(query), self._to_key, sizes, adding)
        tiles.multiply(slopes, self._key, sums, (rows, channels, keys), anew)
        target = self._rows(self._outputs[0], point, _QUERY).from_(first)
        with code.each(0, rows) as row, code.each(0, channels, lanes) as at:
            left, step = channels - at, target.column_stride
            place, own = target.at(row, at), sums.at(row, at).read(lanes)
            added = lambda: [own + place.read_up_to(lanes, left, step)]  # noqa: E731
            place.write_up_to(code.branch(start > 0, added, lambda: [own])[0], left, step)
