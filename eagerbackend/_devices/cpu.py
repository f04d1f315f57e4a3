"""The "cpu" device. IREE loads a kernel, which is then a C function that any thread can call."""

import ctypes
import functools
from typing import Any

from eagerbackend._core.kernel import SCHEDULE_WORDS, Kernel
from eagerbackend._core.lock import lock
from eagerbackend._devices import targets
from eagerbackend._devices.host import HostDevice


class _Loader:
    """IREE's runtime. Of its package only the native part is imported: the rest takes a second."""

    def __init__(self) -> None:
        from iree._runtime.libs import _runtime as iree

        iree.disable_leak_checker()  # tensors may outlive the interpreter's teardown
        self._iree, self._instance = iree, iree.VmInstance()
        self._device = iree.get_cached_hal_driver("local-sync").create_default_device()
        self._hal = iree.create_hal_module(self._instance, self._device)
        self._module = functools.lru_cache(maxsize=64)(self._load_module)  # kernels share modules

    def _load_module(self, flatbuffer: bytes) -> tuple[Any, Any]:
        module = self._iree.VmModule.copy_buffer(self._instance, flatbuffer)
        return self._iree.VmContext(self._instance, [self._hal, module]), module

    def load(self, binary: bytes) -> tuple[int, object]:
        """A kernel that IREE launches writes its address into the parameter block."""
        iree, (context, module) = self._iree, self._module(binary[1:])
        words, inputs = (ctypes.c_uint64 * SCHEDULE_WORDS)(), iree.VmVariantList(3)
        visible = iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE
        usage = iree.BufferUsage.DEFAULT | iree.BufferUsage.MAPPING
        for workgroups in (1, 1):
            inputs.push_int(workgroups)
        inputs.push_ref(self._device.allocator.import_host_allocation(words, visible, usage))
        context.invoke(module.lookup_function(f"launch{binary[0]}"), inputs, iree.VmVariantList(0))
        return words[-1], (context, module)


_loader = functools.cache(_Loader)


class CpuDevice(HostDevice):
    def __init__(self, index: int) -> None:
        super().__init__("cpu", index, targets.host())

    def load(self, binary: bytes, kernel: Kernel) -> Any:
        with lock:
            return self.code_at(*_loader().load(binary))
