"""What a GPU kernel can do with its parameters, its memory and its subgroup."""

import contextlib
import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from eagerbackend._codegen.builder import Builder, Reg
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
