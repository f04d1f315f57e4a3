"""The "vulkan" devices. What a kernel may use is read from the device, never assumed."""

import struct
from typing import Any

from eagerbackend._core import runtime
from eagerbackend._core.errors import DeviceError
from eagerbackend._core.kernel import GPU_WORKGROUP, GPU_WORKGROUP_BYTES, Kernel
from eagerbackend._devices import reporter, vulkan_adapters
from eagerbackend._devices.gpu import GpuDevice
from eagerbackend._devices.vulkan_adapters import adapters

_NEEDS = {
    "maxComputeWorkGroupInvocations": GPU_WORKGROUP,
    "maxPerStageDescriptorStorageBuffers": 12,  # attention's backward pass has so many
    "maxComputeWorkGroupSize": GPU_WORKGROUP,
    "maxComputeSharedMemorySize": GPU_WORKGROUP_BYTES,
}
_SPIRV_MAGIC = struct.pack("<I", 0x07230203)


class VulkanDevice(GpuDevice):
    def __init__(self, index: int) -> None:
        if index >= len(adapters()):
            raise DeviceError(f"the Vulkan devices are {', '.join(a.name for a in adapters())}")
        adapter = self._adapter = adapters()[index]
        self.name, self.is_hardware, limits = adapter.name, adapter.is_hardware, adapter.limits
        for name, least in _NEEDS.items():
            if limits[name] < least:
                raise DeviceError(f"its {name} is {limits[name]}, and {least} is the least")
        super().__init__("vulkan", index, adapter.target, adapter.memory.local_bytes)

    def _start(self) -> Any:
        adapter, memory = self._adapter, self._adapter.memory
        types = memory.device_types(), memory.staging_types()
        # A card's driver may hand out more than it has, and lose the device at a later launch.
        most = self._capacity if adapter.is_discrete else 1 << 62
        choices = runtime.VulkanChoices(adapter.family, *types, adapter.largest_allocation, most)
        device, find = vulkan_adapters.open_device(adapter)
        return runtime.VulkanStream(str(self), self.target.most_work, find, device, choices)

    def load(self, binary: bytes, kernel: Kernel) -> Any:
        name, size = b"kernel%d" % binary[0], self.target.subgroup_size * kernel.uses_subgroups
        return self.stream.load(_shader_with(name, binary), name, len(kernel.buffers), size)

    def driver_memory(self) -> reporter.DriverMemory:
        return vulkan_adapters.driver_memory(self._adapter)


def _shader_with(entry_point: bytes, module: bytes) -> bytes:
    """In IREE's module, each shader follows the count of its words."""
    end = 0
    while (start := module.find(_SPIRV_MAGIC, end)) >= 0:
        end = start + 4 * max(struct.unpack_from("<I", module, start - 4)[0], 1)
        if entry_point + b"\0" in module[start:end]:
            return module[start:end]
    raise DeviceError(f"a compiled module has no shader for {entry_point.decode()}")
