"""The "cuda" devices, straight on NVIDIA's driver. They do not need a CUDA build of torch."""

import contextlib
import ctypes
from typing import Any

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.kernel import Target
from eagerbackend._devices import cuda_driver as driver
from eagerbackend._devices import reporter
from eagerbackend._devices.cuda_driver import Word
from eagerbackend._devices.cuda_stream import CudaStream
from eagerbackend._devices.gpu import GpuDevice

MOST_BUFFERS = 24
_HAS_WATCHDOG, _CAPABILITY_MAJOR = 17, 75
# The driver compiles older PTX for a newer GPU when it loads it.
ARCHITECTURES = {8: "sm_80", 7: "sm_70", 6: "sm_60"}
ALL_TYPES = ("f64", "i16", "i64", "i8")


def count() -> int:
    driver.address_of("cuInit")
    try:
        driver.call("cuInit", 0)
    except DeviceError as error:
        raise DeviceError(f"{error}. {driver.INSTALL}") from None
    return driver.integer("cuDeviceGetCount")


class CudaDevice(GpuDevice):
    _most_buffers = MOST_BUFFERS
    _largest_buffer = 1 << 40
    _wide_from = 1 << 30
    _is_hardware = True
    _stream: CudaStream

    def __init__(self, index: int) -> None:
        if index >= count():
            raise DeviceError(f"the CUDA driver has {count()} device(s)")
        handle = self._handle = driver.integer("cuDeviceGet", index)
        major = driver.integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, handle)
        if major < min(ARCHITECTURES):
            raise DeviceError(f"it has compute capability {major}, and 6 is the least")
        self._target = Target("cuda", ARCHITECTURES[min(major, 8)], ALL_TYPES)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), handle)
        self.name = name.value.decode()
        if not driver.integer("cuDeviceGetAttribute", _HAS_WATCHDOG, handle):
            self._most_work = 1 << 60
        super().__init__("cuda", index, driver.result_of("cuDeviceTotalMem_v2", handle).value)

    def _start(self) -> CudaStream:
        """In the primary context, which torch uses too."""
        self._context = driver.result_of("cuDevicePrimaryCtxRetain", self._handle)
        with self._active():
            return CudaStream(self._context)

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

    def _driver_memory(self) -> reporter.DriverMemory:
        return reporter.ask("cuda", self.index)
