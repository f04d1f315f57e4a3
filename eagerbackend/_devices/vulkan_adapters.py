"""The physical Vulkan devices, what each of them offers, and how one is opened."""

import ctypes
import functools
import struct
from collections.abc import Callable
from ctypes import addressof, byref, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.kernel import KEEPS_NAN
from eagerbackend._devices import reporter

_INSTALL = "Install the GPU's Vulkan driver and libvulkan1 (mesa-vulkan-drivers has a software one)"
_VERSION = 1 << 22 | 2 << 12  # 1.2, the first to take SPIR-V 1.4
_DISCRETE, _SOFTWARE, _COMPUTES = 2, 4, 2
_LOCAL, _VISIBLE, _COHERENT, _CACHED = 1, 2, 4, 8

# Types and sizes of Vulkan's structures, and places in them. A test compares them with its header.
STRUCTURES = {
    "Features2": (1000059000, 240),
    "Vulkan11Features": (49, 64),
    "Vulkan12Features": (51, 208),
    "Properties2": (1000059001, 840),
    "Vulkan11Properties": (50, 112),
    "FloatControlsProperties": (1000197000, 88),
}
FIELDS = {
    "shaderFloat64": ("Features2", 172),
    "shaderInt64": ("Features2", 176),
    "shaderInt16": ("Features2", 180),
    "storageBuffer16BitAccess": ("Vulkan11Features", 16),
    "storageBuffer8BitAccess": ("Vulkan12Features", 24),
    "shaderInt8": ("Vulkan12Features", 48),
    "apiVersion": ("Properties2", 16),
    "deviceType": ("Properties2", 32),
    "deviceName": ("Properties2", 36),
    "maxStorageBufferRange": ("Properties2", 340),
    "maxPerStageDescriptorStorageBuffers": ("Properties2", 388),
    "maxComputeSharedMemorySize": ("Properties2", 528),
    "maxComputeWorkGroupInvocations": ("Properties2", 544),
    "deviceUUID": ("Vulkan11Properties", 16),
    "maxMemoryAllocationSize": ("Vulkan11Properties", 104),
    "shaderSignedZeroInfNanPreserveFloat32": ("FloatControlsProperties", 28),
    "shaderSignedZeroInfNanPreserveFloat64": ("FloatControlsProperties", 32),
}
_TYPE_NEEDS = {
    "f64": ["shaderFloat64"],
    "i64": ["shaderInt64"],
    "i16": ["shaderInt16", "storageBuffer16BitAccess"],
    "i8": ["shaderInt8", "storageBuffer8BitAccess"],
}


class _Chain:
    """The structures whose names have a word, each of which points to the next."""

    def __init__(self, word: str) -> None:
        self._parts: dict[str, Any] = {}
        self.first: Any = None
        for name, (tag, size) in reversed(STRUCTURES.items()):
            if word in name:
                following = addressof(self.first) if self.first else 0
                self.first = self._parts[name] = _structure("iP", tag, following, size=size)

    def read(self, field: str, layout: str = "I") -> Any:
        name, offset = FIELDS[field]
        return struct.unpack_from(layout, self._parts[name], offset)[0]

    def enable(self, field: str) -> None:
        name, offset = FIELDS[field]
        struct.pack_into("I", self._parts[name], offset, True)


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


class Adapter(NamedTuple):
    name: str
    kind: int
    uuid: bytes
    family: int  # of the queue
    features: frozenset[str]  # as a target has them
    limits: dict[str, int]
    largest_allocation: int
    memory: Memory

    @property
    def is_hardware(self) -> bool:
        return self.kind != _SOFTWARE


def _structure(layout: str, *values: int, size: int = 0) -> Any:
    packed = struct.pack(layout, *values)
    return ctypes.create_string_buffer(packed, max(size, len(packed)))


@functools.cache
def _loader() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libvulkan.so.1")
    except OSError:
        raise DeviceError(f"no Vulkan driver was found (no libvulkan.so.1). {_INSTALL}") from None


