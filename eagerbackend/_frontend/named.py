"""Calls on *named* devices: those that torch knows under a type of ours, as in ``iree:1``.

Their tensors take the same routes as any backend tensor. This module sorts out what crosses from
one device to another, and gives torch's CPU kernels aliases of their memory.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.torch_internals import CPU, native, storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend.schema import Args, Kwargs, Schema, map_tensors, tensors_in
from eagerbackend._frontend.tensor import Tensor, device_of, is_named
from eagerbackend._runtime import storage as storages


class _Thread(threading.local):
    index = 0  # of the device that a name without one means


thread = _Thread()


def is_name(value: Any) -> bool:
    return type(value) is torch.device and value.type == registry.TORCH_TYPE


def resolve(name: torch.device) -> Device:
    return registry.resolve(name if name.index is not None else f"{name}:{thread.index}")


def is_involved(args: Args, kwargs: Kwargs) -> bool:
    if not registry.torch_devices:
        return False
    return is_name(kwargs.get("device")) or any(map(is_named, tensors_in([args, *kwargs.values()])))


def place_of(device: Device, args: Args, kwargs: Kwargs) -> torch.device:
    """Where torch is told that a call's results are, if it runs on `device`."""
    if device not in registry.torch_devices or not is_involved(args, kwargs):
        return CPU
    return torch.device(registry.TORCH_TYPE, registry.torch_devices.index(device))


def gather(
    handler: Callable[..., Any], schema: Schema, args: Args, kwargs: Kwargs, default: Device | None
) -> Any:
    """Have `handler` take a call, with plain tensors for the operands that are elsewhere."""
    operands, asked = schema.tensors(args, kwargs), kwargs.get("device")
    if asked == CPU:
        with_values = map_tensors(lambda t: storages.peek(t) if is_named(t) else t, args)
        with native():
            return schema.call(*with_values, **kwargs)
    if is_name(asked):
        device = default = resolve(asked)  # type: ignore[arg-type]
    else:  # to torch, other backend tensors are on the CPU, so they follow as plain ones do
        device = next(device_of(t) for _, t in operands if is_named(t))  # type: ignore[assignment]
        operands = [(name, t) for name, t in operands if not is_named(t)]
    written = {id(t) for name, t in operands if name in schema.written}
    elsewhere = (t for _, t in operands if type(t) is Tensor and device_of(t) is not device)
    plain = {id(t): storages.peek(t) for t in elsewhere if id(t) not in written}
    return handler(schema, *map_tensors(lambda t: plain.get(id(t), t), (args, kwargs)), default)


def on_aliases(run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs) -> Any:
    """`run` a CPU kernel, and give the named operands what it has done to their aliases."""
    if not is_involved(args, kwargs):
        return run(args, kwargs)
    operands = {id(t): t for t in tensors_in([args, *kwargs.values()]) if is_named(t)}
    aliases = {key: storages.view_like(t, storage_of(t)) for key, t in operands.items()}
    args, kwargs = map_tensors(lambda t: aliases.get(id(t), t), (args, kwargs))
    try:
        results = run(args, kwargs | {"device": CPU} if is_name(kwargs.get("device")) else kwargs)
    finally:
        for key, alias in aliases.items():
            _follow(operands[key], alias)
    originals = {id(alias): operands[key] for key, alias in aliases.items()}
    return map_tensors(lambda t: originals.get(id(t), t), results)


def _follow(tensor: torch.Tensor, alias: torch.Tensor) -> None:
    """The kernel may have resized the alias, or pointed it at other memory."""
    memory = storage_of(alias)
    storage = storages.named_for(memory, tensor.device)
    if storage.nbytes() != memory.nbytes():
        storages.point_at(storage, memory)
    layouts = {(t.shape, t.stride(), t.storage_offset()) for t in (tensor, alias)}
    if storage is not storage_of(tensor) or len(layouts) > 1:
        torch_internals.set_layout(tensor, storage, alias)
