"""The "cpu" device. By its size, a launch runs inline, on torch's threads, or on IREE's."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from eagerbackend._core.kernel import SCHEDULE_WORDS, Geometry, Target
from eagerbackend._core.leaks import never_free
from eagerbackend._devices import iree_vm, openmp
from eagerbackend._devices.host import HostDevice, Starter

_drivers: dict[str, iree_vm.Driver] = {}
_forked = False
_LONG_LAUNCH = 1 << 23


def _driver(name: str) -> iree_vm.Driver:
    if name not in _drivers:
        rt = iree_vm.runtime()
        if name == "local-task":
            workers = f"--task_topology_group_count={min(torch.get_num_threads(), 64)}"
            rt.parse_flags(workers, f"--task_worker_stack_size={1 << 20}")
        _drivers[name] = iree_vm.Driver(rt.get_cached_hal_driver(name).create_default_device())
    return _drivers[name]


def _after_fork() -> None:
    """The workers are gone: using the threaded driver, or even freeing it, would hang."""
    global _forked
    _forked = True
    if "local-task" in _drivers:
        never_free(_drivers["local-task"])


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def host_target() -> Target:
    """Names this processor's instruction set, since a cache folder may be shared by machines."""
    flags = [platform.processor()]
    with contextlib.suppress(OSError):
        listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
        flags = listed[1].split() if listed else flags
    return Target("cpu", platform.machine(), tuple(sorted(flags)))


class _Executable:
    def __init__(self, binary: bytes) -> None:
        self._binary = binary
        self._entries: dict[str, iree_vm.Entry] = {}

    def bound(self, driver: str, parameters: Any, groups: int) -> Callable[[], object]:
        if driver not in self._entries:
            self._entries[driver] = _driver(driver).load(self._binary)
        rt, (context, function) = iree_vm.runtime(), self._entries[driver]
        visible = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
        block = _driver(driver).device.allocator.import_host_allocation(
            parameters, visible, rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING
        )
        inputs = iree_vm.arguments([groups, 1], [block])
        return functools.partial(context.invoke, function, inputs, iree_vm.arguments([], []))

    @functools.cached_property
    def member_address(self) -> int:
        words = (ctypes.c_uint64 * SCHEDULE_WORDS)()
        self.bound("local-sync", words, 1)()
        return int(words[-1])


class CpuDevice(HostDevice):
    _launches_directly = True

    def __init__(self, index: int) -> None:
        super().__init__("cpu", index)
        self._target = host_target()

    def _load(self, binary: bytes) -> _Executable:
        return _Executable(binary)

    def _starter(
        self, executable: _Executable, parameters: Any, groups: int, geometry: Geometry
    ) -> Starter:
        if groups == 1 or _forked:
            return Starter(
                executable.bound("local-sync", parameters, groups), executable.member_address
            )
        if _suits_torchs_threads(geometry):
            member = executable.member_address
            return Starter(
                functools.partial(openmp.run_on_all_threads, member, parameters), member, True
            )
        return Starter(executable.bound("local-task", parameters, groups))


def _suits_torchs_threads(geometry: Geometry) -> bool:
    """Between its own ops torch's threads are awake and spinning. IREE's would have to be woken and
    then compete with them, which only a launch over a very large operand repays."""
    moving = (zip(geometry.sizes, strides, strict=True) for strides in geometry.strides)
    largest = max(math.prod(size for size, stride in pairs if stride) for pairs in moving)
    return largest < _LONG_LAUNCH and openmp.is_available()
