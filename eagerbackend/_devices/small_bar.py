"""Keeps IREE out of the small window through which the host sees a discrete card's memory.

IREE prefers memory that the host can see, and without Resizable BAR that is 256 MiB. It has no
switch for this, so it is given a Vulkan loader that forwards each call, and hides that memory.
"""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eagerbackend._core.leaks import never_free
from eagerbackend._devices import library_alias

_LOADER_VARIABLE = "IREE_HAL_VULKAN_LIBVULKAN_PATH"
_DEVICE_LOCAL, _HOST_VISIBLE = 1, 2
_Lookup = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
_Query = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_HEADER_BYTES = 16  # of a structure that can be extended


class _Type(ctypes.Structure):
    _fields_ = (("flags", ctypes.c_uint32), ("heap", ctypes.c_uint32))


class _Heap(ctypes.Structure):
    _fields_ = (("size", ctypes.c_uint64), ("flags", ctypes.c_uint32))


class MemoryProperties(ctypes.Structure):
    _fields_ = (
        ("type_count", ctypes.c_uint32),
        ("types", _Type * 32),
        ("heap_count", ctypes.c_uint32),
        ("heaps", _Heap * 16),
    )

    @property
    def local_bytes(self) -> int:
        heaps = self.heaps[: self.heap_count]
        return max((heap.size for heap in heaps if heap.flags & _DEVICE_LOCAL), default=0)

    def windows(self) -> list[Any]:
        both = _DEVICE_LOCAL | _HOST_VISIBLE
        visible = (kind for kind in self.types[: self.type_count] if kind.flags & both == both)
        return [kind for kind in visible if self.heaps[kind.heap].size < self.local_bytes]


def _without_windows(real: int) -> Any:
    def query(device: int, properties: int) -> None:
        _Query(real)(device, properties)
        for kind in MemoryProperties.from_address(properties + _HEADER_BYTES).windows():
            kind.flags = 0

    never_free(function := _Query(query))
    return ctypes.cast(function, ctypes.c_void_p).value


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """For the block in which IREE's driver is made."""
    real = _Lookup(("vkGetInstanceProcAddr", ctypes.CDLL("libvulkan.so.1")))

    def look_up(instance: int, name: bytes) -> Any:
        found = real(instance, name)
        is_wrapped = found and name == b"vkGetPhysicalDeviceMemoryProperties2"
        return _without_windows(found) if is_wrapped else found

    never_free(function := _Lookup(look_up))
    symbol = "vkGetInstanceProcAddr", ctypes.cast(function, ctypes.c_void_p).value or 0
    image = library_alias.empty_library("libvulkan-without-window.so", "libvulkan.so.1", symbol)
    before = os.environ.get(_LOADER_VARIABLE)
    with tempfile.TemporaryDirectory(prefix="eagerbackend-") as folder:
        Path(folder, "libvulkan.so.1").write_bytes(image)
        os.environ[_LOADER_VARIABLE] = before or folder
        try:
            yield
        finally:
            if not before:
                del os.environ[_LOADER_VARIABLE]
