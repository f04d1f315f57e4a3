"""The "cuda" devices, on IREE's CUDA driver. They do not need a CUDA build of torch."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.kernel import Target
from eagerbackend._devices import iree_vm, library_alias, reporter
from eagerbackend._devices.gpu import GpuDevice

MOST_BUFFERS = 24
_INSTALL = "Install NVIDIA's driver; in a container, give it access to the GPU"
_CAPABILITY_MAJOR = 75
# IREE cannot compile for sm_90 and later. The driver compiles older PTX for them when it loads it.
ARCHITECTURES = {8: "sm_80", 7: "sm_70", 6: "sm_60"}
ALL_TYPES = ("f64", "i16", "i64", "i8")


@functools.cache
def _driver_library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError(f"libcuda.so.1 was not found. {_INSTALL}") from None
    # IREE asks for libcuda.so, which containers lack, or have as the toolkit's stub.
    library_alias.provide("libcuda.so", "libcuda.so.1")
    return library


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver_library(), function)(*arguments):
        raise DeviceError(f"the CUDA driver's {function} returned error {status}. {_INSTALL}")


def _integer(function: str, *arguments: Any) -> int:
    result = ctypes.c_int()
    _call(function, ctypes.byref(result), *arguments)
    return result.value


def count() -> int:
    _call("cuInit", 0)
    return _integer("cuDeviceGetCount")


class CudaDevice(GpuDevice):
    _most_buffers = MOST_BUFFERS
    _largest_buffer = 1 << 40
    _wide_from = 1 << 30
    _is_hardware = True

    def __init__(self, index: int) -> None:
        if index >= count():
            raise DeviceError(f"the CUDA driver has {count()} device(s)")
        handle = _integer("cuDeviceGet", index)
        major = _integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, handle)
        if major < min(ARCHITECTURES):
            raise DeviceError(f"it has compute capability {major}, and 6 is the least")
        self._target = Target("cuda", ARCHITECTURES[min(major, 8)], ALL_TYPES)
        name = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), handle)
        self.name = name.value.decode()
        self._handle = handle
        memory = ctypes.c_size_t()
        _call("cuDeviceTotalMem_v2", ctypes.byref(memory), handle)
        super().__init__("cuda", index, memory.value)

    def _create_hal_device(self) -> Any:
        # IREE's ids are the driver's handles plus one.
        return iree_vm.runtime().get_cached_hal_driver("cuda").create_device(self._handle + 1)

    @functools.cached_property
    def _context(self) -> ctypes.c_void_p:
        """The primary context, which IREE and torch use too."""
        context = ctypes.c_void_p()
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._handle)
        return context

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """IREE uses whichever context is current on the calling thread, and so does torch."""
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def _driver_memory(self) -> reporter.DriverMemory:
        return reporter.ask("cuda", self.index)
