"""Changes where a tensor lives, and keeps the object that modules and optimizers refer to."""

import contextlib
from typing import Any

import torch
from torch import nn

from eagerbackend._core import torch_internals
from eagerbackend._devices.device import Device
from eagerbackend._frontend import tensor as tensors
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._runtime import storage as storages


def become(t: torch.Tensor, new: torch.Tensor) -> None:
    if type(t) is Tensor and type(new) is Tensor and t.is_cpu == new.is_cpu:
        t.data = new
        return
    state, was_parameter = dict(vars(t)), tensors.is_parameter(t)
    state.pop("_is_param", None)
    if was_parameter:
        new = nn.Parameter(new, t.requires_grad)
    vars(new.requires_grad_(t.requires_grad)).update(state | vars(new))  # a wrapper has new parts
    torch_internals.exchange_identities(t, new)
    if new.requires_grad:
        new.register_hook(_refuse_stale_gradient)


def become_with_gradient(t: torch.Tensor, new: torch.Tensor) -> None:
    """Torch wants a gradient on the device and of the dtype of its tensor."""
    grad = t.grad if t.is_leaf else None
    become(t, new)
    if grad is not None and grad.shape == t.shape:
        t.grad = grad.to(t.device, t.dtype)


def _refuse_stale_gradient(grad: torch.Tensor) -> None:
    raise RuntimeError("a module was moved between its forward pass and this backward pass")


def take_over(storage: Any, users: list[torch.Tensor], device: Device) -> None:
    """Make `users`, which are all the tensors on a storage of torch's own, backend tensors."""
    with contextlib.suppress(torch.OutOfMemoryError):  # it stays on the host until an op needs it
        storages.adopt(storage, device)
    for user in users:
        with torch.inference_mode(user.is_inference()):
            become(user, tensors.on_storage(user, storage))
