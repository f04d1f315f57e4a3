"""How long a program waits for its kernels, before it goes on with native torch."""

import math
import time
from collections.abc import Collection

import torch

from eagerbackend._compiler import kernel_cache, notices, workers
from eagerbackend._core import options
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.stats import counters
from eagerbackend._devices.device import Device

BUDGET_SECONDS = 2.0  # for the whole process, under "auto"
_SECONDS_A_KERNEL = 0.1
_spent = 0.0


def _is_endless(device: Device) -> bool:
    """Only on `cpu` is native torch a cheap stand-in: a GPU's tensors would travel for each op."""
    chosen = options.current
    if chosen.strict or chosen.verify or torch.are_deterministic_algorithms_enabled():
        return True
    return chosen.compile == "wait" or (chosen.compile == "auto" and device.type != "cpu")


def wait_for(binaries: Collection[workers.Job], device: Device) -> None:
    """A wait that the budget could not see through is not begun."""
    global _spent
    if _is_endless(device):
        with uninterrupted:
            workers.set_politeness(False)
        _wait(binaries, math.inf)
        return
    left = BUDGET_SECONDS - _spent
    if options.current.compile == "auto" and kernel_cache.backlog() * _SECONDS_A_KERNEL <= left:
        _spent += _wait(binaries, left)
    with uninterrupted:
        if not all(binary.done() for binary in binaries):
            workers.set_politeness(True)


def _wait(binaries: Collection[workers.Job], most_seconds: float) -> float:
    for binary in binaries:
        binary.heat = math.inf
    started = time.perf_counter()
    notices.wait(binaries, most_seconds)
    counters.compile_seconds += (seconds := time.perf_counter() - started)
    return seconds
