"""Flash attention for halves on matrix units. See `attention` for the iteration space.

A subgroup has one block of the workgroup's own rows. Where memory allows, those rows stay in it,
and whole rows of the other kind pass a tile ahead of their use. Wider heads pass in pieces, on both
sides.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.attention import CHANNEL, KEY, MEMBER, QUERY, Attention, Pair
from eagerbackend._codegen.gpu.builders import GpuBuilder
from eagerbackend._codegen.gpu.matrix_products import units_for
from eagerbackend._codegen.gpu.matrix_units import Block, FactorTile, Landing
from eagerbackend._codegen.gpu.ptx import PtxBuilder
from eagerbackend._codegen.loops import Point
from eagerbackend._core.kernel import GPU_ATTENTION_TILE, Kernel

_PIECE = 64  # channels


class _Rows(NamedTuple):
    """Those of an operand that a tile takes."""

    access: int
    point: Point
    dim: int
    first: Reg
    height: int
    end: Reg


class _Meeting(NamedTuple):
    """Of the own rows with a passing tile. For the nth passing operand, `dots` gives its products
    with the nth own one, and `weighted` adds its slice, weighted, to sums."""

    point: Point
    first: Reg
    dots: Callable[[int], list[Reg]]
    weighted: Callable[[int, list[Reg], list[Reg]], list[Reg]]


_Visit = Callable[[_Meeting, list[Reg]], list[Reg]]


class _MatrixAttention(Attention):
    workgroups_at_once = 2

    def __init__(self, kernel: Kernel, code: GpuBuilder) -> None:
        super().__init__(kernel, code)
        self._dtype = self.dtype_of(self.inputs[0])
        unit = code.target.unit_for(self._dtype)
        assert unit is not None
        self.threads = self.tile_rows // unit.rows * code.target.subgroup_size
        self._channels = self.own_width * GPU_ATTENTION_TILE

    def _begin(self, group: Reg, thread: Reg, own: Sequence[int], passing: Sequence[int]) -> None:
        """Takes the operands of each kind, and starts to copy the own rows if they are to stay."""
        self.begin(group)
        units = self._units = units_for(self.code, thread, self._dtype)
        self._stages, self._passing_operands = min(units.most_stages, 2), passing
        top = self.first + units.number * units.rows + units.row
        self._rows = [top + row for row in units.own_rows]
        self._zeros = units.zeros() * (self._channels // units.columns)
        self._tall = self._passing_height(is_backward=len(own) > 1)
        units.prepare(self.threads, self._tall)
        ends = self.first, self.tile_rows, self.sizes[self.dim]
        self._own = [_Rows(access, self.head, self.dim, *ends) for access in own]
        rows = len(own) * self.tile_rows + 2 * self._stages * self._tall
        fits = 2 * rows * units.pitch(self._channels) <= self.code.free_bytes
        self._held = []
        if fits and self.settings.slices == 1:
            self._held = [self._new_tile(self.tile_rows, self._channels) for _ in own]
            for tile, source in zip(self._held, self._own, strict=True):
                for land in self._copy(tile, source, 0, self._channels):
                    land()

    def _passing_height(self, *, is_backward: bool) -> int:
        """In PTX, as much as the registers allow without spills."""
        if not isinstance(self.code, PtxBuilder) or self._channels % _PIECE:
            return GPU_ATTENTION_TILE
        is_full = self.dim == KEY or self.settings.slices > 1
        has_more = self.settings.has_mask or bool(self.settings.dropout)
        return 64 >> (is_backward and self.width > 2) + (is_full and has_more)

    def _new_tile(self, rows: int, channels: int) -> FactorTile:
        pitch = self._units.pitch(channels)
        return FactorTile(self.code.shared("i16", rows * pitch), 0, pitch, has_depth_in_rows=False)

    def _copy(self, tile: FactorTile, rows: _Rows, start: Reg | int, width: int) -> list[Landing]:
        """So many channels from `start` on, in panels whose chunks the threads share out evenly."""
        units, landings = self._units, []
        panel = GPU_ATTENTION_TILE if width % _PIECE else _PIECE
        across = panel // units.chunk
        row, column = units.thread // across, units.thread % across * units.chunk
        for turn in range(0, rows.height, self.threads // across):
            for left in range(0, width, panel):
                at = {rows.dim: rows.first + row + turn, CHANNEL: column + left + start}
                landings.append(self._copy_chunk(tile, (row, column + left, turn), rows, at))
        return landings

    def _copy_chunk(
        self, tile: FactorTile, place: tuple[Reg, Reg, int], rows: _Rows, at: dict[int, Reg]
    ) -> Landing:
        units, access = self._units, rows.access
        if self.kernel.matrix_form == "copied":
            exists = (at[rows.dim] < rows.end) & (at[CHANNEL] < self.sizes[CHANNEL])
            position = exists.pick(self.position(access, rows.point.inside(at)), 0)
            return units.copy(tile, place, self.buffer_of(access), position, exists)
        places = [at | {CHANNEL: at[CHANNEL] + i} for i in range(units.chunk)]
        halves = [self.is_inside(x).pick(self.read_bits(access, rows.point, x), 0) for x in places]
        words = self.code.packed(halves)
        return lambda: units.put(tile, place, words)

    def _stream(
        self,
        bounds: tuple[Reg, Reg, int],
        width: int,
        sources: Callable[[Reg], tuple[Sequence[_Rows], Reg | int]],
        step: Callable[[Reg, list[FactorTile], list[Reg]], list[Reg]],
        carried: list[Reg],
    ) -> list[Reg]:
        """A loop over tiles of `width` channels. `sources` gives the rows of a step's tiles, and
        their first channel."""
        counts = [rows.height for rows in sources(bounds[0])[0]]
        with self.code.briefly():
            whole = self._new_tile(self._stages * sum(counts), width)

        def tiles_of(stage: Reg | int) -> list[FactorTile]:
            tops = (stage * sum(counts) + sum(counts[:i]) for i in range(len(counts)))
            return [whole._replace(start=top * whole.pitch) for top in tops]

        def copy(start: Reg, stage: Reg | int) -> list[Landing]:
            operands, channel = sources(start)
            pairs = zip(tiles_of(stage), operands, strict=True)
            return [landing for pair in pairs for landing in self._copy(*pair, channel, width)]

        def use(start: Reg, stage: Reg | int, carried: list[Reg]) -> list[Reg]:
            return step(start, tiles_of(stage), carried)

        return self._units.stream(bounds, self._stages, copy, use, carried)

    def _pass(self, visit: _Visit, carried: list[Reg]) -> list[Reg]:
        """Keys meet the queries of every member of their group."""
        with contextlib.ExitStack() as members:
            point, carried = self.head, list(carried)
            if self.dim == KEY:
                member = members.enter_context(self.code.each(0, self.sizes[MEMBER], 1, carried))
                point = point.inside({MEMBER: member})
            carried[:] = (self._pass_whole if self._held else self._pass_in_pieces)(
                point, visit, carried
            )
        return carried

    def _passing_rows(self, point: Point, first: Reg) -> list[_Rows]:
        rest = point, QUERY + KEY - self.dim, first, self._tall, self.bounds[1]
        return [_Rows(access, *rest) for access in self._passing_operands]

    def _pass_whole(self, point: Point, visit: _Visit, carried: list[Reg]) -> list[Reg]:
        units = self._units

        def step(first: Reg, tiles: list[FactorTile], carried: list[Reg]) -> list[Reg]:
            def dots(n: int) -> list[Reg]:
                sums = self._dots(self._held[n], tiles[n], self._channels, self._no_scores())
                return units.opened(units.blocks(sums))

            def weighted(n: int, weights: list[Reg], sums: list[Reg]) -> list[Reg]:
                return self._weighted(weights, tiles[n], sums)

            return visit(_Meeting(point, first, dots, weighted), carried)

        def sources(first: Reg) -> tuple[list[_Rows], int]:
            return self._passing_rows(point, first), 0

        return self._stream((*self.bounds, self._tall), self._channels, sources, step, carried)

    def _pass_in_pieces(self, point: Point, visit: _Visit, carried: list[Reg]) -> list[Reg]:
        units, code = self._units, self.code

        def dots(n: int) -> list[Reg]:
            sums = self._stream(
                (first.like(0), self.sizes[CHANNEL], _PIECE),
                _PIECE,
                lambda channel: ((self._own[n], passing[n]), channel),
                lambda _, tiles, sums: self._dots(tiles[0], tiles[1], _PIECE, sums),
                self._no_scores(),
            )
            return units.opened(units.blocks(sums))

        def weighted(n: int, weights: list[Reg], sums: list[Reg]) -> list[Reg]:
            with code.briefly():
                tile = self._new_tile(self._tall, self._channels)
            units.settle(self._copy(tile, passing[n], self.channel, self._channels))
            sums = self._weighted(weights, tile, sums)
            code.barrier()
            return sums

        with code.each(*self.bounds, self._tall, carried := list(carried)) as first:
            passing = self._passing_rows(point, first)
            carried[:] = visit(_Meeting(point, first, dots, weighted), carried)
        return carried

    def _no_scores(self) -> list[Reg]:
        return self._units.zeros() * (self._tall // self._units.columns)

    def _multiply(
        self, left: Callable[[Any], Block], right: FactorTile, depth: int, sums: list[Reg]
    ) -> list[Reg]:
        """Adds to a row of blocks."""
        units = self._units

        def add(k: Reg | int, sums: list[Reg]) -> list[Reg]:
            own, added = left(k), []
            for n, block in enumerate(units.blocks(sums)):
                other = units.block(right, 0, n * units.columns, k, is_left=False)
                added += units.multiply(own, other, block)
            return added

        return units.over_depth(depth, add, sums)

    def _dots(self, own: FactorTile, other: FactorTile, depth: int, sums: list[Reg]) -> list[Reg]:
        units, top = self._units, self._units.number * self._units.rows
        return self._multiply(
            lambda k: units.block(own, top, 0, k, is_left=True), other, depth, sums
        )

    def _weighted(self, weights: list[Reg], other: FactorTile, sums: list[Reg]) -> list[Reg]:
        with self._units.as_left(weights) as left:
            return self._multiply(left, other._replace(has_depth_in_rows=True), self._tall, sums)

    def _pairs(self, first: Reg) -> list[Pair]:
        """The query and the key of each of a thread's scores."""
        start, places = self._units.places()
        pairs = [(self._rows[row], first + start + column) for row, column in places]
        return pairs if self.dim == QUERY else [(query, key) for key, query in pairs]

    def _store(self, access: int, sums: list[Reg], factors: Sequence[Reg] = ()) -> None:
        """With a factor for each of the thread's rows, if any."""
        units, (start, places) = self._units, self._units.places()
        blocks, each = units.blocks(sums), self._tall // units.columns
        is_paired = self.kernel.matrix_form == "copied" and not self.kernel.split
        words = self.buffer_of(access)._replace(element="i32")
        for left in range(0, self._channels, self._tall):
            values = units.opened(blocks[left // units.columns :][:each])
            if factors:
                values = [x * factors[row] for x, (row, _) in zip(values, places, strict=True)]
            values = units.rounded(values) if is_paired else values
            for value, (row, column) in zip(values, places[:: 1 + is_paired], strict=True):
                at = {self.dim: self._rows[row], CHANNEL: self.channel + start + (left + column)}
                if is_paired:
                    position = self.position(access, self.head.inside(at)) // 2
                    store = functools.partial(self.code.store, words, position, value)
                    self.code.either(self.is_inside(at), store)
                else:
                    self.write_element(access, at, value)


class MatrixAttentionForward(_MatrixAttention):
    """A few threads share each query's softmax, which is online."""

    def workgroup(self, group: Reg, thread: Reg) -> None:
        self._begin(group, thread, self.inputs[:1], self.inputs[1:])
        zero, count = self.code.const(0, "f32"), len(self._rows)
        start = [zero.like(-math.inf)] * count + [zero] * count + self._zeros
        state, factors = self._pass(self._attend, start), []
        for row, top, share in zip(self._rows, state, state[count:], strict=False):
            total = self._across_row(Reg.__add__, [share])
            self.write_logsumexp(row, self._units.places()[0].eq(0), top, total)
            factors.append(1.0 / total.eq(0.0).pick(1.0, total))  # with no key, it gives zeros
        self._store(self.outputs[0], state[2 * count :], factors)

    def _across_row(self, join: Callable[[Reg, Reg], Reg], values: list[Reg]) -> Reg:
        value = functools.reduce(join, values)
        for flipped in self._units.partners:
            value = join(value, self.code.exchange(value, flipped))
        return value

    def _attend(self, meeting: _Meeting, state: list[Reg]) -> list[Reg]:
        units, count, pairs = self._units, len(self._rows), self._pairs(meeting.first)
        rows = [row for row, _ in units.places()[1]]

        def of_row(values: list[Reg], row: int) -> list[Reg]:
            return [x for x, own in zip(values, rows, strict=True) if own == row]

        dots = zip(meeting.dots(0), pairs, strict=True)
        scores = [self.score(x, meeting.point, *pair) for x, pair in dots]
        tops = [
            self._across_row(units.larger, [state[i], *of_row(scores, i)]) for i in range(count)
        ]
        bases = [top.eq(-math.inf).pick(0.0, top) for top in tops]
        factors = [units.exp(state[i] - base) for i, base in enumerate(bases)]
        weights = [units.exp(x - bases[row]) for x, row in zip(scores, rows, strict=True)]
        totals = [sum(of_row(weights, i), state[count + i] * x) for i, x in enumerate(factors)]
        for n, pair in enumerate(pairs):
            (weights[n],) = self.after_dropout(meeting.point, pair, weights[n])
        sums = units.flat(units.scaled(units.blocks(state[2 * count :]), factors))
        return [*tops, *totals, *meeting.weighted(1, weights, sums)]


class MatrixAttentionBackward(_MatrixAttention):
    """Output 0 is the gradient of the queries or the keys, and output 1 that of the values."""

    def workgroup(self, group: Reg, thread: Reg) -> None:
        query, key, value, grad, *_ = self.inputs
        passes = [[0]]
        if self.dim == KEY:
            self._begin(group, thread, (key, value), (query, grad))
            has_room = 4 * self._channels <= self.code.target.vector_registers + 1
            passes = [[0, 1]] if has_room else [[0], [1]]
        else:
            self._begin(group, thread, (query, grad), (key, value))
        for outputs in passes:
            sums = self._pass(functools.partial(self._add, outputs), self._zeros * len(outputs))
            for output, own in self._shares(outputs, sums):
                self._store(self.outputs[output], own)

    def _shares(self, outputs: list[int], sums: list[Reg]) -> list[tuple[int, list[Reg]]]:
        count = len(self._zeros)
        return [(output, sums[i * count :][:count]) for i, output in enumerate(outputs)]

    def _add(self, outputs: list[int], meeting: _Meeting, sums: list[Reg]) -> list[Reg]:
        products = meeting.dots(0)
        pulls = meeting.dots(1) if 0 in outputs else products
        terms = [
            self.terms(product, pull, meeting.point, pair, self._units.exp)
            for product, pull, pair in zip(products, pulls, self._pairs(meeting.first), strict=True)
        ]
        factors = [slope for _, slope in terms], [weight for weight, _ in terms]
        shares = self._shares(outputs, sums)
        return [x for i, own in shares for x in meeting.weighted(i, factors[i], own)]
