"""The loop nest for GPUs: one thread for each kept point and part.

With `lanes`, a thread takes that many neighbours along memory, as one vector.
"""

import functools
from collections.abc import Callable, Sequence

from eagerbackend._codegen.builder import Reg, mlir_type
from eagerbackend._codegen.gpu import arithmetic
from eagerbackend._codegen.gpu.builders import Buffer, GpuBuilder
from eagerbackend._codegen.gpu.spirv import SpirvBuilder
from eagerbackend._codegen.loops import LoopNest, Point, Visit, accumulated
from eagerbackend._core.dtypes import HALVES
from eagerbackend._core.kernel import GPU_GRID_WIDTH, GPU_WORKGROUP, Kernel, Store


class GpuLoopNest(LoopNest):
    """The schedule starts with the launch's first workgroup, and the end of them."""

    code: GpuBuilder
    compensates = True
    threads = GPU_WORKGROUP
    workgroups_at_once = 1  # on a CUDA multiprocessor, which limits their registers

    def __init__(self, kernel: Kernel, code: GpuBuilder) -> None:
        super().__init__(kernel, code)
        self.integer = "i64" if kernel.is_wide else "i32"
        self.base_type = code.BASE_TYPE
        self.lanes, self.vector_dim = kernel.lanes, kernel.vector_dim

    def write(self) -> str:
        code, kernel = self.code, self.kernel
        self.read_parameters()
        written = {kernel.accesses[store.access].buffer for store in kernel.stores}
        self.buffers = [
            Buffer(i, self.bases[i], "i8" if dtype == "bool" else mlir_type(dtype), i in written)
            for i, dtype in enumerate(kernel.buffers)
        ]
        x, y = (code.define(f"hal.interface.workgroup.id[{i}] : index", "index") for i in (0, 1))
        local = code.thread_number(by_subgroups=kernel.uses_subgroups)
        local = local.to(self.integer) & (self.threads - 1)
        group = y.to(self.integer) * GPU_GRID_WIDTH + x.to(self.integer) + self.schedule[0]
        code.either(group < self.schedule[1], lambda: self.workgroup(group, local))
        return code.text()

    def workgroup(self, group: Reg, thread: Reg) -> None:
        thread = group * self.threads + thread
        self.code.either(thread < self.steps(self.kept) * self.parts, lambda: self._thread(thread))

    def _thread(self, thread: Reg) -> None:
        """Neighbouring threads take neighbouring rows."""
        part, row = thread.like(0), thread
        if self.kernel.split:
            part, row = thread // self.steps(self.kept), thread % self.steps(self.kept)
        self.share: tuple[Reg, Reg | int] = part, self.parts if self.kernel.split else 1
        self.compute_row(Point(self.step_at(row, self.kept)), part)

    def steps(self, dims: Sequence[int]) -> Reg:
        """How many vectors these dimensions have."""
        return self.count(dims) // (self.lanes if self.vector_dim in dims else 1)

    def step_at(self, step: Reg, dims: Sequence[int]) -> dict[int, Reg]:
        """The coordinates of its first lane."""
        return self.unravel(step * (self.lanes if self.vector_dim in dims else 1), dims)

    def over_reduced(self, point: Point, visit: Visit, carried: list[Reg]) -> list[Reg]:
        (first, stride), end = self.share, self.steps(self.reduced)
        if bounded := self.kernel.first("bounded"):
            end = point.values[bounded.args[1]].to(self.integer).at_most(end)
        with self.code.each(first, end, stride, carried) as step:
            carried[:] = visit(point.inside(self.step_at(step, self.reduced)), carried)
        return carried

    def compute(self, position: int, point: Point) -> Reg:
        node = self.kernel.nodes[position]
        if (node.op, node.attr) == ("const", "0.0") and isinstance(self.code, SpirvBuilder):
            # Lavapipe folds `x * 0` and `x + 0` whatever it is told, so a zero is found at launch.
            return (self.parts >> (self.parts.bits - 1)).to(node.dtype)
        if node.op == "bounded":
            return point.values[node.args[0]]
        return super().compute(position, point)

    def apply(self, op: str, args: list[Reg], element: str) -> Reg:
        return arithmetic.apply(self.code, op, args, element, super().apply)

    def parameter(self, slot: int, element: str) -> Reg:
        low = self.code.word(2 * slot)
        if element[1:] == "64":
            low = low.to("i64", signed=False) | (self.code.word(2 * slot + 1).to("i64") << 32)
        return low.bitcast(element) if element[0] == "f" else low

    def buffer_of(self, access: int) -> Buffer:
        return self.buffers[self.kernel.accesses[access].buffer]

    def _positions(self, access: int, point: Point, shift: Reg | None = None) -> list[Reg]:
        """One for each lane, unless all have the same."""
        first, stride = self.position(access, point), self.strides[access][self.vector_dim]
        moves = self.lanes > 1 and self.kernel.accesses[access].strides[self.vector_dim]
        own = [first + stride * lane for lane in range(self.lanes)] if moves else [first]
        if shift is None:
            return own
        return self.code.lanes_of(self.code.vector(own) + shift.to(self.integer))

    def _is_contiguous(self, access: int) -> bool:
        return self.lanes > 1 and self.kernel.accesses[access].strides[self.vector_dim] == 1

    def load_all(self, nodes: list[int], point: Point) -> list[Reg]:
        return [self._load_node(i, point) for i in nodes]

    def _load_node(self, position: int, point: Point) -> Reg:
        code, node = self.code, self.kernel.nodes[position]
        if node.op == "index":
            return code.vector(self._positions(node.attr, point)).to(node.dtype)
        buffer, shift = self.buffer_of(node.attr), point.values[node.args[0]] if node.args else None
        if shift is None and self._is_contiguous(node.attr):
            value = code.load(buffer, self.position(node.attr, point), self.lanes)
        else:
            places = self._positions(node.attr, point, shift)
            value = code.vector([code.load(buffer, place) for place in places])
        return value.ne(0) if node.dtype == "i1" else value

    def store_all(self, stores: Sequence[Store], point: Point, shift: Reg | None) -> None:
        """`shift` leads to a part's results. A kernel whose stores have their own has one lane."""
        code = self.code
        for store in stores:
            moved = shift if store.shift is None else point.values[store.shift]
            buffer = self.buffer_of(store.access)
            places = self._positions(store.access, point, moved)
            whole = point.values[store.value].to(buffer.element).spread(len(places))
            values = [whole] if self._is_contiguous(store.access) else code.lanes_of(whole)
            for place, value in zip(places, values, strict=False):
                present = functools.partial(code.load, buffer, place, value.lanes)
                code.store(buffer, place, self._accumulated(store, present, value))

    def _accumulated(self, store: Store, present: Callable[[], Reg], value: Reg) -> Reg:
        """A half is held as its bits, and is rounded after each term."""
        dtype = self.dtype_of(store.access)
        if dtype not in HALVES or not store.accumulate:
            return accumulated(store, present, value)
        total, term = (self.apply(f"widen_{dtype}", [x], "f32") for x in (present(), value))
        return self.apply(f"round_to_{dtype}", [accumulated(store, lambda: total, term)], "i16")


class ExchangingNest(GpuLoopNest):
    """Each row starts a block of lanes. The threads past its end, or past the last row, repeat the
    last point's work, since a subgroup exchanges values only as a whole."""

    def workgroup(self, group: Reg, thread: Reg) -> None:
        exchange, (*outer, last) = self.kernel.first("exchange"), self.kept
        assert exchange is not None
        thread, length, rows = group * self.threads + thread, self.sizes[last], self.count(outer)
        padded = (length + (exchange.attr - 1)) & -exchange.attr
        row, place = thread // padded, thread % padded
        self._exists = (row < rows) & (place < length)
        coordinates = self.unravel(row.at_most(rows - 1), outer) | {last: place.at_most(length - 1)}
        self.compute_row(Point(coordinates), thread.like(0))

    def compute(self, position: int, point: Point) -> Reg:
        node = self.kernel.nodes[position]
        if node.op == "exchange":
            return self.code.exchange(*(point.values[arg] for arg in node.args))
        return super().compute(position, point)

    def store_all(self, stores: Sequence[Store], point: Point, shift: Reg | None) -> None:
        self.code.either(self._exists, functools.partial(super().store_all, stores, point, shift))
