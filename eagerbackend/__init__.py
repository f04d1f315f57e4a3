"""Run ordinary eager PyTorch as fused IREE kernels."""

from eagerbackend import parallel
from eagerbackend._core.errors import DeviceError, ParityError, UnsupportedOpError
from eagerbackend._core.options import configure
from eagerbackend._core.stats import reset_stats, stats
from eagerbackend._dispatch.backend import backend, get_backend, set_backend
from eagerbackend._dispatch.control import explain, synchronize
from eagerbackend._dispatch.memory import empty_cache, memory_info, reset_peak_memory
from eagerbackend._dispatch.moving import to, to_torch
from eagerbackend._dispatch.tensor import Tensor, device_of
from eagerbackend._dispatch.torch_devices import register_torch_devices
from eagerbackend._runtime.registry import devices

__all__ = [
    "DeviceError",
    "ParityError",
    "Tensor",
    "UnsupportedOpError",
    "backend",
    "configure",
    "device_of",
    "devices",
    "empty_cache",
    "explain",
    "get_backend",
    "memory_info",
    "parallel",
    "register_torch_devices",
    "reset_peak_memory",
    "reset_stats",
    "set_backend",
    "stats",
    "synchronize",
    "to",
    "to_torch",
]
