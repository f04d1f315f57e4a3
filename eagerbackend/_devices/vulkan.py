"""The "vulkan" devices. What a kernel may use is read from the device, never assumed."""

import contextlib
from typing import Any

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.kernel import GPU_WORKGROUP, GPU_WORKGROUP_BYTES
from eagerbackend._devices import iree_vm, reporter, spinners, targets
from eagerbackend._devices.gpu import GpuDevice
from eagerbackend._devices.vulkan_adapters import adapters, survey
from eagerbackend._devices.vulkan_stream import VulkanStream

_NEEDS = {
    "maxComputeWorkGroupInvocations": GPU_WORKGROUP,
    "maxComputeSharedMemorySize": GPU_WORKGROUP_BYTES,
}


class VulkanDevice(GpuDevice):
    def __init__(self, index: int) -> None:
        if index >= len(adapters()):
            raise DeviceError(f"the Vulkan devices are {', '.join(a.name for a in adapters())}")
        adapter = self._adapter = adapters()[index]
        self.name, self.is_hardware = adapter.name, adapter.is_hardware
        if adapter.uuid not in survey():
            raise DeviceError("the Vulkan loader does not list a device that IREE found")
        features, limits, memory = survey()[adapter.uuid]
        for name, least in _NEEDS.items():
            if limits[name] < least:
                raise DeviceError(f"its {name} is {limits[name]}, and {least} is the least")
        types = set(features)
        if "storageBuffer16BitAccess" not in adapter.features:
            types.discard("i16")
        if {"shaderInt8", "storageBuffer8BitAccess"} <= adapter.features:
            types.add("i8")
        self.target = targets.vulkan(
            types,
            buffer_range=limits["maxStorageBufferRange"],
            bindings=limits["maxPerStageDescriptorStorageBuffers"],
            is_hardware=adapter.is_hardware,
        )
        super().__init__("vulkan", index, memory.local_bytes)

    def _start(self) -> VulkanStream:
        before, driver = spinners.threads(), iree_vm.runtime().get_cached_hal_driver("vulkan")
        try:
            hal_device = driver.create_device(self._adapter.id)
        except (RuntimeError, ValueError, IndexError) as error:
            raise DeviceError(f"{self.name} cannot be used ({iree_vm.brief(error)})") from None
        self._spinners = spinners.Spinners(
            set() if self.is_hardware else spinners.threads() - before
        )
        return VulkanStream(hal_device)

    def _active(self) -> contextlib.AbstractContextManager[None]:
        return self._spinners.needed()

    def _new_block(self, capacity: int) -> tuple[Any, int]:
        with self._in_use() as stream:
            with contextlib.suppress(MemoryError):
                return stream.take(capacity)
            stream.wait()  # its command buffers may hold chunks that are otherwise free
            return stream.take(capacity)

    def _free_block(self, address: int) -> None:
        with contextlib.suppress(DeviceError), self._in_use() as stream:
            stream.give_back(address)

    def driver_memory(self) -> reporter.DriverMemory:
        return reporter.ask("vulkan", self._adapter.uuid)
