"""The "cpu" device. IREE loads a kernel, which is then a C function that any thread can call."""

import ctypes
import functools
from typing import Any

from eagerbackend._core.kernel import SCHEDULE_WORDS, Kernel
from eagerbackend._core.lock import lock
from eagerbackend._devices import iree_vm, openmp, targets
from eagerbackend._devices.device import Launcher
from eagerbackend._devices.host import HostDevice, launcher

_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _driver() -> iree_vm.Driver:
    hal_driver = iree_vm.runtime().get_cached_hal_driver("local-sync")
    return iree_vm.Driver(hal_driver.create_default_device())


def _address_of(entry: iree_vm.Entry) -> int:
    """A kernel that IREE launches writes its address into the parameter block."""
    rt, words = iree_vm.runtime(), (ctypes.c_uint64 * SCHEDULE_WORDS)()
    visible = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
    block = _driver().device.allocator.import_host_allocation(
        words, visible, rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING
    )
    entry.call([1, 1], [block])
    return int(words[-1])


class CpuDevice(HostDevice):
    def __init__(self, index: int) -> None:
        super().__init__("cpu", index)
        self.target = targets.host()

    def load(self, binary: bytes, kernel: Kernel) -> Launcher:
        with lock:
            entry = _driver().load(binary)
            address = _address_of(entry)
        function = _KernelFunction(address)

        def run(parameters: Any, groups: int, _keep_loaded: object = entry) -> None:
            if groups > 1:
                openmp.run_on_all_threads(address, parameters)
            else:
                function(parameters)

        return launcher(kernel, run, address)
