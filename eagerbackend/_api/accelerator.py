"""Answers `torch.accelerator` and ``torch.iree`` for the registered devices."""

import os
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._api import memory
from eagerbackend._api.pending import synchronize
from eagerbackend._core import nn_internals, torch_internals
from eagerbackend._core.wrapping import Function
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._interop import current_device, generators

# What has no kernel runs natively, so a device takes every ordinary dtype.
_DTYPES = """bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64
    complex128""".split()
_SHARED_CALLS = """empty_cache max_memory_allocated max_memory_reserved memory_allocated
    memory_reserved memory_stats reset_accumulated_memory_stats reset_peak_memory_stats
    current_stream set_stream synchronize""".split()
_recorded_at: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()


def install() -> None:
    nn_internals.serve_accelerator_calls(
        {
            "getDeviceIndex": current_device.index,
            "setDeviceIndex": current_device.exchange,
            "exchangeDevice": current_device.exchange,
            "maybeExchangeDevice": current_device.exchange,
            "getDeviceCapability": _capability,
            "getStream": _stream,
            "setStream": lambda stream: current_device.exchange(stream.device_index),
            "synchronizeDevice": _synchronize,
            "isAllocatorInitialized": lambda: True,
            "emptyCache": memory.empty_cache,
            "emptyHostCache": lambda: None,
            "getDeviceStats": _memory_stats,
            "getMemoryInfo": _free_and_total,
            "resetAccumulatedStats": _device,
            "resetPeakStats": _reset_peak,
        }
    )
    for kind in (torch.Stream, torch.Event):
        torch_internals.override_method(kind, "synchronize", _after_pending_work)
    torch_internals.override_method(torch.Event, "record", _noting_time)
    torch_internals.override_method(torch.Event, "elapsed_time", _from_noted_times)
    vars(torch).update(Generator=generators.Generator)


def device_module() -> types.ModuleType:
    """What torch expects of ``torch.iree``."""
    module, accelerator = types.ModuleType(f"torch.{registry.torch_type}"), torch.accelerator
    vars(module).update(
        {name: _with_device_keyword(getattr(accelerator, name)) for name in _SHARED_CALLS},
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: len(registry.torch_devices),
        current_device=current_device.index,
        set_device=lambda device: accelerator.set_device_index(_index(device)),
        device=lambda device: accelerator.device_index(_index(device)),
        mem_get_info=lambda device=None: _free_and_total(_index(device)),
        stream=lambda stream: accelerator.device_index(stream and stream.device_index),
        Stream=torch.Stream,
        Event=torch.Event,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    vars(module).update(generators.module_functions())
    return module


def _with_device_keyword(call: Callable[..., Any]) -> Callable[..., Any]:
    """Device modules take ``device=``, and `torch.accelerator` does not."""
    return lambda device=None: call() if device is None else call(device)


def _index(device: Any) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device.index() if index is None else index


def _device(index: int) -> Device:
    return registry.resolve(f"{registry.torch_type}:{index}")


def _capability(index: int) -> dict[str, Any]:
    _device(index)
    return {"supported_dtypes": {getattr(torch, name) for name in _DTYPES}}


def _stream(index: int) -> torch.Stream:
    _device(index)
    return nn_internals.stream_on(torch.device(registry.torch_type, index))


def _synchronize(index: int) -> None:
    _device(index)
    synchronize()


def _settled_memory(index: int) -> memory.MemoryInfo:
    """Callers expect a tensor to have its memory from the moment that it is made."""
    _synchronize(index)
    return memory.memory_info(_device(index))


def _memory_stats(index: int) -> dict[str, Any]:
    info = _settled_memory(index)
    used = {"all": {"current": info.allocated, "peak": info.peak}}
    held = info.allocated + info.cached
    reserved = {"all": {"current": held, "peak": max(held, info.peak)}}
    return {"allocated_bytes": used, "active_bytes": used, "reserved_bytes": reserved}


def _free_and_total(index: int) -> tuple[int, int]:
    info, page = _settled_memory(index), os.sysconf("SC_PAGE_SIZE")
    if info.driver_total is None:
        return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page
    used = info.allocated + info.cached if info.driver_used is None else info.driver_used
    return max(info.driver_total - used, 0), info.driver_total


def _reset_peak(index: int) -> None:
    _synchronize(index)
    _device(index).reset_peak()


def _after_pending_work(wait: Function, waiter: Any) -> None:
    if waiter.device.type == registry.torch_type:
        synchronize()
    wait(waiter)


def _noting_time(record: Function, /, event: torch.Event, *args: Any, **kwargs: Any) -> None:
    record(event, *args, **kwargs)
    if event.device.type == registry.torch_type:
        synchronize()
        _recorded_at[event] = time.perf_counter()


def _from_noted_times(elapsed: Function, event: torch.Event, end: torch.Event) -> float:
    if event in _recorded_at and end in _recorded_at:
        return (_recorded_at[end] - _recorded_at[event]) * 1000
    return elapsed(event, end)
