"""The stream of a CUDA device. Its kernels are PTX, whose one argument is their parameter block."""

import ctypes
import functools
import os
import re
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from eagerbackend._devices import cuda_driver as driver
from eagerbackend._devices.cuda_driver import Word
from eagerbackend._devices.device import Buffer
from eagerbackend._devices.gpu import STAGING_BYTES

_NON_BLOCKING, _WITHOUT_TIMING, _MOST_WORKGROUP_MEMORY = 1, 2, 8
_BLOCK, _BLOCK_SIZE = 1, 2  # keys of a launch's extra arguments
_NOT_STARTED = 3


class _Module:
    def __init__(self, ptx: bytes) -> None:
        self.handle = driver.result_of("cuModuleLoadData", ptx)


class Entry(NamedTuple):
    function: int
    threads: int
    workgroup_bytes: int
    module: _Module


class _Staging:
    """Pinned memory, which is free again once the stream has passed its event."""

    def __init__(self) -> None:
        self.address = driver.result_of("cuMemHostAlloc", Word(STAGING_BYTES), 0).value
        self.event = driver.result_of("cuEventCreate", _WITHOUT_TIMING)


class CudaStream:
    def __init__(self, context: Word) -> None:
        self._context, self._handle = context, driver.result_of("cuStreamCreate", _NON_BLOCKING)
        self._stagings, self._staged = [_Staging(), _Staging()], 0
        self._module = functools.lru_cache(maxsize=64)(self._load_module)  # kernels share modules
        self._loaded: dict[weakref.ref[_Module], Word] = {}
        # The status of a launch that failed in the C++ module, perhaps in the middle of an op.
        self._failure = ctypes.c_int()
        os.register_at_fork(after_in_child=lambda: setattr(self._failure, "value", _NOT_STARTED))

    def addresses(self) -> list[int]:
        """For the C++ module, in the order of its `CudaDriver`."""
        functions = (
            "cuLaunchKernel cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuMemAlloc_v2 cuMemFree_v2"
        )
        handles = self._context.value, self._handle.value, ctypes.addressof(self._failure)
        return [*map(driver.address_of, functions.split()), *handles]

    def wait(self) -> None:
        driver.call("cuStreamSynchronize", self._handle)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        driver.call("cuMemcpyAsync", Word(target), Word(source), Word(nbytes), self._handle)

    def upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        """The caller's memory may be pinned too, and the GPU would then read it late."""
        if self._staged + nbytes > STAGING_BYTES:
            driver.call("cuEventRecord", self._stagings[0].event, self._handle)
            driver.call("cuEventSynchronize", self._stagings[1].event)
            self._stagings, self._staged = self._stagings[::-1], 0
        place = self._stagings[0].address + self._staged
        ctypes.memmove(place, address, nbytes)
        self._staged += nbytes + -nbytes % 64
        self.copy(buffer.address + offset, place, nbytes)

    def download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        self.copy(address, buffer.address + offset, nbytes)
        self.wait()

    def _load_module(self, ptx: bytes) -> _Module:
        for unused in [module for module in self._loaded if module() is None]:
            self.wait()
            driver.call("cuModuleUnload", self._loaded.pop(unused))
        module = _Module(ptx)
        self._loaded[weakref.ref(module)] = module.handle
        return module

    def load(self, binary: bytes) -> Entry:
        name, module = b"kernel%d" % binary[0], self._module(binary[1:])
        needs = re.search(rb"// %s takes (\d+) threads and (\d+) bytes" % name, binary)
        assert needs is not None
        threads, nbytes = map(int, needs.groups())
        function = driver.result_of("cuModuleGetFunction", module.handle, name)
        driver.call("cuFuncSetAttribute", function, _MOST_WORKGROUP_MEMORY, nbytes)
        return Entry(function.value, threads, nbytes, module)

    def launch(
        self, entry: Entry, grid: tuple[int, int], block: Any, buffers: Sequence[Buffer], work: int
    ) -> None:
        driver.check("cuLaunchKernel", self._failure.value)
        size = Word(len(block))
        extra = (Word * 5)(_BLOCK, ctypes.addressof(block), _BLOCK_SIZE, ctypes.addressof(size))
        shape = *grid, 1, entry.threads, 1, 1, entry.workgroup_bytes
        driver.call("cuLaunchKernel", Word(entry.function), *shape, self._handle, None, extra)
