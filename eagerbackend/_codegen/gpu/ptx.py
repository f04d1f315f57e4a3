"""How a kernel for CUDA reaches its parameters and its memory."""

from collections.abc import Sequence

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.builders import Body, Buffer, GpuBuilder, Shared, bytes_of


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
