"""`torch.compile` once there are named devices.

Inductor would write Triton for them, and our ops are fused as they are called. So what it would
compile runs as it is, untraced: no warm-up, no recompiles, and eager's results. Other backends get
their graphs, whose ops come back to the device.
"""

from typing import Any

import torch

from eagerbackend._core import nn_internals
from eagerbackend._core.errors import DeviceError
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._devices import registry
from eagerbackend._interop.on_import import when_imported

_NEED_A_VENDORS_GPU = "inductor", "cudagraphs"


def install() -> None:
    for module, adapt in nn_internals.untraced_compile_adapters(_NEED_A_VENDORS_GPU).items():
        when_imported(module, adapt)
    name, entry = nn_internals.INDUCTOR_ENTRY
    when_imported(name, lambda module: patch(module, entry, _refusing_named))
    name, check = nn_internals.FLEX_ATTENTION_DEVICE_CHECK
    when_imported(name, lambda module: patch(module, check, _accepting_named))


def _is_named(value: Any) -> bool:
    """A tracer's stand-ins count too."""
    return isinstance(value, torch.Tensor) and value.device.type == registry.torch_type


def _refusing_named(
    generate: Function, /, graph: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    if any(map(_is_named, inputs)):
        raise DeviceError(
            f"Inductor cannot generate code for eagerbackend's {registry.torch_type} devices. Use "
            "torch.compile's default backend, or run the graph as it is: its ops are fused anyway."
        )
    return generate(graph, inputs, *args, **kwargs)


def _accepting_named(check: Function, query: torch.Tensor, *others: torch.Tensor) -> None:
    if not _is_named(query):
        check(query, *others)
