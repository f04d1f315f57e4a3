"""What is used of Vulkan's structures. A test compares their types and layouts with its header."""

import ctypes
import struct
from collections.abc import Container
from ctypes import addressof, c_uint32, c_uint64
from typing import Any

SIZE_CONTROL, MATRICES = "VK_EXT_subgroup_size_control", "VK_KHR_cooperative_matrix"
BFLOAT16 = "VK_KHR_shader_bfloat16"

# Of a physical device: the type, the size, and the extension that brings it.
STRUCTURES = {
    "Features2": (1000059000, 240, ""),
    "Vulkan11Features": (49, 64, ""),
    "Vulkan12Features": (51, 208, ""),
    "SubgroupSizeControlFeatures": (1000225002, 24, SIZE_CONTROL),
    "CooperativeMatrixFeaturesKHR": (1000506000, 24, MATRICES),
    "ShaderBfloat16FeaturesKHR": (1000141000, 32, BFLOAT16),
    "Properties2": (1000059001, 840, ""),
    "Vulkan11Properties": (50, 112, ""),
    "FloatControlsProperties": (1000197000, 88, ""),
    "SubgroupSizeControlProperties": (1000225000, 32, SIZE_CONTROL),
    "CooperativeMatrixPropertiesKHR": (1000506002, 24, MATRICES),
    "ShaderCoreProperties2AMD": (1000227000, 24, "VK_AMD_shader_core_properties2"),
    "ShaderSMBuiltinsPropertiesNV": (1000154001, 24, "VK_NV_shader_sm_builtins"),
}
FIELDS = {
    "shaderFloat64": ("Features2", 172),
    "shaderInt64": ("Features2", 176),
    "shaderInt16": ("Features2", 180),
    "storageBuffer16BitAccess": ("Vulkan11Features", 16),
    "storageBuffer8BitAccess": ("Vulkan12Features", 24),
    "shaderFloat16": ("Vulkan12Features", 44),
    "shaderInt8": ("Vulkan12Features", 48),
    "vulkanMemoryModel": ("Vulkan12Features", 180),
    "subgroupSizeControl": ("SubgroupSizeControlFeatures", 16),
    "computeFullSubgroups": ("SubgroupSizeControlFeatures", 20),
    "cooperativeMatrix": ("CooperativeMatrixFeaturesKHR", 16),
    "shaderBFloat16Type": ("ShaderBfloat16FeaturesKHR", 16),
    "shaderBFloat16CooperativeMatrix": ("ShaderBfloat16FeaturesKHR", 24),
    "apiVersion": ("Properties2", 16),
    "vendorID": ("Properties2", 24),
    "deviceType": ("Properties2", 32),
    "deviceName": ("Properties2", 36),
    "maxStorageBufferRange": ("Properties2", 340),
    "maxPerStageDescriptorStorageBuffers": ("Properties2", 388),
    "maxComputeSharedMemorySize": ("Properties2", 528),
    "maxComputeWorkGroupInvocations": ("Properties2", 544),
    "maxComputeWorkGroupSize": ("Properties2", 548),
    "deviceUUID": ("Vulkan11Properties", 16),
    "subgroupSupportedOperations": ("Vulkan11Properties", 72),
    "maxMemoryAllocationSize": ("Vulkan11Properties", 104),
    "denormBehaviorIndependence": ("FloatControlsProperties", 16),
    "shaderSignedZeroInfNanPreserveFloat16": ("FloatControlsProperties", 24),
    "shaderSignedZeroInfNanPreserveFloat32": ("FloatControlsProperties", 28),
    "shaderSignedZeroInfNanPreserveFloat64": ("FloatControlsProperties", 32),
    "shaderDenormPreserveFloat16": ("FloatControlsProperties", 36),
    "shaderRoundingModeRTEFloat16": ("FloatControlsProperties", 60),
    "shaderRoundingModeRTEFloat32": ("FloatControlsProperties", 64),
    "minSubgroupSize": ("SubgroupSizeControlProperties", 16),
    "maxSubgroupSize": ("SubgroupSizeControlProperties", 20),
    "maxComputeWorkgroupSubgroups": ("SubgroupSizeControlProperties", 24),
    "requiredSubgroupSizeStages": ("SubgroupSizeControlProperties", 28),
    "cooperativeMatrixSupportedStages": ("CooperativeMatrixPropertiesKHR", 16),
    "activeComputeUnitCount": ("ShaderCoreProperties2AMD", 20),
    "shaderSMCount": ("ShaderSMBuiltinsPropertiesNV", 16),
}
_LOCAL, _VISIBLE, _COHERENT, _CACHED = 1, 2, 4, 8


def structure(layout: str, *values: int, size: int = 0) -> Any:
    packed = struct.pack(layout, *values)
    return ctypes.create_string_buffer(packed, max(size, len(packed)))


def extension_of(field: str) -> str:
    return STRUCTURES[FIELDS[field][0]][2]


class Chain:
    """The structures whose names have a word, each of which points to the next. Those of other
    `extensions` than these stay out of it, and read as zeros."""

    def __init__(self, word: str, extensions: Container[str]) -> None:
        self._parts: dict[str, Any] = {}
        self.first: Any = None
        for name, (tag, size, extension) in reversed(STRUCTURES.items()):
            following = addressof(self.first) if self.first else 0
            self._parts[name] = structure("iP", tag, following, size=size)
            if word in name and (not extension or extension in extensions):
                self.first = self._parts[name]

    def read(self, field: str, layout: str = "I") -> Any:
        name, offset = FIELDS[field]
        return struct.unpack_from(layout, self._parts[name], offset)[0]

    def enable(self, field: str) -> None:
        name, offset = FIELDS[field]
        struct.pack_into("I", self._parts[name], offset, True)


class Extension(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 256), ("version", c_uint32))


class MatrixShape(ctypes.Structure):
    TYPE = 1000506001
    _fields_ = (
        ("type", c_uint32),
        ("next", ctypes.c_void_p),
        ("sizes", c_uint32 * 3),
        ("components", c_uint32 * 4),  # of the two factors, the addend and the result
        ("saturates", c_uint32),
        ("scope", c_uint32),
    )


class _Type(ctypes.Structure):
    _fields_ = (("flags", c_uint32), ("heap", c_uint32))


class _Heap(ctypes.Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class Memory(ctypes.Structure):
    _fields_ = (
        ("type_count", c_uint32),
        ("types", _Type * 32),
        ("heap_count", c_uint32),
        ("heaps", _Heap * 16),
    )

    def _types_with(self, flags: int) -> list[int]:
        """Those with any later flag are protected, or slow."""
        plain = [n for n in range(self.type_count) if self.types[n].flags < 2 * _CACHED]
        return [n for n in plain if self.types[n].flags & flags == flags]

    def _bytes_of(self, number: int) -> int:
        return int(self.heaps[self.types[number].heap].size)

    @property
    def local_bytes(self) -> int:
        return self._bytes_of(self.device_types()[0])

    def device_types(self) -> list[int]:
        """Without Resizable BAR, the memory of a card that the host can see is a small heap."""
        types = self._types_with(_LOCAL)
        return sorted(types, key=lambda n: (-self._bytes_of(n), self.types[n].flags))

    def staging_types(self) -> list[int]:
        """Each device has coherent memory. Unless it is cached too, it is very slow to read."""
        types = self._types_with(_VISIBLE | _COHERENT)
        return sorted(types, key=lambda n: (~self.types[n].flags & _CACHED, self.types[n].flags))
