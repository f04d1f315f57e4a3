"""Loads compiled modules into IREE's runtime, which is imported on first use."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple


@functools.cache
def runtime() -> Any:
    """The native part of `iree.runtime`. The rest imports ml_dtypes, which can take a second."""
    from iree._runtime.libs import _runtime

    _runtime.disable_leak_checker()  # tensors may outlive the interpreter's teardown
    return _runtime


@functools.cache
def _instance() -> Any:
    return runtime().VmInstance()


def brief(error: Exception) -> str:
    """IREE's message without the places in its source."""
    return re.sub(r"\S+\.\w+:\d+: ", "", str(error)).splitlines()[0]


class Entry(NamedTuple):
    """A function of a loaded module."""

    context: Any
    module: Any
    function: Any

    def sibling(self, name: str) -> "Entry":
        return self._replace(function=self.module.lookup_function(name))

    def call(self, integers: Sequence[int], objects: Sequence[Any]) -> None:
        inputs = runtime().VmVariantList(len(integers) + len(objects))
        for integer in integers:
            inputs.push_int(integer)
        for one in objects:
            inputs.push_ref(one)
        self.context.invoke(self.function, inputs, runtime().VmVariantList(0))


class Driver:
    """One HAL device. Callers serialise all use of it."""

    def __init__(self, hal_device: Any) -> None:
        self.device = hal_device
        self._hal = runtime().create_hal_module(_instance(), hal_device)
        self._module = functools.lru_cache(maxsize=64)(self._load_module)  # kernels share modules

    def _load_module(self, flatbuffer: bytes) -> tuple[Any, Any]:
        module = runtime().VmModule.copy_buffer(_instance(), flatbuffer)
        return runtime().VmContext(_instance(), [self._hal, module]), module

    def load(self, binary: bytes) -> Entry:
        return Entry(*self._module(binary[1:]), None).sibling(f"launch{binary[0]}")

    @functools.cached_property
    def _subspan(self) -> tuple[Any, Any]:
        return runtime().VmContext(_instance(), [self._hal]), self._hal.lookup_function(
            "buffer.subspan"
        )

    def part_of(self, buffer: Any, offset: int, nbytes: int) -> Any:
        """It keeps `buffer` alive. Python has this call only through the HAL's own module."""
        rt, (context, function) = runtime(), self._subspan
        inputs, outputs = rt.VmVariantList(3), rt.VmVariantList(1)
        inputs.push_ref(buffer)
        inputs.push_int(offset)
        inputs.push_int(nbytes)
        context.invoke(function, inputs, outputs)
        return outputs.get_as_object(0, rt.HalBuffer)
