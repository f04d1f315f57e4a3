"""The "cuda" devices, straight on NVIDIA's driver. They do not need a CUDA build of torch."""

import contextlib
import ctypes
from typing import Any

from eagerbackend._core.errors import DeviceError
from eagerbackend._devices import cuda_driver as driver
from eagerbackend._devices import reporter, targets
from eagerbackend._devices.cuda_driver import Word
from eagerbackend._devices.cuda_stream import CudaStream
from eagerbackend._devices.gpu import GpuDevice

_HAS_WATCHDOG, _CAPABILITY_MAJOR = 17, 75


def count() -> int:
    driver.address_of("cuInit")
    try:
        driver.call("cuInit", 0)
    except DeviceError as error:
        raise DeviceError(f"{error}. {driver.INSTALL}") from None
    return driver.integer("cuDeviceGetCount")


class CudaDevice(GpuDevice):
    is_hardware = True
    _stream: CudaStream

    def __init__(self, index: int) -> None:
        if index >= count():
            raise DeviceError(f"the CUDA driver has {count()} device(s)")
        handle = self._handle = driver.integer("cuDeviceGet", index)
        major = driver.integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, handle)
        if major < min(targets.CUDA_ARCHITECTURES):
            raise DeviceError(f"it has compute capability {major}, and 6 is the least")
        has_watchdog = driver.integer("cuDeviceGetAttribute", _HAS_WATCHDOG, handle) != 0
        self.target = targets.cuda(
            targets.CUDA_ARCHITECTURES[min(major, 8)], has_watchdog=has_watchdog
        )
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), handle)
        self.name = name.value.decode()
        super().__init__("cuda", index, driver.result_of("cuDeviceTotalMem_v2", handle).value)

    def _start(self) -> CudaStream:
        """In the primary context, which torch uses too."""
        self._context = driver.result_of("cuDevicePrimaryCtxRetain", self._handle)
        with self._active():
            return CudaStream(self._context)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        with self._in_use() as stream:
            stream.copy(target, source, nbytes)
            stream.wait()

    def _active(self) -> contextlib.AbstractContextManager[None]:
        return driver.current(self._context)

    def _driver_addresses(self) -> list[int] | None:
        return None if self._process is None else self._stream.addresses()

    def _new_block(self, capacity: int) -> tuple[Any, int]:
        with self._in_use():
            return None, driver.result_of("cuMemAlloc_v2", Word(capacity)).value

    def _free_block(self, address: int) -> None:
        with contextlib.suppress(DeviceError), self._in_use() as stream:
            stream.wait()
            driver.call("cuMemFree_v2", Word(address))

    def driver_memory(self) -> reporter.DriverMemory:
        return reporter.ask("cuda", self.index)
