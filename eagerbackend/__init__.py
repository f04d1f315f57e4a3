"""Run ordinary eager PyTorch as fused IREE kernels."""

from eagerbackend._core import system as _system
from eagerbackend._core.errors import DeviceError, ParityError, UnsupportedOpError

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
    "report",
    "reset_peak_memory",
    "reset_stats",
    "set_backend",
    "stats",
    "synchronize",
    "to",
    "to_torch",
]

if _system.REFUSAL:  # there is no runtime to import, and a program may go on without a backend

    def _refuse(*args: object, **kwargs: object) -> None:
        raise DeviceError(_system.REFUSAL)

    globals().update(dict.fromkeys(__all__ - globals().keys(), _refuse))
else:
    from eagerbackend import parallel
    from eagerbackend._api.backend import backend, get_backend, set_backend
    from eagerbackend._api.backend import follow_environment as _take_backend_variable
    from eagerbackend._api.memory import empty_cache, memory_info, reset_peak_memory
    from eagerbackend._api.moving import to, to_torch
    from eagerbackend._api.pending import explain, synchronize
    from eagerbackend._api.torch_devices import follow_environment as _take_cuda_variable
    from eagerbackend._api.torch_devices import register_torch_devices
    from eagerbackend._core.options import configure
    from eagerbackend._core.stats import reset_stats, stats
    from eagerbackend._devices.registry import devices
    from eagerbackend._frontend.tensor import Tensor, device_of
    from eagerbackend._report.report import report

    _take_cuda_variable()
    _take_backend_variable()
