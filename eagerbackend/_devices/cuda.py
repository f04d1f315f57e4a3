"""The "cuda" devices, straight on NVIDIA's driver. They need no toolkit or CUDA build of torch."""

import ctypes
import functools
import re
from typing import Any

from eagerbackend._core import runtime, system
from eagerbackend._core.errors import DeviceError
from eagerbackend._core.kernel import Kernel
from eagerbackend._devices import reporter, targets
from eagerbackend._devices.gpu import GpuDevice

_INSTALL = "Install NVIDIA's driver; in a container, give it access to the GPU"
_MULTIPROCESSORS, _HAS_WATCHDOG, _CAPABILITY_MAJOR = 16, 17, 75


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(system.CUDA_DRIVER)
    except OSError:
        raise DeviceError(f"{system.CUDA_DRIVER} was not found. {_INSTALL}") from None


def _address_of(function: str) -> int:
    if not hasattr(_library(), function):
        raise DeviceError(f"the CUDA driver is too old to have {function}. {_INSTALL}")
    return ctypes.c_uint64.from_buffer(getattr(_library(), function)).value


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        text = f"the CUDA driver's {function} returned error {status}"
        advice = f". {_INSTALL}" if function == "cuInit" else ""
        raise DeviceError(f"{text} ({(name.value or b'unknown').decode()}){advice}")


def _result_of(function: str, *arguments: Any, kind: Any = ctypes.c_int) -> int:
    """Of a function whose first argument points to its result."""
    _call(function, ctypes.byref(result := kind()), *arguments)
    return int(result.value)


def count() -> int:
    _call("cuInit", 0)
    return _result_of("cuDeviceGetCount")


class CudaDevice(GpuDevice):
    is_hardware = True

    def __init__(self, index: int) -> None:
        if index >= count():
            raise DeviceError(f"the CUDA driver has {count()} device(s)")
        handle = self._handle = _result_of("cuDeviceGet", index)
        major = _result_of("cuDeviceGetAttribute", _CAPABILITY_MAJOR, handle)
        if major < min(targets.CUDA_ARCHITECTURES):
            raise DeviceError(f"it has compute capability {major}, and 6 is the least")
        has_watchdog = _result_of("cuDeviceGetAttribute", _HAS_WATCHDOG, handle) != 0
        target = targets.cuda(targets.CUDA_ARCHITECTURES[min(major, 8)], has_watchdog=has_watchdog)
        counted = _result_of("cuDeviceGetAttribute", _MULTIPROCESSORS, handle)
        target, name = target._replace(multiprocessors=counted), ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), handle)
        self.name = name.value.decode()
        memory = _result_of("cuDeviceTotalMem_v2", handle, kind=ctypes.c_uint64)
        super().__init__("cuda", index, target, memory)

    def _start(self) -> Any:
        """In the primary context, which torch uses too."""
        context = _result_of("cuDevicePrimaryCtxRetain", self._handle, kind=ctypes.c_uint64)
        return runtime.CudaStream(str(self), self.target.most_work, _address_of, context)

    def load(self, binary: bytes, kernel: Kernel) -> Any:
        name = b"kernel%d" % binary[0]
        needs = re.search(rb"// %s takes (\d+) threads and (\d+) bytes" % name, binary)
        assert needs is not None
        return self.stream.load(binary[1:], name, *map(int, needs.groups()))

    def driver_memory(self) -> reporter.DriverMemory:
        return reporter.ask("cuda", _library(), self.index)
