"""The device module's functions for memory. The figures are those of the device's arena."""

import collections
import math
from typing import Any

import torch

from eagerbackend._api.accelerator import devices
from eagerbackend._api.memory import empty_cache
from eagerbackend._devices.device import Device
from eagerbackend._runtime.budgets import drop_unwanted
from eagerbackend._runtime.flush import run_all

__all__ = [
    "OutOfMemoryError", "device_memory_used", "empty_cache", "get_per_process_memory_fraction",
    "max_memory_allocated", "max_memory_cached", "max_memory_reserved", "mem_get_info",
    "memory_allocated", "memory_cached", "memory_reserved", "memory_stats",
    "memory_stats_as_nested_dict", "memory_summary", "reset_accumulated_memory_stats",
    "reset_max_memory_allocated", "reset_max_memory_cached", "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]  # fmt: skip

OutOfMemoryError = torch.OutOfMemoryError
# The most that was allocated, and reserved, whenever a program asked.
_peaks: dict[Device, tuple[int, int]] = {}


def _settled(place: Any) -> Device:
    device = devices.resolve(place)
    run_all("synchronize")
    drop_unwanted()
    return device


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    """Callers expect a tensor to have its memory from the moment that it is made."""
    usage = (chosen := _settled(device)).usage()
    allocated = max(usage.allocated, chosen.state.live)
    reserved = max(usage.allocated + usage.cached, allocated)
    most, most_reserved = _peaks.get(chosen, (0, 0))
    most = max(most, allocated, usage.peak)
    most_reserved = max(most_reserved, reserved, most)
    _peaks[chosen] = most, most_reserved
    used = {"all": {"current": allocated, "peak": most}}
    return {
        **dict.fromkeys(["active_bytes", "allocated_bytes", "requested_bytes"], used),
        "reserved_bytes": {"all": {"current": reserved, "peak": most_reserved}},
        "num_alloc_retries": 0,
        "num_ooms": chosen.shortages,
    }


def memory_stats(device: Any = None) -> collections.OrderedDict[str, Any]:
    return torch.accelerator.memory_stats(devices.index_of(device))


def memory_allocated(device: Any = None) -> int:
    return int(memory_stats(device)["allocated_bytes.all.current"])


def max_memory_allocated(device: Any = None) -> int:
    return int(memory_stats(device)["allocated_bytes.all.peak"])


def memory_reserved(device: Any = None) -> int:
    return int(memory_stats(device)["reserved_bytes.all.current"])


def max_memory_reserved(device: Any = None) -> int:
    return int(memory_stats(device)["reserved_bytes.all.peak"])


def reset_peak_memory_stats(device: Any = None) -> None:
    (chosen := _settled(device)).reset_peak()
    _peaks.pop(chosen, None)


def reset_accumulated_memory_stats(device: Any = None) -> None:
    devices.resolve(device).shortages = 0


memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    chosen, figures = devices.resolve(device), memory_stats(device)
    lines = [f"Memory of {chosen} ({chosen.name}), in bytes", f"{'':10}{'Now':>18}{'Peak':>18}"]
    for kind in ("allocated", "reserved"):
        now, peak = (figures[f"{kind}_bytes.all.{when}"] for when in ("current", "peak"))
        lines.append(f"{kind.title():10}{now:18,}{peak:18,}")
    return "\n".join([*lines, f"{'Total':10}{chosen.total_memory:18,}"])


def device_memory_used(device: Any = None) -> int:
    return max(memory_reserved(device), devices.resolve(device).driver_memory()[0] or 0)


def mem_get_info(device: Any = None) -> tuple[int, int]:
    total = devices.resolve(device).total_memory
    return max(total - device_memory_used(device), 0), total


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    chosen = _settled(device)
    chosen.limit_memory(math.ceil(fraction * chosen.total_memory))


def get_per_process_memory_fraction(device: Any = None) -> float:
    chosen = devices.resolve(device)
    return round(chosen.capacity() / chosen.total_memory, 8)
