"""Gets the kernels of plans from the compiler, and loads them."""

from collections.abc import Collection, Mapping
from typing import Any

from eagerbackend._compiler import kernel_cache
from eagerbackend._compiler.kernel_cache import Binary
from eagerbackend._compiler.workers import CompileError
from eagerbackend._core.caches import Cache
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.kernel import Kernel
from eagerbackend._core.lock import lock
from eagerbackend._core.stats import counters
from eagerbackend._core.torch_internals import profiled
from eagerbackend._devices.device import Device
from eagerbackend._runtime import waiting
from eagerbackend._runtime.cross_check import CrossCheck, portable
from eagerbackend._schedule.sizing import SizedPlan

STILL_COMPILING = "its kernel is compiling in the background"
MOST_LOADED_KERNELS = 2048
_loaded = Cache[Any](MOST_LOADED_KERNELS)


def request(device: Device, plans: Collection[SizedPlan]) -> dict[Kernel, Binary]:
    """Kernels that are asked for together are compiled together."""
    labels = {one.kernel: one.label for plan in plans for one in plan.launches}
    labels |= {portable(kernel): label for kernel, label in labels.items() if kernel.matrix_form}
    if device.collected is not None:
        device.collected |= labels
        return {}
    with lock:
        return kernel_cache.request(labels, device.target)


def load(device: Device, plans: Collection[SizedPlan], *, wait: bool) -> dict[SizedPlan, str]:
    """Give the plans their launchers. Returns those that have none, with the reason."""
    binaries = request(device, plans)
    if device.collected is not None:
        return dict.fromkeys(plans, "a bundle is being recorded")
    with uninterrupted:
        unfinished = [binary for binary in binaries.values() if not binary.done()]
    if wait and unfinished:
        with profiled("eagerbackend::compile"):
            waiting.wait_for(unfinished, device)
    missing = {}
    for plan in plans:
        with uninterrupted:
            own = [binaries[one.kernel] for one in plan.launches]
            try:
                plan.launchers = [_launcher(device, one.kernel, binaries) for one in own]
                for binary in own:  # each launch is counted as a hit when it runs
                    counters.cache_hits, binary.is_new = counters.cache_hits - binary.is_new, False
            except (NoKernel, CompileError) as why:
                missing[plan] = str(why)
                for binary in own:
                    binary.heat = max(binary.heat, plan.native_seconds)
    return missing


def _launcher(device: Device, kernel: Kernel, binaries: Mapping[Kernel, Binary]) -> Any:
    with lock:
        launcher = _loaded.get((device, kernel))
    if launcher is None:
        if not (binary := binaries[kernel]).done():
            raise NoKernel(STILL_COMPILING)
        if kernel.matrix_form:
            launcher = CrossCheck(device, kernel, _launcher(device, portable(kernel), binaries))
            launcher.load(binary)
        else:
            launcher = device.load(binary.result(), kernel)
        with lock:
            _loaded.add((device, kernel), launcher)
    return launcher
