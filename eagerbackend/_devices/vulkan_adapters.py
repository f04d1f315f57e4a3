"""The physical Vulkan devices, and what each of them offers."""

import contextlib
import ctypes
import functools
import re
import struct
from typing import Any, NamedTuple

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.kernel import KEEPS_NAN
from eagerbackend._devices import iree_vm, small_bar

_INSTALL = "Install the GPU's Vulkan driver and libvulkan1 (mesa-vulkan-drivers has a software one)"

# Places in Vulkan's structures, which the tests check against its header.
FEATURE_INDEX = {"f64": 39, "i64": 40, "i16": 41}
LIMIT_OFFSET = {"maxStorageBufferRange": 340, "maxPerStageDescriptorStorageBuffers": 388}
LIMIT_OFFSET |= {"maxComputeSharedMemorySize": 528, "maxComputeWorkGroupInvocations": 544}
KEEPS_NAN_OFFSET = 28


class Adapter(NamedTuple):
    """A physical device, as IREE lists it."""

    id: int
    name: str
    is_hardware: bool
    uuid: bytes
    features: frozenset[str]


@functools.cache
def adapters() -> list[Adapter]:
    """Discrete GPUs first, and software renderers last."""
    try:
        with small_bar.hidden() if _has_small_bar() else contextlib.nullcontext():
            driver = iree_vm.runtime().get_cached_hal_driver("vulkan")
        reports = {
            d["device_id"]: driver.dump_device_info(d["device_id"])
            for d in driver.query_available_devices()
        }
    except (RuntimeError, ValueError, IndexError) as error:
        raise DeviceError(
            f"no Vulkan driver was found ({iree_vm.brief(error)}). {_INSTALL}"
        ) from None
    if not reports:
        raise DeviceError(f"the Vulkan loader found no device. {_INSTALL}")
    fields = {
        i: dict(re.findall(r"^(\w+): (.*)$", text, re.MULTILINE)) for i, text in reports.items()
    }
    order = sorted(
        fields, key=lambda i: (fields[i]["type"] == "cpu", "discrete" not in fields[i]["type"])
    )
    usable = [i for i in order if "feature_tier[vulkan-1.3]: supported" in reports[i]]
    if not usable:
        raise DeviceError(f"{fields[order[0]]['name']} lacks features that IREE needs. {_INSTALL}")
    return [_adapter(i, fields[i]) for i in usable]


def _adapter(device_id: int, fields: dict[str, str]) -> Adapter:
    enabled = frozenset(re.findall(r"(\w+)=yes", fields["features"]))
    uuid = bytes.fromhex(fields["device_uuid"])
    return Adapter(device_id, fields["name"], fields["type"] != "cpu", uuid, enabled)


class _Properties(NamedTuple):
    """What IREE does not report."""

    features: frozenset[str]
    limits: dict[str, int]
    memory: small_bar.MemoryProperties


def _structure(layout: str, *values: int, size: int = 0) -> Any:
    packed = struct.pack(layout, *values)
    return ctypes.create_string_buffer(packed, max(size, len(packed)))


@functools.cache
def survey() -> dict[bytes, _Properties]:
    """By each device's UUID. IREE says what is wrong if Vulkan does not start."""
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return {}
    application = _structure("iPPIPII", 0, 0, 0, 0, 0, 0, (1 << 22) | (2 << 12), size=48)
    info = _structure("iPIPIPIP", 1, 0, 0, ctypes.addressof(application), 0, 0, 0, 0)
    instance, count, handles = ctypes.c_void_p(), ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
    if loader.vkCreateInstance(info, None, ctypes.byref(instance)):
        return {}
    try:
        if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
            return {}
        return dict(_describe(loader, ctypes.c_void_p(one)) for one in handles[: count.value])
    finally:
        loader.vkDestroyInstance(instance, None)


def _describe(loader: Any, handle: ctypes.c_void_p) -> tuple[bytes, _Properties]:
    floats = _structure("iP", 1000197000, 0, size=88)
    identity = _structure("iP", 1000071004, ctypes.addressof(floats), size=64)
    properties = _structure("iP", 1000059001, ctypes.addressof(identity), size=840)
    flags, memory = (ctypes.c_uint32 * 55)(), small_bar.MemoryProperties()
    loader.vkGetPhysicalDeviceProperties2(handle, properties)
    loader.vkGetPhysicalDeviceFeatures(handle, flags)
    loader.vkGetPhysicalDeviceMemoryProperties(handle, ctypes.byref(memory))
    features = {name for name, index in FEATURE_INDEX.items() if flags[index]}
    single, double = struct.unpack_from("2I", floats, KEEPS_NAN_OFFSET)
    features |= {KEEPS_NAN} if single and (double or "f64" not in features) else set()
    limits = {name: struct.unpack_from("I", properties, at)[0] for name, at in LIMIT_OFFSET.items()}
    return identity.raw[16:32], _Properties(frozenset(features), limits, memory)


def _has_small_bar() -> bool:
    return any(device.memory.windows() for device in survey().values())
