"""Which device an op runs on."""

import weakref
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from eagerbackend._core import torch_internals
from eagerbackend._core.errors import DeviceError
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend.copying import moved
from eagerbackend._frontend.schema import Args, Kwargs, Schema
from eagerbackend._frontend.tensor import Tensor, device_of
from eagerbackend._ir.pending import Cell
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.state import lock

Operand = tuple[str, torch.Tensor, Any, Cell]  # argument name, tensor, storage, cell
_followers = WeakTensorKeyDictionary()


def ours_among(tensors: list[tuple[str, torch.Tensor]]) -> list[Operand]:
    found: list[Operand] = []
    for name, tensor in tensors:
        if type(tensor) is Tensor:
            storage = storage_of(tensor)
            if (cell := getattr(storage, "_cell", None)) is not None:
                found.append((name, tensor, storage, cell))
    return found


def choose(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Device:
    return device_for(schema, ours_among(schema.tensors(args, kwargs)), default)


def device_for(schema: Schema, operands: list[Operand], default: Device | None) -> Device:
    """Where the operands live. Plain and 0-d operands follow the others, unless written to."""
    if not operands:
        return default or registry.resolve("cpu")
    device: Device = operands[0][3].device
    for operand in operands:
        if operand[3].device is not device:
            break
    else:
        return device
    leaders = (cell.device for name, t, _, cell in operands if t.dim() or name in schema.written)
    first, *others = dict.fromkeys(leaders) or [device]
    if len(others) == 1 and default in (first, others[0]) and torch_internals.is_in_backward():
        return _rehome(operands, default, others[0] if first is default else first)
    if others:
        raise DeviceError(
            f"{schema.name} got operands on {first} and on {others[0]}. "
            "Move one with eagerbackend.to(tensor, device)."
        )
    for _, tensor, _, cell in operands:
        if cell.device is not first and tensor.requires_grad and torch.is_grad_enabled():
            _bring_gradient_back(tensor)
    return first


def _rehome(operands: list[Operand], default: Device | None, device: Device) -> Device:
    """Autograd's formulas make tensors from nothing, which land on the mode's device."""
    with lock:
        for _, tensor, storage, cell in operands:
            if cell.device is default and tensor.dim():
                storages.rehome(storage, cell, device)
    return device


def _bring_gradient_back(follower: torch.Tensor) -> None:
    """Or it would stay on the device that the 0-d operand followed the others to."""
    if follower not in _followers:
        _followers[follower] = True
        # A parameter may move later; any other tensor may be gone before its gradient comes.
        alive, device = weakref.ref(follower), device_of(follower)
        follower.register_hook(
            lambda grad: moved(grad, device if (t := alive()) is None else device_of(t))
        )
