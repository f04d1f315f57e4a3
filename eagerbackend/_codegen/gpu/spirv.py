"""How a kernel for Vulkan reaches its parameters and its memory."""

import contextlib
from collections.abc import Iterator, Sequence

from eagerbackend._codegen.builder import Operand, Reg
from eagerbackend._codegen.gpu.builders import Buffer, GpuBuilder, Shared, bytes_of
from eagerbackend._core.target import Target


class SpirvBuilder(GpuBuilder):
    """Binding 0 is the parameter block, and the buffers follow. Bases are not used."""

    BASE_TYPE = "i32"

    def __init__(self, target: Target, *, converts_halves: bool) -> None:
        super().__init__(target)
        self.converts_halves = converts_halves  # with the device's own instructions
        self._parameters = Buffer(-1, self.const(0, "i32"), "i32", is_written=False)

    def map(self, name: str, *operands: Operand, result: str = "", props: str = "") -> Reg:
        """A driver may assume that SPIR-V's own `abs` meets neither NaN nor infinity."""
        if name != "math.absf":
            return super().map(name, *operands, result=result, props=props)
        (x,) = self.unify(*operands)
        return (x.bitcast(f"i{x.bits}") & (1 << x.bits - 1) - 1).bitcast(x.element)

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
