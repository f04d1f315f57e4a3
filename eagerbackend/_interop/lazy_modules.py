"""Puts the parameters of a lazy module on their device once their shapes are known."""

from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._interop import identity, mode_stack

_DESTINATION, _TORCH_DEVICE = "_backend_device", "_torch_device"


def send_to(lazy: torch.Tensor, device: Device | None) -> None:
    vars(lazy).pop(_TORCH_DEVICE, None)
    vars(lazy)[_DESTINATION] = device


def converted(lazy: torch.Tensor, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """As `Module.to` wants it. One for an ``iree`` device waits on the CPU, as a plain tensor."""
    place = vars(lazy).pop(_TORCH_DEVICE, lazy.device)
    result = convert(torch.empty(0, dtype=lazy.dtype, device=place))
    if result.device.type == registry.torch_type:
        vars(lazy)[_TORCH_DEVICE] = result.device
    with mode_stack.using(None):
        place = "cpu" if result.device.type == registry.torch_type else result.device
        return lazy.to(place, result.dtype)


def made_for(place: torch.device, kind: type, dtype: torch.dtype, requires_grad: bool) -> Any:
    with mode_stack.using(None):
        empty = torch.empty(0, dtype=dtype, device="cpu")
        lazy = torch_internals.make_subclass(kind, empty, requires_grad)
    vars(lazy)[_TORCH_DEVICE] = place
    return lazy


def install() -> None:
    patch(vars(torch.nn.parameter)["UninitializedTensorMixin"], "materialize", _on_its_device)


def _on_its_device(materialize: Function, lazy: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    device = vars(lazy).pop(_DESTINATION, mode_stack.current_device())
    with mode_stack.using(None):
        materialize(lazy, *args, **kwargs)
        if (place := vars(lazy).pop(_TORCH_DEVICE, None)) is not None:
            identity.become(lazy, lazy.detach().to(place))
        elif device is not None and lazy.is_cpu and not torch_internals.is_tracing():
            identity.take_over(storage_of(lazy), [lazy], device)
