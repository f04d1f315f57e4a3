"""The device module's functions that count, choose and describe devices."""

import dataclasses
import uuid
from typing import Any

import torch

from eagerbackend._api import pending
from eagerbackend._api.accelerator import visibility
from eagerbackend._core.errors import DeviceError
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._interop import current_device as current
from eagerbackend._runtime import queue

__all__ = [
    "can_device_access_peer", "current_device", "device", "device_count", "device_of",
    "get_amp_supported_dtype", "get_device_capability", "get_device_name", "get_device_properties",
    "init", "is_available", "is_bf16_supported", "is_initialized", "is_tf32_supported",
    "set_device", "synchronize",
]  # fmt: skip

# Libraries use Triton from 7.0 on, and their own binaries for matrix units from 7.5 or 8.0.
_CAPABILITY = 6, 0


def index_of(place: Any) -> int:
    """Of whatever torch takes as a device. None, or a name with no index, is the current one."""
    if isinstance(place, device):
        place = place.idx
    if place is not None and not isinstance(place, int):
        if (place := torch.device(place)).type != registry.torch_type:
            raise ValueError(f"Expected a {registry.torch_type} device, but got: {place}")
        place = place.index
    return current.index() if place is None else place


def resolve(place: Any) -> Device:
    init()
    return registry.named(index_of(place))


def init() -> None:
    visibility.settle()
    if not registry.torch_devices:
        raise DeviceError(f"No CUDA GPUs are available: {visibility.VARIABLE} hides them all")


def is_initialized() -> bool:
    return is_available()


def is_available() -> bool:
    return device_count() > 0


def device_count() -> int:
    visibility.refresh()
    return len(registry.torch_devices)


def current_device() -> int:
    return current.index()


def set_device(device: Any) -> None:
    init()
    current.exchange(index_of(device))


class device:
    """A block with another current device. None or a negative index changes nothing."""

    def __init__(self, device: Any) -> None:
        self.idx, self.prev_idx = index_of(device), -1

    def __enter__(self) -> None:
        init()
        self.prev_idx = current.exchange(self.idx)

    def __exit__(self, *exception: object) -> None:
        current.exchange(self.prev_idx)


class device_of(device):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == registry.torch_type else -1)


def synchronize(device: Any = None) -> None:
    """Programs call it to time their work, and a timed loop often discards its results."""
    resolve(device)
    pending.synchronize()
    queue.pending.runs_discarded = True


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """The name and the memory are the device's. The rest is there for code that reads it."""

    name: str
    total_memory: int
    uuid: uuid.UUID
    gcnArchName: str
    major: int = _CAPABILITY[0]
    minor: int = _CAPABILITY[1]
    multi_processor_count: int = 1
    max_threads_per_multi_processor: int = 1024
    regs_per_multiprocessor: int = 1 << 16
    shared_memory_per_block: int = 1 << 15
    shared_memory_per_multiprocessor: int = 1 << 15
    warp_size: int = 32
    L2_cache_size: int = 0
    clock_rate: int = 0
    memory_clock_rate: int = 0
    memory_bus_width: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


def get_device_properties(device: Any = None) -> DeviceProperties:
    chosen = resolve(device)
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{chosen} {chosen.name}")
    return DeviceProperties(chosen.name, chosen.total_memory, identity, chosen.name)


def get_device_name(device: Any = None) -> str:
    return resolve(device).name


def get_device_capability(device: Any = None) -> tuple[int, int]:
    resolve(device)
    return _CAPABILITY


def can_device_access_peer(device: Any, peer_device: Any) -> bool:
    resolve(device), resolve(peer_device)
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_tf32_supported() -> bool:
    return False
