"""Moving tensors and modules to a device, and back."""

from collections import Counter
from typing import Any, TypeVar

import torch
from torch import nn

from eagerbackend._api.backend import given_or_current
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._devices.registry import DeviceLike
from eagerbackend._frontend import tensor as tensors
from eagerbackend._frontend.copying import check_movable, copy_to, moved
from eagerbackend._frontend.tensor import Tensor, device_of
from eagerbackend._interop import patches
from eagerbackend._interop.identity import become

Movable = TypeVar("Movable", torch.Tensor, nn.Module)


def _construct(t: torch.Tensor, device: DeviceLike | None) -> Any:
    check_movable(t)
    patches.install()
    return copy_to(t, given_or_current(device)).requires_grad_(t.requires_grad)


Tensor._construct = _construct


def to(x: Movable, device: DeviceLike) -> Movable:
    """Move a tensor (a differentiable copy, unless it is already there) or a module in place."""
    patches.install()
    return _move(x, registry.resolve(device))


def to_torch(x: Movable) -> Movable:
    """A differentiable plain CPU copy of a backend tensor, or a module moved back in place."""
    return _move(x, None)


def _move(x: Any, device: Device | None) -> Any:
    if isinstance(x, nn.Module):
        move_in_place([*x.parameters(), *x.buffers()], device)
        return x
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"expected a tensor or a module, not {type(x).__name__}")
    return moved(x, device)


def move_in_place(held: list[torch.Tensor], device: Device | None) -> None:
    """Keeps each tensor's identity and ties. Everything is copied before anything changes."""
    patches.install()
    movers = list({id(t): t for t in held if device_of(t) is not device}.values())
    for t in movers:
        check_movable(t)
    users = Counter(id(storage_of(t)) for t in movers)
    tied: dict[int, torch.Tensor] = {}

    def copy(t: torch.Tensor) -> torch.Tensor:
        storage = id(storage_of(t))
        if users[storage] == 1 or not t.is_cpu:
            return copy_to(t, device)
        if storage not in tied:
            tied[storage] = copy_to(tensors.whole_storage(t), device)
        return tensors.view_like(t, storage_of(tied[storage]))

    with torch.no_grad(), torch.inference_mode(False):
        grads = [t.grad if t.is_leaf else None for t in movers]
        grads = [g if g is None or g.is_sparse else moved(g, device) for g in grads]
        for t, new, grad in list(zip(movers, map(copy, movers), grads, strict=True)):
            become(t, new)
            t.grad = grad