def _new_instance() -> tuple[c_void_p, list[tuple[c_void_p, Adapter]]]:
    """With those of its physical devices that can serve."""
    application = _structure("iPPIPII", 0, 0, 0, 0, 0, 0, _VERSION, size=48)
    info = _structure("iPIPIPIP", 1, 0, 0, addressof(application), 0, 0, 0, 0)
    instance, count, handles = c_void_p(), c_uint32(64), (c_void_p * 64)()
    if status := _loader().vkCreateInstance(info, None, byref(instance)):
        raise DeviceError(f"no Vulkan driver was found (error {status}). {_INSTALL}")
    if _loader().vkEnumeratePhysicalDevices(instance, byref(count), handles) < 0:
        return instance, []
    physical = map(c_void_p, handles[: count.value])
    return instance, [(one, adapter) for one in physical if (adapter := _describe(one))]


def _describe(handle: c_void_p) -> Adapter | None:
    properties, flags, memory = _Chain("Properties"), _Chain("Features"), Memory()
    count, families = c_uint32(16), (c_uint32 * 6 * 16)()
    _loader().vkGetPhysicalDeviceProperties(handle, byref(properties.first, 16))
    _loader().vkGetPhysicalDeviceQueueFamilyProperties(handle, byref(count), families)
    computing = [n for n in range(count.value) if families[n][0] & _COMPUTES]
    if properties.read("apiVersion") < _VERSION or not computing:
        return None
    _loader().vkGetPhysicalDeviceProperties2(handle, properties.first)
    _loader().vkGetPhysicalDeviceFeatures2(handle, flags.first)
    _loader().vkGetPhysicalDeviceMemoryProperties(handle, byref(memory))
    features = {name for name, needs in _TYPE_NEEDS.items() if all(map(flags.read, needs))}
    widths = (32, 64) if "f64" in features else (32,)
    if all(properties.read(f"shaderSignedZeroInfNanPreserveFloat{bits}") for bits in widths):
        features.add(KEEPS_NAN)
    return Adapter(
        properties.read("deviceName", "256s").partition(b"\0")[0].decode(),
        properties.read("deviceType"),
        properties.read("deviceUUID", "16s"),
        computing[0],
        frozenset(features),
        {name: properties.read(name) for name in FIELDS if name.startswith("max")},
        min(properties.read("maxMemoryAllocationSize", "Q"), memory.local_bytes),
        memory,
    )


@functools.cache
def adapters() -> list[Adapter]:
    """Discrete GPUs first, and software renderers last. No driver stays running."""
    instance, found = _new_instance()
    _loader().vkDestroyInstance(instance, None)
    if not found:
        raise DeviceError(f"the Vulkan loader found no device with Vulkan 1.2. {_INSTALL}")
    usable = [adapter for _, adapter in found]
    return sorted(usable, key=lambda one: (not one.is_hardware, one.kind != _DISCRETE))


def _find(adapter: Adapter) -> tuple[c_void_p, c_void_p | None]:
    """A new instance, and the physical device in it. Two drivers of one card share its UUID."""
    instance, found = _new_instance()
    return instance, next((one for one, other in found if other[:3] == adapter[:3]), None)


def driver_memory(adapter: Adapter) -> reporter.DriverMemory:
    instance, handle = _find(adapter)
    try:
        return reporter.ask("vulkan", handle) if handle else (None, None)
    finally:
        _loader().vkDestroyInstance(instance, None)


def open_device(adapter: Adapter) -> tuple[int, Callable[[str], int]]:
    """A logical device with one queue, and a function that finds its functions by name."""
    if (handle := _find(adapter)[1]) is None:
        raise DeviceError(f"{adapter.name} is no longer there")
    flags, priority, device = _Chain("Features"), ctypes.c_float(1), c_void_p()
    for feature in adapter.features - {KEEPS_NAN}:
        for need in _TYPE_NEEDS[feature]:
            flags.enable(need)
    queue = _structure("iPIIIP", 2, 0, 0, adapter.family, 1, addressof(priority))
    info = _structure("iPIIP", 3, addressof(flags.first), 0, 1, addressof(queue), size=72)
    if status := _loader().vkCreateDevice(handle, info, None, byref(device)):
        raise DeviceError(f"{adapter.name} cannot be used (error {status})")
    find = ctypes.CFUNCTYPE(c_uint64, c_void_p, ctypes.c_char_p)(("vkGetDeviceProcAddr", _loader()))
    return device.value or 0, lambda name: find(device, name.encode())
