"""How a GPU kernel reaches its parameters and its memory, in SPIR-V and in PTX."""

import contextlib
import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from eagerbackend._codegen.builder import Builder, Operand, Reg
from eagerbackend._core.target import Target

Body = Callable[[Reg, list[Reg]], Sequence[Reg]]


class Buffer(NamedTuple):
    number: int
    base: Reg
    element: str
    is_written: bool


class Shared(NamedTuple):
    """An array in workgroup memory."""

    handle: Reg
    element: str


def bytes_of(element: str) -> int:
    return int(element[1:]) // 8


class GpuBuilder(Builder, ABC):
    """A position counts elements. That of a vector is a multiple of its lanes."""

    BASE_TYPE: str

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, self.workgroup_bytes, self._taken = target, 0, 0

    def declarations(self) -> str:
        """What the finished function needs beside it in its module."""
        return ""

    def thread_number(self, *, by_subgroups: bool) -> Reg:
        """`by_subgroups`, its low bits are its lane."""
        return self.define("gpu.thread_id x", "index")

    @abstractmethod
    def _exchange_word(self, word: Reg, flipped: Reg) -> Reg: ...

    def exchange(self, value: Reg, flipped: Reg | int) -> Reg:
        """That of the lane whose number differs in these bits. The whole subgroup takes part."""
        flipped = self.const(flipped, "i32") if isinstance(flipped, int) else flipped.to("i32")
        bits = value.bitcast(f"i{value.bits}") if value.is_float else value
        other = self._exchange_word(bits.to("i32"), flipped).to(bits.element, signed=False)
        if value.bits == 64:
            other |= self._exchange_word((bits >> 32).to("i32"), flipped).to("i64") << 32
        return other.bitcast(value.element) if value.is_float else other

    @abstractmethod
    def word(self, number: int) -> Reg:
        """32 bits of the parameter block."""

    @abstractmethod
    def load(self, buffer: Buffer, position: Reg, lanes: int = 1) -> Reg: ...

    @abstractmethod
    def store(self, buffer: Buffer, position: Reg, value: Reg) -> None: ...

    @abstractmethod
    def _allocate(self, element: str, count: int) -> Reg: ...

    @abstractmethod
    def read(self, memory: Shared, position: Reg, count: int) -> list[Reg]:
        """Neighbours, aligned as a vector of them would be."""

    @abstractmethod
    def write(self, memory: Shared, position: Reg, values: Sequence[Reg]) -> None: ...

    def unrolled(self, count: int, body: Body, carried: Sequence[Reg]) -> list[Reg]:
        """A loop that should not stay one, which a Vulkan driver sees to. Its counter is an i32."""
        with self.each(self.const(0, "i32"), count, 1, values := list(carried)) as turn:
            values[:] = body(turn, values)
        return values

    def shared(self, element: str, count: int) -> Shared:
        memory = Shared(self._allocate(element, count), element)
        self._taken += -(-count * bytes_of(element) // 16) * 16
        self.workgroup_bytes = max(self.workgroup_bytes, self._taken)
        return memory

    @contextlib.contextmanager
    def briefly(self) -> Iterator[None]:
        """Workgroup memory that is taken inside is handed out again afterwards."""
        taken = self._taken
        yield
        self._taken = taken

    @property
    def free_bytes(self) -> int:
        return self.target.workgroup_bytes - self._taken

    def barrier(self) -> None:
        self.line("gpu.barrier")

    def lanes_of(self, value: Reg) -> list[Reg]:
        if value.lanes == 1:
            return [value]
        text = f"vector.extract {value.name}[{{}}] : {value.element} from {value.type}"
        return [self.define(text.format(lane), value.element) for lane in range(value.lanes)]

    def vector(self, lanes: Sequence[Reg]) -> Reg:
        if len(lanes) == 1:
            return lanes[0]
        return self.op("vector.from_elements", lanes, lanes[0].element, len(lanes))

    def packed(self, values: Sequence[Reg]) -> list[Reg]:
        """Neighbours in memory, as words of 32 bits."""
        words, each = [], 32 // values[0].bits
        for first in range(0, len(values), each):
            own = [x.bitcast("i32") if x.is_float else x for x in values[first : first + each]]
            shifted = [x.to("i32", signed=False) << i * x.bits for i, x in enumerate(own)]
            words.append(functools.reduce(operator.or_, shifted))
        return words


class SpirvBuilder(GpuBuilder):
    """Binding 0 is the parameter block, and the buffers follow. Bases are not used."""

    BASE_TYPE = "i32"

    def __init__(self, target: Target, *, converts_halves: bool) -> None:
        super().__init__(target)
        self.converts_halves = converts_halves  # with the device's own instructions
        self._parameters = Buffer(-1, self.const(0, "i32"), "i32", is_written=False)

    def thread_number(self, *, by_subgroups: bool) -> Reg:
        """Vulkan does not say how its own numbers fall into subgroups."""
        if not (by_subgroups and self.target.subgroup_size):
            return super().thread_number(by_subgroups=False)
        size, subgroup = self.target.subgroup_size, self.define("gpu.subgroup_id : index", "index")
        return subgroup.to("i32") * size + (
            self.define("gpu.lane_id", "index").to("i32") & size - 1
        )

    def _exchange_word(self, word: Reg, flipped: Reg) -> Reg:
        operands = f"{word.name}, {flipped.name} : i32, i32"
        return self.define(f"spirv.GroupNonUniformShuffleXor <Subgroup> {operands}", "i32")

    def word(self, number: int) -> Reg:
        return self.load(self._parameters, self.const(number, "i32"))

    def _place(self, buffer: Buffer, position: Reg, lanes: int) -> list[Reg]:
        item = buffer.element if lanes == 1 else f"vector<{lanes}x{buffer.element}>"
        kind = f"memref<?x{item}, #hal.descriptor_type<storage_buffer>>"
        length = self.const(2**31 // lanes - 1, "index").name
        subspan = f"hal.interface.binding.subspan layout(#layout) binding({buffer.number + 1})"
        binding = self.at_entry(f"{subspan} : {kind}{{{length}}}", kind)
        return [binding, (position // lanes).to("index")]

    def load(self, buffer: Buffer, position: Reg, lanes: int = 1) -> Reg:
        return self.op("memref.load", self._place(buffer, position, lanes), buffer.element, lanes)

    def store(self, buffer: Buffer, position: Reg, value: Reg) -> None:
        self.effect("memref.store", [value, *self._place(buffer, position, value.lanes)])

    def _allocate(self, element: str, count: int) -> Reg:
        kind = f"memref<{count}x{element}, #gpu.address_space<workgroup>>"
        return self.at_entry(f"memref.alloc() : {kind} // at {self._taken}", kind)

    def read(self, memory: Shared, position: Reg, count: int) -> list[Reg]:
        places = ((position + i).to("index") for i in range(count))
        return [self.op("memref.load", [memory.handle, at], memory.element) for at in places]

    def write(self, memory: Shared, position: Reg, values: Sequence[Reg]) -> None:
        for i, value in enumerate(values):
            self.effect("memref.store", [value, memory.handle, (position + i).to("index")])

    @contextlib.contextmanager
    def each(
        self, start: Operand, stop: Operand, step: Operand = 1, carried: list[Reg] | None = None
    ) -> Iterator[Reg]:
        """An `scf.for` would keep each value twice, and a driver give it two registers."""
        (start, stop, step), carried = self.unify(start, stop, step), carried or []
        with self._while(lambda counter, *_: counter < stop, state := [start, *carried]):
            counter, carried[:] = state[0], state[1:]
            following = counter + step
            yield counter
            state[:] = following, *carried
        carried[:] = state[1:]


class PooledSpirvBuilder(SpirvBuilder):
    """For cooperative matrices. Workgroup memory is one array of words, so that tiles of different
    types can take turns in it. Narrower elements are written by whole words. Under the memory model
    that the matrices bring, an access has to say that other threads may see it."""

    WORD = "!spirv.ptr<i32, Workgroup>"
    _POOL = "!spirv.ptr<!spirv.array<POOL_WORDS x i32>, Workgroup>"
    _ORDER = "<AcquireRelease|WorkgroupMemory|MakeAvailable|MakeVisible>"

    def _sized(self, text: str) -> str:
        return text.replace("POOL_WORDS", str(self.workgroup_bytes // 4))

    def declarations(self) -> str:
        return self._sized(f"spirv.GlobalVariable @pool : {self._POOL}")

    def text(self) -> str:
        return self._sized(super().text())

    def _allocate(self, element: str, count: int) -> Reg:
        return self.const(self._taken // 4, "i32")

    def address(self, memory: Shared, position: Reg, words_on: int = 0) -> Reg:
        pool = self.at_entry(f"spirv.mlir.addressof @pool : {self._POOL}", self._POOL)
        word = position // (4 // bytes_of(memory.element)) + memory.handle + words_on
        types = f"{self._POOL}, i32 -> {self.WORD}"
        return self.define(f"spirv.AccessChain {pool.name}[{word.name}] : {types}", self.WORD)

    def read(self, memory: Shared, position: Reg, count: int) -> list[Reg]:
        text = 'spirv.Load "Workgroup" {} ["NonPrivatePointer"] : i32'
        places = (self.address(memory, position, i) for i in range(count))
        words = [self.define(text.format(place.name), "i32") for place in places]
        return [word.bitcast("f32") for word in words] if memory.element == "f32" else words

    def write(self, memory: Shared, position: Reg, values: Sequence[Reg]) -> None:
        for i, word in enumerate(self.packed(values)):
            operands = f"{self.address(memory, position, i).name}, {word.name}"
            self.line(f'spirv.Store "Workgroup" {operands} ["NonPrivatePointer"] : i32')

    def barrier(self, scope: str = "Workgroup") -> None:
        self.line(f"spirv.ControlBarrier <{scope}>, <{scope}>, {self._ORDER}")


class PtxBuilder(GpuBuilder):
    """The parameter block is the kernel's arguments, and bases are addresses. Workgroup memory is
    given at launch: IREE would add up that of all kernels in an executable."""

    BASE_TYPE = "i64"
    _GLOBAL, _SHARED = "!llvm.ptr<1>", "!llvm.ptr<3>"

    def declarations(self) -> str:
        attributes = "{addr_space = 3 : i32, alignment = 128 : i64}"
        return f"llvm.mlir.global external @workgroup_memory() {attributes} : !llvm.array<0 x i8>"

    def _exchange_word(self, word: Reg, flipped: Reg) -> Reg:
        text = "shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;"
        return self.assembly(text, "=r,r,r", [word, flipped], ["i32"], is_collective=True)[0]

    def word(self, number: int) -> Reg:
        text = f"hal.interface.constant.load layout(#layout) ordinal({number}) : i32"
        return self.at_entry(text, "i32")

    def _moved(self, pointer: Reg, position: Reg, element: str) -> Reg:
        types = f"({pointer.type}, {position.type}) -> {pointer.type}, {element}"
        text = f"llvm.getelementptr inbounds {pointer.name}[{position.name}] : {types}"
        return self.define(text, pointer.type)

    def address(self, memory: Buffer | Shared, position: Reg) -> Reg:
        if isinstance(memory, Shared):
            return self._moved(memory.handle, position.to("i32"), memory.element)
        start = self.op("llvm.inttoptr", [memory.base], self._GLOBAL)
        return self._moved(start, position, memory.element)

    def _load(self, memory: Buffer | Shared, position: Reg, lanes: int, more: str = "") -> Reg:
        props = f"alignment = {min(bytes_of(memory.element) * lanes, 16)} : i64{more}"
        return self.op("llvm.load", [self.address(memory, position)], memory.element, lanes, props)

    def load(self, buffer: Buffer, position: Reg, lanes: int = 1) -> Reg:
        return self._load(buffer, position, lanes, "" if buffer.is_written else ", invariant")

    def store(self, buffer: Buffer | Shared, position: Reg, value: Reg) -> None:
        props = f"alignment = {min(bytes_of(value.element) * value.lanes, 16)} : i64"
        self.effect("llvm.store", [value, self.address(buffer, position)], props)

    def _allocate(self, element: str, count: int) -> Reg:
        start = self.at_entry(
            f"llvm.mlir.addressof @workgroup_memory : {self._SHARED}", self._SHARED
        )
        place = f"{start.name}[{self._taken}] : ({self._SHARED}) -> {self._SHARED}, i8"
        return self.at_entry(f"llvm.getelementptr {place}", self._SHARED)

    def read(self, memory: Shared, position: Reg, count: int) -> list[Reg]:
        return self.lanes_of(self._load(memory, position, count))

    def write(self, memory: Shared, position: Reg, values: Sequence[Reg]) -> None:
        self.store(memory, position, self.vector(values))

    def unrolled(self, count: int, body: Body, carried: Sequence[Reg]) -> list[Reg]:
        for turn in range(count):
            carried = body(self.const(turn, "i32"), list(carried))
        return list(carried)

    def assembly(
        self,
        text: str,
        constraints: str,
        operands: Sequence[Reg],
        results: Sequence[str] = (),
        *,
        is_collective: bool = False,
    ) -> list[Reg]:
        """One PTX statement. One that clobbers memory, or that a warp does together, stays put."""
        kind = results[0] if len(results) == 1 else f"!llvm.struct<({', '.join(results)})>"
        names, types = (
            ", ".join(getattr(x, field) for x in operands) for field in ("name", "type")
        )
        effects = "has_side_effects" * (is_collective or "~{memory}" in constraints)
        line = f'llvm.inline_asm {effects} "{text}", "{constraints}" {names} : ({types}) -> '
        if not results:
            self.line(line + "()")
            return []
        whole = self.define(line + kind, kind)
        if len(results) == 1:
            return [whole]
        part = f"llvm.extractvalue {whole.name}[{{}}] : {kind}"
        return [self.define(part.format(i), element) for i, element in enumerate(results)]
