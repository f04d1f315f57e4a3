"""Layers that move their inputs to a device."""

from typing import Any

import torch
from torch import nn

from eagerbackend._api.backend import backend
from eagerbackend._api.moving import to
from eagerbackend._core.nn_internals import map_nested_tensors
from eagerbackend._devices.registry import DeviceLike
from eagerbackend._parallel.naming import with_ordinal


def moved(nested: Any, device: DeviceLike) -> Any:
    """A tensor that stands in several places is moved once."""
    copies: dict[int, torch.Tensor] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = to(tensor, device)
        return copies[id(tensor)]

    return map_nested_tensors(move, nested)


def check_is_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")


class DeviceTransfer(nn.Module):
    """Moves its inputs. One input gives one output, and several give a tuple.

    `non_blocking` is accepted as torch's own `to` does; a transfer is over when the call returns.
    """

    __module__ = "eagerbackend.parallel"

    def __init__(
        self,
        target_device: DeviceLike,
        device_ordinal: int | None = None,
        non_blocking: bool = False,
    ) -> None:
        super().__init__()
        self.target_device = with_ordinal(target_device, device_ordinal)
        self.non_blocking = non_blocking

    def forward(self, *inputs: Any) -> Any:
        return moved(inputs[0] if len(inputs) == 1 else inputs, self.target_device)

    def extra_repr(self) -> str:
        return str(self.target_device)


class OnDevice(nn.Module):
    """Moves `module` to the device, and then the inputs of each call."""

    __module__ = "eagerbackend.parallel"

    def __init__(
        self,
        module: nn.Module,
        target_device: DeviceLike,
        device_ordinal: int | None = None,
        non_blocking: bool = False,
    ) -> None:
        super().__init__()
        check_is_module(module)
        self.target_device = with_ordinal(target_device, device_ordinal)
        self.non_blocking = non_blocking
        self.module = to(module, self.target_device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return run_on(self.target_device, self.module, args, kwargs)

    def extra_repr(self) -> str:
        return str(self.target_device)


def run_on(device: DeviceLike, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """The backend is set meanwhile, so that what the module creates is on its device too."""
    args, kwargs = moved((args, kwargs), device)
    with backend(device):
        return module(*args, **kwargs)
