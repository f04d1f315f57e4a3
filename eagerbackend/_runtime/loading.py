"""Gets the kernels of plans from the compiler, and loads them."""

import time
from collections.abc import Collection
from concurrent.futures import Future

from eagerbackend._compiler import library, notices
from eagerbackend._compiler.workers import CompileError
from eagerbackend._core.caches import Cache
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.kernel import Kernel
from eagerbackend._core.lock import lock
from eagerbackend._core.stats import counters
from eagerbackend._devices.device import Device, Launcher
from eagerbackend._runtime.programs import SizedPlan

MOST_LOADED_KERNELS = 2048
_loaded = Cache[Launcher](MOST_LOADED_KERNELS)


def request(device: Device, plans: Collection[SizedPlan]) -> dict[Kernel, Future[bytes]]:
    """Kernels that are asked for together are compiled together."""
    labels = {one.kernel: one.label for plan in plans for one in plan.launches}
    if device._collected is not None:
        device._collected |= labels
        return {}
    with lock:
        return library.request(labels, device._target)


def load(device: Device, plans: Collection[SizedPlan], *, wait: bool) -> dict[SizedPlan, str]:
    """Give the plans their launchers. Returns those that have none, with the reason."""
    binaries = request(device, plans)
    if device._collected is not None:
        return dict.fromkeys(plans, "a bundle is being recorded")
    with uninterrupted:
        is_ready = all(binary.done() for binary in binaries.values())
    if wait and not is_ready:
        started = time.perf_counter()
        notices.wait(binaries.values())
        counters.compile_seconds += time.perf_counter() - started
    missing = {}
    for plan in plans:
        with uninterrupted:
            try:
                own = [(one.kernel, binaries[one.kernel]) for one in plan.launches]
                plan.launchers = [_launcher(device, *pair) for pair in own]
                # Each launch is counted as a hit when it runs.
                counters.cache_hits -= sum(library.was_just_compiled(binary) for _, binary in own)
            except (NoKernel, CompileError) as why:
                missing[plan] = str(why)
    return missing


def _launcher(device: Device, kernel: Kernel, binary: Future[bytes]) -> Launcher:
    with lock:
        launcher = _loaded.get((device, kernel))
    if launcher is None:
        if not binary.done():
            raise NoKernel("its kernel is compiling in the background")
        launcher = device._load(binary.result(), kernel)
        with lock:
            _loaded.add((device, kernel), launcher)
    return launcher
