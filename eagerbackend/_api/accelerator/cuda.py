"""What only ``torch.cuda`` has: its old tensor types, and NVIDIA's tools and libraries."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from eagerbackend._api.accelerator import devices, legacy_types
from eagerbackend._core import nn_internals
from eagerbackend._core.errors import DeviceError
from eagerbackend._core.wrapping import around

# These only tune, mark or tidy up for NVIDIA's software, so a program is right without them.
_HINTS = """ipc_collect set_sync_debug_mode caching_allocator_enable _sleep nvtx.range_push
    nvtx.range_pop nvtx.range_start nvtx.range_end nvtx.mark profiler.start profiler.stop"""
_REFUSED = {
    "CUDA graphs are not needed, since a repeated step is replayed by itself": """CUDAGraph graph
        graph_pool_handle""",
    "there is no CUDA runtime for code that is compiled for NVIDIA": """cudart current_blas_handle
        current_solver_handle ExternalStream get_stream_from_external nccl.version""",
    "the backend has an allocator of its own": """CUDAPluggableAllocator MemPool use_mem_pool
        caching_allocator_alloc caching_allocator_delete change_current_allocator host_memory_stats
        memory_snapshot memory._record_memory_history memory._snapshot memory._dump_snapshot""",
    "it asks NVIDIA's management library": """clock_rate list_gpu_processes memory_usage power_draw
        temperature utilization""",
}


def _find(name: str) -> tuple[Any, str]:
    """The module of ``torch.cuda`` that has a name such as ``nvtx.mark``, and the name there."""
    part, _, last = name.rpartition(".")
    return getattr(torch.cuda, part) if part else torch.cuda, last


def _refusing(name: str, reason: str) -> Any:
    """A class stays one, since libraries name it in annotations and subclass it."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise DeviceError(f"torch.cuda.{name} does not work on eagerbackend's devices: {reason}")

    if isinstance(original := getattr(*_find(name), refuse), type):
        return type(original)(name, (original,), {"__new__": refuse})
    return around(original, refuse)


def _as_they_are(callables: Any, *args: Any, **kwargs: Any) -> Any:
    return callables


def _answering(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def install(shared: dict[str, Any]) -> None:
    own = legacy_types.classes() | {
        "get_allocator_backend": _answering("native"),
        "get_arch_list": lambda: ["sm_{}{}".format(*devices.get_device_capability())],
        "get_sync_debug_mode": _answering(0),
        "make_graphed_callables": _as_they_are,
    }
    own |= dict.fromkeys(_HINTS.split(), _answering(None))
    for reason, names in _REFUSED.items():
        own |= {name: _refusing(name, reason) for name in names.split()}
    _replace(shared | own)
    legacy_types.install()
    torch.backends.cuda.is_built = _answering(True)
    vars(torch.backends.cudnn.m).update(  # type: ignore[attr-defined]
        is_acceptable=_answering(False), is_available=_answering(False), version=_answering(None)
    )
    nn_internals.share_attention_switches()
    nn_internals.keep_torchscript_from_gpu_compilers()


def _replace(functions: dict[str, Any]) -> None:
    """Also in the submodules, such as ``torch.cuda.memory``, that define or import them."""
    parts = [vars(m) for name, m in sys.modules.copy().items() if name.startswith("torch.cuda.")]
    for name, function in functions.items():
        module, name = _find(name)
        original = getattr(module, name, function)
        for part in (part for part in parts if part.get(name) is original):
            part[name] = function
        setattr(module, name, function)
