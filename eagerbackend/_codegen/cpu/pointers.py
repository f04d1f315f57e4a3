"""What CPU kernels have beyond arithmetic: pointers, scratch memory, and functions."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from eagerbackend._codegen.builder import Builder, Reg, mlir_type
from eagerbackend._codegen.mathlib import ROUTINES, halves
from eagerbackend._core.contraction import vector_lanes
from eagerbackend._core.dtypes import HALVES, ITEMSIZE
from eagerbackend._core.kernel import TILE_BYTES
from eagerbackend._core.target import Target

POINTER = "!llvm.ptr"
CACHE_LINE = 64
_UNALIGNED = "alignment = 1 : i64"
_DYNAMIC_INDEX = "rawConstantIndices = array<i32: -2147483648>"

Count = Reg | int


class CpuBuilder(Builder):
    """The kernels of a module share `functions`, which has the text of each by its name."""

    def __init__(self, target: Target, functions: dict[str, str]) -> None:
        super().__init__()
        self.target, self.functions = target, functions
        self.is_reference = target.backend == "refbackend"  # which leaves math to libm
        self._tile_bytes = 0

    def lanes_of(self, dtype: str) -> int:
        return vector_lanes(self.target, dtype)

    def count(self, value: Count) -> Reg:
        return value if isinstance(value, Reg) else self.const(value, "i64")

    def tile(self, dtype: str, count: int) -> Pointer:
        """In this thread's scratch memory, which starts at ``%tiles``. A stack may be too small."""
        start = self._tile_bytes
        self._tile_bytes += -(-count * ITEMSIZE[dtype] // CACHE_LINE) * CACHE_LINE
        if self._tile_bytes > TILE_BYTES:
            raise ValueError("the kernel's tiles do not fit in a thread's scratch memory")
        text = f"llvm.getelementptr %tiles[{start}] : ({POINTER}) -> {POINTER}, i8"
        return Pointer(self.at_entry(text, POINTER), dtype)

    def spilled(self, dtype: str, lanes: int) -> Pointer:
        """Room for one vector, on the stack."""
        size, unique = self.count(lanes).name, self.fresh(dtype).name
        text = f"llvm.alloca {size} x {mlir_type(dtype)} {{alignment = {CACHE_LINE} : i64}}"
        return Pointer(self.at_entry(f"{text} : (i64) -> {POINTER} // {unique}", POINTER), dtype)

    def lane_numbers(self, element: str, lanes: int) -> Reg:
        return self.const(list(range(lanes)), element, lanes)

    def first_lanes(self, count: Reg, lanes: int) -> Reg:
        return self.lane_numbers("i32", lanes) < count.to("i32")

    def lane(self, vector: Reg, lane: Count) -> Reg:
        return self.op("llvm.extractelement", [vector, self.count(lane)], vector.element)

    def across(self, combine: Callable[[Reg, Reg], Reg], vector: Reg) -> Reg:
        while vector.lanes > 2:
            half = vector.lanes // 2
            vector = combine(*(vector.shuffle(vector, range(at, at + half)) for at in (0, half)))
        return combine(self.lane(vector, 0), self.lane(vector, 1))


@dataclass(frozen=True, eq=False)
class Pointer:
    """A `step` is the distance between lanes, and a `count` says how many of them exist."""

    address: Reg
    dtype: str

    @staticmethod
    def at_address(address: Reg, dtype: str) -> Pointer:
        return Pointer(address.code.op("llvm.inttoptr", [address], POINTER), dtype)

    @property
    def code(self) -> CpuBuilder:
        assert isinstance(self.address.code, CpuBuilder)
        return self.address.code

    @property
    def element(self) -> str:
        return "i8" if self.dtype == "bool" else mlir_type(self.dtype)

    def __add__(self, count: Count) -> Pointer:
        operands = [self.address, self.code.count(count)]
        props = f"elem_type = {self.element}, {_DYNAMIC_INDEX}"
        return Pointer(self.code.op("llvm.getelementptr", operands, POINTER, 1, props), self.dtype)

    def as_integer(self) -> Reg:
        return self.code.op("llvm.ptrtoint", [self.address], "i64")

    def read(self, lanes: int = 1, step: Count = 1, count: Reg | None = None) -> Reg:
        """Missing lanes are zero, or repeat the last that exists."""
        code, element = self.code, self.element
        if count is None and (lanes == 1 or step == 1):
            return code.op("llvm.load", [self.address], element, lanes, _UNALIGNED)
        if self.has_masked_moves and isinstance(step, int) and step in (1, 2):
            span = (code.count(count or lanes) - 1) * step + 1
            wide = self.read_where(code.first_lanes(span, lanes * step))
            return wide.shuffle(wide, range(0, lanes * step, step))
        if count is not None and step == 1:  # a loop is slow, but quick to compile
            with code.each(0, count, 1, so_far := [code.const(0, element, lanes)]) as lane:
                so_far[0] = self._inserted(so_far[0], lane, step * lane)
            return so_far[0]
        vector = code.const(0, element, lanes)
        for i in range(lanes):
            source = i if count is None else (count - 1).at_most(i)
            vector = self._inserted(vector, i, step * source)
        return vector

    def _inserted(self, vector: Reg, lane: Count, offset: Count) -> Reg:
        operands = [vector, (self + offset).read(), self.code.count(lane)]
        return self.code.op("llvm.insertelement", operands, self.element, vector.lanes)

    def gather(self, offsets: Reg, count: Reg) -> Reg:
        """Missing lanes repeat the first. A processor's own gathers are no faster."""
        code, lanes = self.code, offsets.lanes
        offsets = code.first_lanes(count, lanes).pick(offsets, code.lane(offsets, 0))
        vector = code.const(0, self.element, lanes)
        for lane in range(lanes):
            vector = self._inserted(vector, lane, code.lane(offsets, lane))
        return vector

    def read_where(self, mask: Reg, step: int = 1) -> Reg:
        """Other lanes are zero, and their memory need not exist."""
        if step > 1:
            wide = self.read_where(_spaced(mask, step))
            return wide.shuffle(wide, range(0, wide.lanes, step))
        operands = [self.address, mask, self.code.const(0, self.element, mask.lanes)]
        return self.code.op(
            "llvm.intr.masked.load", operands, self.element, mask.lanes, self._alignment
        )

    @property
    def _alignment(self) -> str:
        """The alignment of a masked move, whose type differs between the two releases of MLIR."""
        return _UNALIGNED.replace("i64", "i32") if self.code.is_reference else _UNALIGNED

    def write(self, value: Reg, step: Count = 1, count: Reg | None = None) -> None:
        code = self.code

        def extract(lane: Count) -> None:
            (self + step * lane).write(code.lane(value, lane))

        if count is None and (value.lanes == 1 or step == 1):
            code.effect("llvm.store", [value, self.address], _UNALIGNED)
        elif count is None:
            [*map(extract, range(value.lanes))]
        elif self.has_masked_moves and step == 1:
            self.write_where(value, code.first_lanes(count, value.lanes))
        else:
            with code.each(0, count) as lane:
                extract(lane)

    def write_where(self, value: Reg, mask: Reg) -> None:
        self.code.effect("llvm.intr.masked.store", [value, self.address, mask], self._alignment)

    @property
    def has_quick_masked_stores(self) -> bool:
        """AMD's processors take those of AVX2 an element at a time."""
        return self.code.target.vector_bytes == 64

    @property
    def has_masked_moves(self) -> bool:
        """NEON has none, nor AVX2 for narrow types. LLVM's expansion of them is slow to compile."""
        target = self.code.target
        return (ITEMSIZE[self.dtype] >= 4 and not target.is_arm) or target.vector_bytes == 64

    def widened(self, value: Reg) -> Reg:
        """What was read here, in the type that it is computed in."""
        if self.dtype == "f16":
            return value.bitcast("f16").to("f32")
        return halves.widen_bf16(value) if self.dtype == "bf16" else value

    def rounded(self, value: Reg) -> Reg:
        return ROUTINES[f"round_to_{self.dtype}"](value) if self.dtype in HALVES else value

    def read_up_to(self, lanes: int, left: Reg, step: Count = 1) -> Reg:
        """A widened vector, from a row that has `left` more elements."""
        whole, part = lambda: [self.read(lanes, step)], lambda: [self.read(lanes, step, left)]
        return self.widened(self.code.branch(left >= lanes, whole, part)[0])

    def write_up_to(self, value: Reg, left: Reg, step: Count = 1) -> None:
        value = self.rounded(value)
        whole, part = lambda: self.write(value, step), lambda: self.write(value, step, left)
        self.code.either(left >= value.lanes, whole, part)

    def prefetch(self, *, level: int, to_write: bool = False) -> None:
        """Into the first or the second cache. Any address is allowed. `to_write` takes the line
        from the other cores, for which each store would otherwise wait in turn."""
        props = f"rw = {int(to_write)} : i32, hint = {4 - level} : i32, cache = 1 : i32"
        self.code.effect("llvm.intr.prefetch", [self.address], props)


def _spaced(vector: Reg, step: int) -> Reg:
    """With zeros after each lane."""
    places = range(vector.lanes * step)
    return vector.shuffle(vector.like(0), [vector.lanes if i % step else i // step for i in places])


class Matrix(NamedTuple):
    start: Pointer
    row_stride: Count
    column_stride: Count = 1

    def at(self, row: Count, column: Count = 0) -> Pointer:
        return self.start + (row * self.row_stride + column * self.column_stride)

    def from_(self, row: Count, column: Count = 0) -> Matrix:
        return self._replace(start=self.at(row, column))

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.start, self.column_stride, self.row_stride)


def _map_registers(change: Callable[[Reg], Any], value: Any) -> Any:
    if isinstance(value, Pointer):
        return Pointer(change(value.address), value.dtype)
    if isinstance(value, tuple):
        items = [_map_registers(change, item) for item in value]
        return getattr(value, "_make", tuple)(items)
    return change(value) if isinstance(value, Reg) else value


def outlined(write: Callable[..., None]) -> Callable[..., None]:
    """Make a function of what `write` writes, so that a module compiles it once. Its registers
    are the parameters, and each choice of its other arguments gets a function of its own."""

    def call(*arguments: Any) -> None:
        given: list[Reg] = []
        _map_registers(given.append, arguments)
        code = given[0].code
        assert isinstance(code, CpuBuilder)
        description = repr(_map_registers(lambda reg: reg.type, arguments))
        variant = hashlib.sha256(description.encode()).hexdigest()[:8]
        name = f"{write.__name__}_{variant}"
        if name not in code.functions:
            inner = CpuBuilder(code.target, code.functions)
            parameters = [inner.fresh(reg.element, reg.lanes) for reg in given]
            unused = iter(parameters)
            write(*_map_registers(lambda _: next(unused), arguments))
            signature = ", ".join(f"{reg.name}: {reg.type}" for reg in parameters)
            header = f"func.func private @{name}({signature}) attributes {{no_inline}}"
            code.functions[name] = f"{header} {{\n{inner.text()}\nreturn\n}}\n"
        code.effect("func.call", given, f"callee = @{name}")

    return call
