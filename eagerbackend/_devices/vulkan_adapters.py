"""The physical Vulkan devices, and how one is opened."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import addressof, byref, c_char_p, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.system import VULKAN_ADVICE, VULKAN_LOADER
from eagerbackend._core.target import Target
from eagerbackend._devices import reporter, vulkan_abilities, vulkan_structures
from eagerbackend._devices.vulkan_structures import Chain, Extension, MatrixShape, Memory, structure

_VERSION = 1 << 22 | 2 << 12  # 1.2, the first to take SPIR-V 1.4
_DISCRETE, _SOFTWARE, _COMPUTES = 2, 4, 2


class Adapter(NamedTuple):
    name: str
    kind: int
    uuid: bytes
    family: int  # of the queue
    target: Target
    limits: dict[str, int]
    largest_allocation: int
    memory: Memory

    @property
    def is_hardware(self) -> bool:
        return self.kind != _SOFTWARE

    @property
    def is_discrete(self) -> bool:
        return self.kind == _DISCRETE


@functools.cache
def _loader() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(VULKAN_LOADER)
    except OSError:
        raise DeviceError(
            f"no Vulkan driver was found (no {VULKAN_LOADER}). {VULKAN_ADVICE}"
        ) from None


def _address_of(finder: str, owner: c_void_p, name: str) -> int:
    find = ctypes.CFUNCTYPE(c_uint64, c_void_p, c_char_p)((finder, _loader()))
    return int(find(owner, name.encode()))


def _new_instance() -> tuple[c_void_p, list[tuple[c_void_p, Adapter]]]:
    """With those of its physical devices that can serve."""
    application = structure("iPPIPII", 0, 0, 0, 0, 0, 0, _VERSION, size=48)
    info = structure("iPIPIPIP", 1, 0, 0, addressof(application), 0, 0, 0, 0)
    instance, count, handles = c_void_p(), c_uint32(64), (c_void_p * 64)()
    if status := _loader().vkCreateInstance(info, None, byref(instance)):
        raise DeviceError(f"no Vulkan driver was found (error {status}). {VULKAN_ADVICE}")
    if _loader().vkEnumeratePhysicalDevices(instance, byref(count), handles) < 0:
        return instance, []
    physical = map(c_void_p, handles[: count.value])
    return instance, [(one, adapter) for one in physical if (adapter := _describe(instance, one))]


def _extensions(handle: c_void_p) -> set[str]:
    ask, count = _loader().vkEnumerateDeviceExtensionProperties, c_uint32()
    ask(handle, None, byref(count), None)
    ask(handle, None, byref(count), found := (Extension * count.value)())
    return {one.name.decode() for one in found}


def _matrix_shapes(instance: c_void_p, handle: c_void_p) -> list[MatrixShape]:
    name, count = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", c_uint32()
    kind = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_void_p, c_void_p)
    ask = kind(_address_of("vkGetInstanceProcAddr", instance, name))
    ask(handle, byref(count), None)
    found = (MatrixShape * count.value)(*[MatrixShape(MatrixShape.TYPE)] * count.value)
    ask(handle, byref(count), found)
    return list(found)


def _describe(instance: c_void_p, handle: c_void_p) -> Adapter | None:
    extensions, memory = _extensions(handle), Memory()
    properties, flags = Chain("Properties", extensions), Chain("Features", extensions)
    count, families = c_uint32(16), (c_uint32 * 6 * 16)()
    _loader().vkGetPhysicalDeviceProperties(handle, byref(properties.first, 16))
    _loader().vkGetPhysicalDeviceQueueFamilyProperties(handle, byref(count), families)
    computing = [n for n in range(count.value) if families[n][0] & _COMPUTES]
    if properties.read("apiVersion") < _VERSION or not computing:
        return None
    _loader().vkGetPhysicalDeviceProperties2(handle, properties.first)
    _loader().vkGetPhysicalDeviceFeatures2(handle, flags.first)
    _loader().vkGetPhysicalDeviceMemoryProperties(handle, byref(memory))
    shapes = _matrix_shapes(instance, handle) if flags.read("cooperativeMatrix") else []
    kind, fields = properties.read("deviceType"), vulkan_structures.FIELDS
    return Adapter(
        properties.read("deviceName", "256s").partition(b"\0")[0].decode(),
        kind,
        properties.read("deviceUUID", "16s"),
        computing[0],
        vulkan_abilities.target_of(properties, flags, shapes, is_hardware=kind != _SOFTWARE),
        {name: properties.read(name) for name in fields if name.startswith("max")},
        min(properties.read("maxMemoryAllocationSize", "Q"), memory.local_bytes),
        memory,
    )


@functools.cache
def adapters() -> list[Adapter]:
    """Discrete GPUs first, and software renderers last. No driver stays running."""
    instance, found = _new_instance()
    _loader().vkDestroyInstance(instance, None)
    if not found:
        raise DeviceError(f"the Vulkan loader found no device with Vulkan 1.2. {VULKAN_ADVICE}")
    usable = [adapter for _, adapter in found]
    return sorted(usable, key=lambda one: (not one.is_hardware, not one.is_discrete))


def _find(adapter: Adapter) -> tuple[c_void_p, c_void_p | None]:
    """A new instance, and the physical device in it. Two drivers of one card share its UUID."""
    instance, found = _new_instance()
    return instance, next((one for one, other in found if other[:3] == adapter[:3]), None)


def driver_memory(adapter: Adapter) -> reporter.DriverMemory:
    instance, handle = _find(adapter)
    try:
        return reporter.ask("vulkan", _loader(), handle) if handle else (None, None)
    finally:
        _loader().vkDestroyInstance(instance, None)


def open_device(adapter: Adapter) -> tuple[int, Callable[[str], int]]:
    """A logical device with one queue, and a function that finds its functions by name."""
    if (handle := _find(adapter)[1]) is None:
        raise DeviceError(f"{adapter.name} is no longer there")
    needs = vulkan_abilities.needs_of(adapter.target)
    extensions = sorted(set(map(vulkan_structures.extension_of, needs)) - {""})
    flags, priority, device = Chain("Features", extensions), ctypes.c_float(1), c_void_p()
    for need in needs:
        flags.enable(need)
    names = (c_char_p * len(extensions))(*map(str.encode, extensions))
    queue = structure("iPIIIP", 2, 0, 0, adapter.family, 1, addressof(priority))
    lists = 1, addressof(queue), 0, 0, len(names), addressof(names)
    info = structure("iPIIPIPIPP", 3, addressof(flags.first), 0, *lists, 0)
    if status := _loader().vkCreateDevice(handle, info, None, byref(device)):
        raise DeviceError(f"{adapter.name} cannot be used (error {status})")
    return device.value or 0, functools.partial(_address_of, "vkGetDeviceProcAddr", device)
