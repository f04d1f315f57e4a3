"""Answers `torch.accelerator`, and ``torch.cuda`` or ``torch.iree``, for the named devices."""

import types
from typing import Any

import torch

from eagerbackend._api.accelerator import (
    checkpoints,
    cuda,
    data_parallel,
    devices,
    distributed,
    memory,
    storages,
    streams,
)
from eagerbackend._core import nn_internals
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._devices import registry
from eagerbackend._interop import current_device, device_type, generators

# What has no kernel runs natively, so a device takes every ordinary dtype.
_DTYPES = """bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64
    complex128""".split()


def install() -> None:
    functions = generators.module_functions()
    for part in (devices, memory, streams):
        functions |= {name: getattr(part, name) for name in part.__all__}
    functions |= nn_internals.private_device_functions(devices.init, current_device.exchange)
    if registry.torch_type == "cuda":
        cuda.install(functions)
    else:
        module = types.ModuleType(f"torch.{registry.torch_type}")
        vars(module).update(functions)
        nn_internals.register_device_module(registry.torch_type, module)
    if registry.torch_type != "cuda" or device_type.library is None:
        vars(torch).update(Generator=generators.Generator)
    nn_internals.serve_accelerator_calls(
        {
            "getDeviceIndex": current_device.index,
            "setDeviceIndex": current_device.exchange,
            "exchangeDevice": current_device.exchange,
            "maybeExchangeDevice": current_device.exchange,
            "getDeviceCapability": _capability,
            "getStream": streams.current_stream,
            "setStream": streams.set_stream,
            "synchronizeDevice": devices.synchronize,
            "isAllocatorInitialized": lambda: True,
            "emptyCache": memory.empty_cache,
            "emptyHostCache": lambda: None,
            "getDeviceStats": memory.memory_stats_as_nested_dict,
            "getMemoryInfo": memory.mem_get_info,
            "resetAccumulatedStats": memory.reset_accumulated_memory_stats,
            "resetPeakStats": memory.reset_peak_memory_stats,
        }
    )
    vars(torch).update(Stream=streams.Stream, Event=streams.AnyEvent)
    for part in (checkpoints, data_parallel, distributed, storages):
        part.install()
    patch(torch.autograd.profiler.profile, "__init__", _on_the_host)


def _capability(index: int) -> dict[str, Any]:
    devices.resolve(index)
    return {"supported_dtypes": {getattr(torch, name) for name in _DTYPES}}


def _on_the_host(start: Function, /, *args: Any, **kwargs: Any) -> None:
    """Torch's profiler cannot trace these devices. It lists launches among the CPU's events."""
    if kwargs.pop("use_cuda", False) or kwargs.get("use_device") == registry.torch_type:
        kwargs |= {"use_device": None, "use_cpu": True}
    start(*args, **kwargs)
