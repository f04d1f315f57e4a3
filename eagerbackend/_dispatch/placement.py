"""Which device an op runs on."""

from typing import Any

import torch

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._dispatch.schema import Args, Kwargs, Schema
from eagerbackend._dispatch.tensor import Tensor
from eagerbackend._graph.pending import Cell
from eagerbackend._runtime import registry
from eagerbackend._runtime.device import Device

Operand = tuple[str, torch.Tensor, Any, Cell]  # argument name, tensor, storage, cell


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
    if others:
        raise DeviceError(
            f"{schema.name} got operands on {first} and on {others[0]}. "
            "Move one with eagerbackend.to(tensor, device)."
        )
    return first
