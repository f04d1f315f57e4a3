"""How fast a device's memory is."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._api.backend import backend
from eagerbackend._api.pending import synchronize
from eagerbackend._core.options import configure
from eagerbackend._core.stats import counters, stats
from eagerbackend._devices.device import Device
from eagerbackend._frontend.tensor import Tensor

ELEMENTS = 1 << 24


def best_seconds(work: Callable[[], Any], wait: Callable[[], None]) -> float:
    """The best of a few turns, of which the first compiles."""

    def turn() -> float:
        started, result = time.perf_counter(), work()
        wait()
        del result
        return time.perf_counter() - started

    return min(turn() for _ in range(4))


def bytes_a_second(x: torch.Tensor, wait: Callable[[], None]) -> float:
    """Read and written, by ops that are not fused."""
    return 16 * x.nbytes / best_seconds(lambda: [x.neg_() for _ in range(8)], wait)


@functools.cache
def bandwidth_of(device: Device) -> float:
    """The host's is measured with native torch. It leaves the statistics as they were."""
    before = stats()
    with backend(None), configure(fuse=False, verify=False, compile="wait"):
        x = torch.ones(ELEMENTS, dtype=torch.float32, device="cpu")
        if device.target.is_host:
            return bytes_a_second(x, lambda: None)
        try:
            x = Tensor(x, device)
            return bytes_a_second(x, lambda: synchronize(x))
        finally:
            vars(counters).update(vars(before))
