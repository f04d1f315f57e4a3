"""The loop nest for CPUs: tiles of rows, with explicit vectors along the last dimension.

IREE's own vectoriser masks every load and store of a dynamically sized loop, which is several times
slower on AVX2. Here only the last vector of a row is partial, and it goes through the same
arithmetic as the others, so a value does not depend on its position.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu import channels
from eagerbackend._codegen.cpu.pointers import (
    CACHE_LINE,
    POINTER,
    Count,
    CpuBuilder,
    Matrix,
    Pointer,
)
from eagerbackend._codegen.cpu.transposing import copy_transposed
from eagerbackend._codegen.loops import LoopNest, Point, Visit, accumulated, combine
from eagerbackend._codegen.mathlib.discrete import vector_quotient
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import TRANSPOSE_TILE, Kernel, Store, cost_of

Ranges = Sequence[tuple[int, Reg, Reg]]  # each is a dimension, a start and a stop


_MOST_SCALAR_COST = 20
_CLAIMED_BYTES = 1024


def _is_light_scatter(kernel: Kernel) -> bool:
    """One whose lanes collide, and which would take longer to take its vectors apart than they
    save."""
    is_plain = all(store.shift is not None for store in kernel.stores) and not kernel.channels
    has_rows = any(node.op in ("reduce", "scan") for node in kernel.nodes)
    is_light = sum(map(cost_of, kernel.nodes)) <= _MOST_SCALAR_COST
    return any(kernel.reduced[-1:]) and is_plain and is_light and not has_rows


class CpuLoopNest(LoopNest):
    """The body of a function of ``%params`` (the parameter block) and ``%group`` (its share).

    The schedule starts: rows per tile, columns per tile, tiles per group, tiles in all.
    """

    integer = "i64"
    is_epilogue = False  # of a contraction

    code: CpuBuilder

    def __init__(self, kernel: Kernel, code: CpuBuilder) -> None:
        super().__init__(kernel, code)
        self._last = len(kernel.reduced) - 1
        self._turned: dict[int, Callable[[Point], Pointer]] = {}
        wide = any(node.op == "load" and node.dtype in ("f64", "i64") for node in kernel.nodes)
        # Two registers a value hide the latency of a chain of dependent ops, and so do channels.
        # The order of a reduction along the lanes must not depend on those.
        registers = 1 if kernel.channels and not kernel.reduced[-1] else 2
        self.lanes = max(registers * code.target.vector_bytes // (8 if wide else 4), 2)
        if _is_light_scatter(kernel):
            self.lanes = 1

    def write(self) -> str:
        top = self.start()
        with self.code.each(*self.share()) as tile:
            self._tile(top, tile)
        return self.code.text()

    def start(self) -> Point:
        self.read_parameters()
        self.hoist(top := Point())
        return top

    def share(self) -> tuple[Reg, Reg]:
        """The first of the group's tiles, and the end of them."""
        per_group, total = self.schedule[2:4]
        first = Reg(self.code, "%group", "i64") * per_group
        return first, (first + per_group).at_most(total)

    def matrix(self, access: int, point: Point, rows: int, columns: int) -> Matrix:
        """Two dimensions of an operand. Those that the point leaves open start at zero."""
        origin = dict.fromkeys(range(len(self.sizes)), self.parts.like(0)) | point.coordinates
        strides = self.strides[access]
        return Matrix(self.address(access, Point(origin)), strides[rows], strides[columns])

    def _tile(self, top: Point, tile: Reg) -> None:
        tiled = self.kept[-2:]
        ranges: list[tuple[int, Reg, Reg]] = []
        for dim, extent in zip(reversed(tiled), reversed(self.schedule[:2]), strict=False):
            tiles = (self.sizes[dim] + extent - 1) // extent
            start, tile = tile % tiles * extent, tile // tiles
            ranges.insert(0, (dim, start, (start + extent).at_most(self.sizes[dim])))
        outer = self.kept[:-2]
        self._part, tile = tile // self.count(outer), tile % self.count(outer)
        point = top.inside(self.unravel(tile, outer))
        for number, access in enumerate(self.kernel.accesses):
            if access.is_transposed:
                self._turned[number] = self._turn(number, point, ranges)
        self.compute_rows(point, ranges, self._part)

    def compute_rows(self, point: Point, ranges: Ranges, part: Reg) -> None:
        with self._nest(point, ranges, [], hoists=True) as inside:
            self.compute_row(inside, part)

    def _turn(self, access: int, point: Point, ranges: Ranges) -> Callable[[Point], Pointer]:
        """Copy a transposed operand's tile to scratch memory, where its rows are contiguous."""
        (row_dim, top, bottom), (column_dim, left, right) = ranges
        source = self.matrix(access, point, row_dim, column_dim)
        pitch = TRANSPOSE_TILE + 16  # not a power of two, or its rows would share cache sets
        tile = Matrix(self.code.tile(source.start.dtype, TRANSPOSE_TILE * pitch), pitch)

        def target(row: Reg, column: Reg) -> Pointer:
            return tile.at(row - top, column - left)

        copy_transposed(source, target, (top, left, bottom, right))
        return lambda at: target(at.coordinates[row_dim], at.coordinates[column_dim])

    def over_reduced(self, point: Point, visit: Visit, carried: list[Reg]) -> list[Reg]:
        ranges = [(d, self.code.count(0), self.sizes[d]) for d in self.reduced]
        if self.kernel.split:
            dim, _, size = ranges[0]
            share = (size + self.parts - 1) // self.parts
            start = self._part * share
            ranges[0] = (dim, start, (start + share).at_most(size))
        with self._nest(point, ranges, carried, hoists=False) as inside:
            carried[:] = visit(inside, carried)
        return carried

    @contextlib.contextmanager
    def _nest(
        self, point: Point, ranges: Ranges, carried: list[Reg], *, hoists: bool
    ) -> Iterator[Point]:
        with contextlib.ExitStack() as loops:
            for dim, start, stop in ranges:
                if hoists:
                    self.hoist(point)
                step = self.lanes if dim == self._last else 1
                counter = loops.enter_context(self.code.each(start, stop, step, carried))
                point = point.inside({dim: counter})
                if dim == self._last:
                    point.lanes_left = stop - counter
            yield point

    def masked(self, value: Reg, identity: Reg, point: Point) -> Reg:
        value = value.spread(self.lanes)
        if self._last in self.kept:
            return value

        def valid(count: Reg | None) -> list[Reg]:
            if count is None:
                return [value]
            return [self.code.first_lanes(count, self.lanes).pick(value, identity)]

        return self._by_fullness(point, valid)[0]

    def across_lanes(self, kind: str, value: Reg) -> Reg:
        if self._last in self.kept:
            return value
        return self.code.across(functools.partial(combine, kind), value)

    def apply(self, op: str, args: list[Reg], element: str) -> Reg:
        if self.code.is_reference and op.startswith(("math.", "arith.")):
            return self.code.map(op, *args, result=element)
        if op == "arith.mulf":  # IREE lets every multiply contract with an add, but not this form
            return args[0].fma(args[1], -0.0)
        if op == "arith.divsi" and any(arg.lanes > 1 for arg in args):
            return vector_quotient(*args)
        return super().apply(op, args, element)

    def parameter(self, slot: int, element: str) -> Reg:
        word = Pointer(Reg(self.code, "%params", POINTER), "i64") + slot
        return Pointer(word.address, element).read()

    def load_all(self, nodes: list[int], point: Point) -> list[Reg]:
        values: dict[int, Reg] = {}
        vectors: dict[int, int] = {}  # the access of each node
        for i in nodes:
            node = self.kernel.nodes[i]
            if node.op == "index":
                values[i] = self._index(node.attr, node.dtype, point)
            elif node.args and (mask := point.values[node.args[0]]).element == "i1":
                values[i] = self._read_where(node.attr, mask, point)
            elif node.args:
                values[i] = self._gathered(node.attr, node.args[0], point)
            elif self.kernel.accesses[node.attr].strides[self._last]:
                vectors[i] = node.attr
            else:
                values[i] = self.address(node.attr, point).read()
        runs = self._in_runs(vectors.values())

        def read_all(count: Reg | None) -> list[Reg]:
            found: dict[int, Reg] = {}
            for run in runs:
                read = self._read(self.address(run[0], point), run, count)
                found.update(zip(run, read, strict=True))
            return [found[access] for access in vectors.values()]

        if vectors:
            values.update(zip(vectors, self._by_fullness(point, read_all), strict=True))
        return [values[i].ne(0) if self.kernel.nodes[i].dtype == "i1" else values[i] for i in nodes]

    def _read_where(self, access: int, mask: Reg, point: Point) -> Reg:
        """Where the mask is false the memory need not exist, and the value is arbitrary."""
        position, step = self.position(access, point), self._step(access)
        base = self.address(access, point) + -position
        if mask.lanes == 1 and not self.kernel.accesses[access].strides[self._last]:
            return (base + mask.pick(position, 0)).read()
        count = self.lanes_that_exist(point)
        if base.has_masked_moves and isinstance(step, int) and step in (1, 2):
            mask = self.code.first_lanes(count, self.lanes) & mask
            return (base + position).read_where(mask, step)
        return base.gather(mask.pick(self._lane_offsets(access, position), 0), count)

    def _in_runs(self, accesses: Iterable[int]) -> list[list[int]]:
        """Channels that are neighbours go together, and any other access alone."""
        left, runs = dict.fromkeys(accesses), []
        for run in self.kernel.channels:
            runs += [[*own] for is_in, own in itertools.groupby(run, left.__contains__) if is_in]
        return runs + [[access] for access in left if not any(access in run for run in runs)]

    def _read(self, first: Pointer, run: Sequence[int], count: Reg | None) -> list[Reg]:
        return channels.read(first, len(run), self.lanes, self._step(run[0]), count)

    def _gathered(self, access: int, shift_node: int, point: Point) -> Reg:
        """The channels that the same shift picks are read with it, and kept for their turn."""
        shift, nodes = point.values[shift_node], self.kernel.nodes
        is_along = self.kernel.accesses[access].strides[self._last]
        if shift.lanes == 1:
            place = self.address(access, point) + shift
            if not is_along:
                return place.read()
            return self._by_fullness(point, functools.partial(self._read, place, [access]))[0]
        alike = {n.attr: i for i, n in enumerate(nodes) if n.op == "load" and shift_node in n.args}
        run = next(run for run in self._in_runs(alike) if access in run)
        first, offsets = self.address(run[0], point), self._lane_offsets(access, shift)
        found = channels.gather(first, len(run), offsets, self.lanes_that_exist(point))
        for own, value in zip(run, found, strict=True):
            point.values[alike[own]] = value.ne(0) if nodes[alike[own]].dtype == "i1" else value
        return found[run.index(access)]

    def store_all(self, stores: Sequence[Store], point: Point, shift: Reg | None) -> None:
        writes: dict[int, tuple[Pointer, Reg]] = {}
        for store in stores:
            address = self.address(store.access, point)
            value = point.values[store.value].to(address.element)
            address = address if shift is None else address + shift
            if store.shift is not None:
                self._scatter(store, address, value.spread(self.lanes), point)
            elif point.lanes_left is None:
                address.write(value)
            else:
                writes[store.access] = address, value.spread(self.lanes)
                self._claim_ahead(store.access, address)

        def write_all(count: Reg | None) -> list[Reg]:
            for run in self._in_runs(writes):
                values = [writes[access][1] for access in run]
                channels.write(writes[run[0]][0], values, self._step(run[0]), count)
            return []

        if writes:
            self._by_fullness(point, write_all)

    def _claim_ahead(self, access: int, place: Pointer) -> None:
        """The lines that a pass along the rows will soon write. An epilogue has short rows."""
        if self.kernel.accesses[access].strides[self._last] == 1 and not self.is_epilogue:
            size = ITEMSIZE[place.dtype]
            for nbytes in range(_CLAIMED_BYTES, _CLAIMED_BYTES + self.lanes * size, CACHE_LINE):
                (place + nbytes // size).prefetch(level=2, to_write=True)

    def lanes_that_exist(self, point: Point) -> Reg:
        assert point.lanes_left is not None
        return point.lanes_left.at_most(self.lanes)

    def _lane_offsets(self, access: int, shift: Reg) -> Reg:
        return self.code.lane_numbers("i64", self.lanes) * self._step(access) + shift

    def _scatter(self, store: Store, address: Pointer, value: Reg, point: Point) -> None:
        """Lanes that may collide are taken in order."""
        assert store.shift is not None
        code, shift, step = self.code, point.values[store.shift], self._step(store.access)

        def put(place: Pointer, own: Reg, count: Reg | None = None) -> list[Reg]:
            total = accumulated(store, lambda: place.read(own.lanes, step, count), own)
            place.write(total, step, count)
            return []

        if self.lanes == 1:
            put(address + shift, value)
            return
        if shift.lanes == 1 and self._last in self.kept:
            self._by_fullness(point, functools.partial(put, address + shift, value))
            return
        offsets, values = code.spilled("i64", self.lanes), code.spilled(value.element, self.lanes)
        offsets.write(self._lane_offsets(store.access, shift))
        values.write(value)
        with code.each(0, self.lanes_that_exist(point)) as lane:
            put(address + (offsets + lane).read(), (values + lane).read())

    def _by_fullness(self, point: Point, write: Callable[[Reg | None], list[Reg]]) -> list[Reg]:
        """`write` gets the number of lanes of a partial vector."""
        left = point.lanes_left
        assert left is not None
        if self.lanes == 1:
            return write(None)
        return self.code.branch(left >= self.lanes, lambda: write(None), lambda: write(left))

    def _index(self, access: int, element: str, point: Point) -> Reg:
        first = self.position(access, point).to(element)
        if self.lanes == 1 or self.kernel.accesses[access].strides[self._last] == 0:
            return first
        step = self.code.count(self._step(access)).to(element)
        return self.code.lane_numbers(element, self.lanes) * step + first

    def _step(self, access: int) -> Count:
        return 1 if access in self._turned else self.strides[access][self._last]

    def address(self, access: int, point: Point) -> Pointer:
        if access in self._turned:
            return self._turned[access](point)
        buffer = self.kernel.accesses[access].buffer
        base = Pointer.at_address(self.bases[buffer], self.dtype_of(access))
        return base + self.position(access, point)
