"""The "cpu" device: IREE's inline driver for small launches, and its threaded one for large."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from eagerbackend._core.kernel import Target
from eagerbackend._runtime import iree_vm
from eagerbackend._runtime.host import HostDevice

_drivers: dict[str, iree_vm.Driver] = {}
_forked = False


def _driver(name: str) -> iree_vm.Driver:
    if name not in _drivers:
        rt = iree_vm.runtime()
        if name == "local-task":
            rt.flags.parse_flags(f"--task_topology_group_count={min(torch.get_num_threads(), 64)}")
        _drivers[name] = iree_vm.Driver(rt.get_device(name))
    return _drivers[name]


def _after_fork() -> None:
    """The workers are gone: using the threaded driver, or even freeing it, would hang."""
    global _forked
    _forked = True
    if "local-task" in _drivers:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_drivers["local-task"]))


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _host_target() -> Target:
    """Names this processor's instruction set, since a cache folder may be shared by machines."""
    features: list[str] = [platform.processor()]
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        wanted = ("model name", "flags", "Features", "CPU part")
        features = [line.partition(":")[2].strip() for line in lines if line.startswith(wanted)]
    return Target("cpu", platform.machine(), tuple(features))


class CpuDevice(HostDevice):
    def __init__(self, index: int) -> None:
        super().__init__("cpu", index)
        self._target = _host_target()

    def _load(self, binary: bytes) -> Callable[[str], iree_vm.Entry]:
        return functools.cache(lambda driver: _driver(driver).load(binary))

    def _starter(self, executable: Any, parameters: Any, groups: int) -> Callable[[], object]:
        def bound(driver: str) -> Callable[[], object]:
            rt = iree_vm.runtime()
            visible = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
            block = _driver(driver).device.allocator.import_host_allocation(
                parameters, visible, rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING
            )
            context, function = executable(driver)
            inputs = iree_vm.arguments([groups, 1], [block])
            return functools.partial(context.invoke, function, inputs, iree_vm.arguments([], []))

        if groups == 1 or _forked:
            return bound("local-sync")
        threaded = bound("local-task")
        return lambda: (bound("local-sync") if _forked else threaded)()
