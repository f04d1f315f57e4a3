"""Which device an op runs on. A *named* one has a name in torch too, such as ``iree:1``."""

import threading
import weakref
from typing import Any, NamedTuple

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.errors import DeviceError
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend.copying import moved
from eagerbackend._frontend.schema import Schema
from eagerbackend._frontend.tensor import Tensor, device_of
from eagerbackend._runtime import storage as storages


class _Thread(threading.local):
    index = 0  # of the device that a name without one means


thread = _Thread()


def is_name(value: Any) -> bool:
    return type(value) is torch.device and value.type == registry.torch_type


def resolve(name: torch.device) -> Device:
    return registry.resolve(name if name.index is not None else f"{name}:{thread.index}")


class Operand(NamedTuple):
    name: str  # of its argument
    tensor: torch.Tensor
    storage: Any
    device: Device


def ours_among(tensors: list[tuple[str, torch.Tensor]]) -> list[Operand]:
    ours = ((name, t, storages.cell_of(t)) for name, t in tensors if type(t) is Tensor)
    return [Operand(name, t, storage_of(t), cell.device) for name, t, cell in ours if cell]


def choose(
    schema: Schema, tensors: list[tuple[str, torch.Tensor]], default: Device | None
) -> Device:
    """Where the operands live. Plain and 0-d operands follow the others, unless written to."""
    if not (operands := ours_among(tensors)):
        return default or registry.resolve("cpu")
    device = operands[0].device
    if all(operand.device is device for operand in operands):
        return device
    leaders = (x.device for x in operands if x.tensor.dim() or x.name in schema.written)
    first, *others = dict.fromkeys(leaders) or [device]
    may_move = torch_internals.is_in_backward() and all(x.tensor.is_cpu for x in operands)
    if len(others) == 1 and default in (first, others[0]) and may_move:
        # Autograd's formulas make tensors from nothing, which land on the mode's device.
        device = others[0] if first is default else first
        for operand in operands:
            if operand.device is default and operand.tensor.dim():
                storages.rehome(operand.tensor, device)
        return device
    if others:
        raise DeviceError(
            f"{schema.name} got operands on {first} and on {others[0]}. "
            "Move one with eagerbackend.to(tensor, device)."
        )
    for _, tensor, _, place in operands if torch.is_grad_enabled() else ():
        if place is not first and tensor.requires_grad and tensor.is_cpu:
            _bring_gradient_back(tensor)
    return first


def _bring_gradient_back(follower: torch.Tensor) -> None:
    """Or it would stay on the device that the 0-d operand followed the others to."""
    if not any(hasattr(hook, "brings_back") for hook in torch_internals.hooks_of(follower)):
        # A parameter may move later; any other tensor may be gone before its gradient comes.
        alive, device = weakref.ref(follower), device_of(follower)

        def bring_back(grad: torch.Tensor) -> Any:
            return moved(grad, device if (t := alive()) is None else device_of(t))

        bring_back.brings_back = True  # type: ignore[attr-defined]
        follower.register_hook(bring_back)
