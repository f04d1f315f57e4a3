"""The loop nest for CPUs: tiles of rows, with explicit vectors along the last dimension.

IREE's own vectoriser masks every load and store of a dynamically sized loop, which is several times
slower on AVX2. Here only the last vector of a row is partial, and it goes through the same
arithmetic as the others, so a value does not depend on its position.
"""

from collections.abc import Callable, Sequence
from typing import Any

from eagerbackend._codegen.builder import Operand, Reg, mlir_type
from eagerbackend._codegen.loops import LoopNest, Point, Visit, combine
from eagerbackend._codegen.transposing import copy_transposed
from eagerbackend._core.kernel import DYNAMIC, TRANSPOSE_TILE, Kernel, Store

POINTER = "!llvm.ptr"
_UNALIGNED = "alignment = 1 : i64"
_DYNAMIC_INDEX = "rawConstantIndices = array<i32: -2147483648>"


class CpuLoopNest(LoopNest):
    """The body of a function of ``%params`` (the parameter block) and ``%group`` (its share).

    The schedule starts: rows per tile, columns per tile, tiles per group, tiles in all.
    """

    integer = "i64"

    def __init__(self, kernel: Kernel, vector_bytes: int) -> None:
        super().__init__(kernel)
        self._last = len(kernel.reduced) - 1
        self._turned: dict[int, Callable[[Point], Reg]] = {}
        wide = any(node.op == "load" and node.dtype in ("f64", "i64") for node in kernel.nodes)
        # Two registers a value hide the latency of a chain of dependent ops.
        self.lanes = 2 * vector_bytes // (8 if wide else 4)

    def write(self) -> str:
        self.read_parameters()
        top = Point()
        self.hoist(top)
        per_group, total = self.schedule[2:4]
        first = Reg(self.code, "%group", "i64") * per_group
        self.code.loop(
            (first, (first + per_group).at_most(total), 1), lambda tile, _: self._tile(top, tile)
        )
        return self.code.text()

    def _tile(self, top: Point, tile: Reg) -> list[Reg]:
        tiled = self.kept[-2:]
        ranges: list[Any] = []
        for dim, extent in zip(reversed(tiled), reversed(self.schedule[:2]), strict=False):
            tiles = (self.sizes[dim] + extent - 1) // extent
            start, tile = tile % tiles * extent, tile // tiles
            ranges.insert(0, (dim, start, (start + extent).at_most(self.sizes[dim])))
        outer = self.kept[:-2]
        self._part, tile = tile // self.count(outer), tile % self.count(outer)

        def row(point: Point, _: list[Reg]) -> list[Reg]:
            self.compute_row(point, self._part)
            return []

        point = top.inside(self.unravel(tile, outer))
        for number, access in enumerate(self.kernel.accesses):
            if access.is_transposed:
                self._turned[number] = self._turn(number, point, ranges)
        return self._nest(point, ranges, row, [], self.hoist)

    def _turn(self, access: int, point: Point, ranges: list[Any]) -> Callable[[Point], Reg]:
        """Copy a transposed operand's tile to the stack, where its rows are contiguous."""
        (row_dim, top, bottom), (column_dim, left, right) = ranges
        code, element = self.code, self._element(access)
        pitch = TRANSPOSE_TILE + 16  # not a power of two, or its rows would share cache sets
        count = code.const(TRANSPOSE_TILE * pitch, "i64").name
        stack = code.at_entry(
            f"llvm.alloca {count} x {element} : (i64) -> {POINTER} // {access}", POINTER
        )

        def source(row: Reg, column: Reg) -> Reg:
            return self._address(access, point.inside({row_dim: row, column_dim: column}))

        def target(row: Reg, column: Reg) -> Reg:
            return self._advance(stack, (row - top) * pitch + (column - left), element)

        copy_transposed(
            code,
            (top, bottom),
            (left, right),
            lambda row, column, lanes: self._read(source(row, column), element, lanes),
            lambda row, column, value: self._write(target(row, column), value),
        )
        return lambda at: target(at.coordinates[row_dim], at.coordinates[column_dim])

    def over_reduced(self, point: Point, visit: Visit, carried: list[Reg]) -> list[Reg]:
        ranges: list[tuple[int, Operand, Reg]] = [(d, 0, self.sizes[d]) for d in self.reduced]
        if self.kernel.split:
            dim, _, size = ranges[0]
            share = (size + self.parts - 1) // self.parts
            start = self._part * share
            ranges[0] = (dim, start, (start + share).at_most(size))
        return self._nest(point, ranges, visit, carried, lambda _: None)

    def _nest(
        self,
        point: Point,
        ranges: Sequence[tuple[int, Operand, Reg]],
        visit: Visit,
        carried: list[Reg],
        hoist: Callable[[Point], None],
    ) -> list[Reg]:
        if not ranges:
            return list(visit(point, carried))
        hoist(point)
        dim, start, stop = ranges[0]

        def body(counter: Reg, carried: list[Reg]) -> list[Reg]:
            inside = point.inside({dim: counter})
            if dim == self._last:
                inside.lanes_left = stop - counter
            return self._nest(inside, ranges[1:], visit, carried, hoist)

        return self.code.loop((start, stop, self.lanes if dim == self._last else 1), body, carried)

    def accumulator_lanes(self) -> int:
        return self.lanes

    def masked(self, value: Reg, identity: Reg, point: Point) -> Reg:
        value = value.spread(self.lanes)
        if self._last in self.kept:
            return value
        return self._by_fullness(
            point, lambda: [value], lambda: [self._mask(point).pick(value, identity)]
        )[0]

    def across_lanes(self, kind: str, value: Reg) -> Reg:
        if self._last in self.kept:
            return value
        while value.lanes > 2:
            half = value.lanes // 2
            low, high = (value.shuffle(value, range(at, at + half)) for at in (0, half))
            value = combine(kind, low, high)
        return combine(kind, self._lane(value, 0), self._lane(value, 1))

    def _lane(self, value: Reg, lane: Operand) -> Reg:
        return self.code.op("llvm.extractelement", [value, self.parts.like(lane)], value.element)

    def apply(self, op: str, args: list[Reg], element: str) -> Reg:
        if op == "arith.mulf":  # IREE lets every multiply contract with an add, but not this form
            return args[0].fma(args[1], -0.0)
        return super().apply(op, args, element)

    def parameter(self, slot: int, element: str) -> Reg:
        params = Reg(self.code, "%params", POINTER)
        return self._read(self._advance(params, self.code.const(slot, "i64"), "i64"), element)

    def load_all(self, nodes: list[int], point: Point) -> list[Reg]:
        values: dict[int, Reg] = {}
        vectors: dict[int, tuple[Reg, int]] = {}
        for i in nodes:
            node = self.kernel.nodes[i]
            if node.op == "index":
                values[i] = self._index(node.attr, node.dtype, point)
            elif self._last in self.dims[i]:
                vectors[i] = self._address(node.attr, point), node.attr
            else:
                values[i] = self._read(self._address(node.attr, point), self._element(node.attr))
        if vectors:
            loaded = self._by_fullness(
                point,
                lambda: [self._read_vector(*where, None) for where in vectors.values()],
                lambda: [self._read_vector(*where, point) for where in vectors.values()],
            )
            values.update(zip(vectors, loaded, strict=True))
        return [values[i].ne(0) if self.kernel.nodes[i].dtype == "i1" else values[i] for i in nodes]

    def store_all(self, stores: Sequence[Store], point: Point, shift: Reg | None) -> None:
        writes = []
        for store in stores:
            element = self._element(store.access)
            address, value = self._address(store.access, point), point.values[store.value]
            address = address if shift is None else self._advance(address, shift, element)
            if point.lanes_left is None:
                self._write(address, value.to(element))
            else:
                writes.append((address, store.access, value.to(element).spread(self.lanes)))

        def write_all(partial: Point | None) -> list[Reg]:
            for write in writes:
                self._write_vector(*write, partial)
            return []

        if writes:
            self._by_fullness(point, lambda: write_all(None), lambda: write_all(point))

    def _by_fullness(
        self, point: Point, whole: Callable[[], list[Reg]], partial: Callable[[], list[Reg]]
    ) -> list[Reg]:
        assert point.lanes_left is not None
        return self.code.branch(point.lanes_left >= self.lanes, whole, partial)

    def _lane_numbers(self, element: str) -> Reg:
        return self.code.const(list(range(self.lanes)), element, self.lanes)

    def _mask(self, point: Point) -> Reg:
        assert point.lanes_left is not None
        return self._lane_numbers("i32") < point.lanes_left.to("i32")

    def _index(self, access: int, element: str, point: Point) -> Reg:
        first, step = self.position(access, point).to(element), self._step(access)
        if self.kernel.accesses[access].strides[self._last] == 0:
            return first
        return self._lane_numbers(element) * step.to(element) + first

    def _step(self, access: int) -> Reg:
        return self.parts.like(1 if access in self._turned else self.strides[access][self._last])

    def _element(self, access: int) -> str:
        dtype = self.kernel.buffers[self.kernel.accesses[access].buffer]
        return "i8" if dtype == "bool" else mlir_type(dtype)

    def _address(self, access: int, point: Point) -> Reg:
        if access in self._turned:
            return self._turned[access](point)
        base = self.bases[self.kernel.accesses[access].buffer]
        pointer = self.code.op("llvm.inttoptr", [base], POINTER)
        return self._advance(pointer, self.position(access, point), self._element(access))

    def _advance(self, pointer: Reg, count: Reg, element: str) -> Reg:
        props = f"elem_type = {element}, {_DYNAMIC_INDEX}"
        return self.code.op("llvm.getelementptr", [pointer, count], POINTER, props=props)

    def _read(self, address: Reg, element: str, lanes: int = 1) -> Reg:
        return self.code.op("llvm.load", [address], element, lanes, _UNALIGNED)

    def _write(self, address: Reg, value: Reg) -> None:
        self.code.effect("llvm.store", [value, address], _UNALIGNED)

    def _is_strided(self, access: int) -> bool:
        return (
            self.kernel.accesses[access].strides[self._last] == DYNAMIC
            and access not in self._turned
        )

    def _lane_address(self, address: Reg, access: int, lane: Operand) -> Reg:
        return self._advance(address, self._step(access) * lane, self._element(access))

    def _read_vector(self, address: Reg, access: int, partial: Point | None) -> Reg:
        element = self._element(access)
        if partial is None and not self._is_strided(access):
            return self._read(address, element, self.lanes)

        def insert(lane: Operand, carried: list[Reg]) -> list[Reg]:
            item = self._read(self._lane_address(address, access, lane), element)
            operands = [carried[0], item, self.parts.like(lane)]
            return [self.code.op("llvm.insertelement", operands, element, self.lanes)]

        vector = [self.code.const(0, element, self.lanes)]
        if partial is None:
            for lane in range(self.lanes):
                vector = insert(lane, vector)
            return vector[0]
        if self._has_masked_moves(access):
            operands = [address, self._mask(partial), vector[0]]
            return self.code.op("llvm.intr.masked.load", operands, element, self.lanes, _UNALIGNED)
        assert partial.lanes_left is not None
        return self.code.loop((0, partial.lanes_left, 1), insert, vector)[0]

    def _write_vector(self, address: Reg, access: int, value: Reg, partial: Point | None) -> None:
        def extract(lane: Operand, _: list[Reg]) -> list[Reg]:
            self._write(self._lane_address(address, access, lane), self._lane(value, lane))
            return []

        if partial is None and self._is_strided(access):
            for lane in range(self.lanes):
                extract(lane, [])
        elif partial is None:
            self._write(address, value)
        elif self._has_masked_moves(access):
            operands = [value, address, self._mask(partial)]
            self.code.effect("llvm.intr.masked.store", operands, _UNALIGNED)
        else:
            assert partial.lanes_left is not None
            self.code.loop((0, partial.lanes_left, 1), extract)

    def _has_masked_moves(self, access: int) -> bool:
        """Narrow types have none on AVX2, and LLVM's expansion of them is slow to compile."""
        return not self._is_strided(access) and int(self._element(access)[1:]) >= 32


class ReferenceLoopNest(CpuLoopNest):
    """The same loops with torch-mlir's math ops left as they are, for the C library to compute."""

    def apply(self, op: str, args: list[Reg], element: str) -> Reg:
        if op.startswith(("math.", "arith.")):
            return self.code.map(op, *args, result=element)
        return super().apply(op, args, element)

    def _has_masked_moves(self, access: int) -> bool:
        return False
