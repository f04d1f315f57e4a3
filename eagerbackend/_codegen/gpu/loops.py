"""The loop nest for GPUs: one thread for each kept point and part.

Threads never talk to each other, so the code is right for any subgroup size.
"""

from collections.abc import Sequence

from eagerbackend._codegen.builder import GpuBuilder, Reg, mlir_type
from eagerbackend._codegen.loops import LoopNest, Point, Visit
from eagerbackend._codegen.mathlib.floats import is_finite, split_significand
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import GPU_GRID_WIDTH, GPU_WORKGROUP, Kernel, Store, Target


def _corrected_quotient(quotient: Reg, a: Reg, b: Reg) -> Reg:
    """A driver may multiply by a reciprocal, and then 41 / 41 is less than 1. Nor need it fuse a
    multiply-add, so the remainder is taken in exact pieces. Those of a tiny `a` would underflow."""
    rest, pieces = a, split_significand(b)
    for x in split_significand(quotient):
        for y in pieces:
            rest -= x * y
    corrected = quotient + rest / b
    return (is_finite(corrected) & rest.ne(0.0) & (abs(a) > 2.0**-100) & quotient.ne(0.0)).pick(
        corrected, quotient
    )


class GpuLoopNest(LoopNest):
    """Binding 0 is the parameter block, and the buffers follow. Bases are offsets in bytes.

    The schedule starts with the launch's first workgroup, and the end of them.
    """

    compensates = True

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, GpuBuilder())
        self.integer = "i64" if kernel.is_wide else "i32"
        self._longest = 2**40 if kernel.is_wide and target.backend == "cuda" else 2**31 - 1
        self._divides_roughly = target.backend == "vulkan"
        self._elements = ["i8" if dtype == "bool" else mlir_type(dtype) for dtype in kernel.buffers]

    def write(self) -> str:
        code = self.code
        self.read_parameters()
        x, y = (code.define(f"hal.interface.workgroup.id[{i}] : index", "index") for i in (0, 1))
        local = code.define("gpu.thread_id x", "index").to(self.integer)
        group = y.to(self.integer) * GPU_GRID_WIDTH + x.to(self.integer) + self.schedule[0]

        def run() -> list[Reg]:
            self.workgroup(group, local)
            return []

        code.branch(group < self.schedule[1], run)
        return code.text()

    def workgroup(self, group: Reg, thread: Reg) -> None:
        thread = group * GPU_WORKGROUP + thread
        self.code.branch(thread < self.count(self.kept) * self.parts, lambda: self._thread(thread))

    def _thread(self, thread: Reg) -> list[Reg]:
        """Neighbouring threads take neighbouring rows."""
        part, row = thread.like(0), thread
        if self.kernel.split:
            part, row = thread // self.count(self.kept), thread % self.count(self.kept)
        self.share: tuple[Reg, Reg | int] = part, self.parts if self.kernel.split else 1
        self.compute_row(Point(self.unravel(row, self.kept)), part)
        return []

    def over_reduced(self, point: Point, visit: Visit, carried: list[Reg]) -> list[Reg]:
        def body(flat: Reg, carried: list[Reg]) -> Sequence[Reg]:
            return visit(point.inside(self.unravel(flat, self.reduced)), carried)

        first, step = self.share
        return self.code.loop((first, self.count(self.reduced), step), body, carried)

    def apply(self, op: str, args: list[Reg], element: str) -> Reg:
        result = super().apply(op, args, element)
        if op == "arith.divf" and element == "f32" and self._divides_roughly:
            return _corrected_quotient(result, *args)
        if op == "math.sqrt" and element == "f32":  # GPUs approximate it; a Newton step mends that
            correction = (-result).fma(result, args[0]) / (result + result)
            return is_finite(correction).pick(result + correction, result)
        if op != "math.fma":
            return result
        # Vulkan need not fuse it, and then the product alone could overflow.
        a, b, c = args
        rescaled = (a * 0.25).fma(b, c * 0.25) * 4.0
        only_addend = is_finite(a) & is_finite(b) & ~is_finite(c)
        return is_finite(result).pick(result, only_addend.pick(c, rescaled))

    def parameter(self, slot: int, element: str) -> Reg:
        low = self.load(0, "i32", self.code.const(2 * slot, "i32"))
        if element[1:] == "64":
            high = self.load(0, "i32", self.code.const(2 * slot + 1, "i32"))
            low = low.to("i64", signed=False) | (high.to("i64") << 32)
        return low.bitcast(element) if element[0] == "f" else low

    def load_all(self, nodes: list[int], point: Point) -> list[Reg]:
        return [self._load_node(i, point) for i in nodes]

    def _load_node(self, position: int, point: Point) -> Reg:
        node = self.kernel.nodes[position]
        if node.op == "index":
            return self.position(node.attr, point).to(node.dtype)
        shift = point.values[node.args[0]] if node.args else None
        value = self.load(*self.locate(node.attr, point, shift))
        return value.ne(0) if node.dtype == "i1" else value

    def store_all(self, stores: Sequence[Store], point: Point, shift: Reg | None) -> None:
        for store in stores:
            moved = shift if store.shift is None else point.values[store.shift]
            binding, element, position = self.locate(store.access, point, moved)
            value = point.values[store.value].to(element)
            if store.accumulate:
                value = self.load(binding, element, position) + value
            self.store(binding, element, position, value)

    def store(self, binding: int, element: str, position: Reg, value: Reg) -> None:
        operands = [value, self._binding(binding, element), position.to("index")]
        self.code.effect("memref.store", operands)

    def locate(self, access: int, point: Point, shift: Reg | None) -> tuple[int, str, Reg]:
        buffer = self.kernel.accesses[access].buffer
        base = self.bases[buffer] // ITEMSIZE[self.kernel.buffers[buffer]]
        position = base + self.position(access, point)
        position = position if shift is None else position + shift.to(self.integer)
        return buffer + 1, self._elements[buffer], position

    def _binding(self, binding: int, element: str) -> Reg:
        kind = f"memref<?x{element}, #hal.descriptor_type<storage_buffer>>"
        length = self.code.const(self._longest, "index").name
        subspan = f"hal.interface.binding.subspan layout(#layout) binding({binding})"
        return self.code.at_entry(f"{subspan} : {kind}{{{length}}}", kind)

    def load(self, binding: int, element: str, position: Reg) -> Reg:
        operands = [self._binding(binding, element), position.to("index")]
        return self.code.op("memref.load", operands, element)
