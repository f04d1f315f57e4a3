"""Puts the parameters of a lazy module on their device once their shapes are known."""

import functools
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._devices.device import Device
from eagerbackend._interop import identity, mode_stack

_DESTINATION = "_backend_device"


def send_to(lazy: torch.Tensor, device: Device | None) -> None:
    vars(lazy)[_DESTINATION] = device


def install() -> None:
    mixin: Any = vars(torch.nn.parameter)["UninitializedTensorMixin"]
    materialize = mixin.materialize

    @functools.wraps(materialize)
    def wrapper(self: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        device = vars(self).pop(_DESTINATION, mode_stack.current_device())
        with mode_stack.using(None):
            materialize(self, *args, **kwargs)
            if device is not None and self.is_cpu and not torch_internals.is_tracing():
                identity.take_over(storage_of(self), [self], device)

    mixin.materialize = wrapper
