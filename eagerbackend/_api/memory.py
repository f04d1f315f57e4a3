"""How much memory a device uses."""

from dataclasses import dataclass

from eagerbackend._api.backend import given_or_current
from eagerbackend._core import runtime
from eagerbackend._devices import registry
from eagerbackend._devices.registry import DeviceLike
from eagerbackend._runtime.budgets import drop_unwanted


@dataclass(frozen=True)
class MemoryInfo:
    """Bytes. The first three are our arena's; the driver's are None where it cannot say."""

    allocated: int
    peak: int
    cached: int
    driver_used: int | None
    driver_total: int | None


def memory_info(device: DeviceLike | None = None) -> MemoryInfo:
    """The memory of `device`: by default the current backend, or else ``"cpu"``.

    A result takes no memory while it is pending.
    """
    chosen = given_or_current(device)
    drop_unwanted()
    return MemoryInfo(*chosen.usage(), *chosen.driver_memory())


def empty_cache() -> None:
    """Free the buffers that every device keeps for reuse, and the packed copies of weights."""
    drop_unwanted()
    runtime.kept_copies.clear()
    for device in registry.opened():
        device.free_idle()
        device.wait()  # a GPU's queued work holds on to memory


def reset_peak_memory() -> None:
    """Start `peak` anew on every device, from what is allocated now."""
    drop_unwanted()
    for device in registry.opened():
        device.reset_peak()
