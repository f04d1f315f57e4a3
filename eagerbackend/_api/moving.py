"""Moving tensors, modules and containers of them to a device, and back."""

import functools
from collections import Counter
from collections.abc import Callable
from numbers import Number
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from eagerbackend._api import containers
from eagerbackend._api.backend import given_or_current
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._devices.registry import DeviceLike
from eagerbackend._frontend import subclasses
from eagerbackend._frontend import tensor as tensors
from eagerbackend._frontend.copying import check_movable, copy_to, has_to_move, moved
from eagerbackend._interop import lazy_modules, patches
from eagerbackend._interop.identity import become
from eagerbackend._runtime.storage import byte_offset, layout_of, view_like

Movable = TypeVar("Movable")


@tensors.construct.register
def _construct(t: torch.Tensor, device: DeviceLike | None) -> Any:
    check_movable(t)
    patches.install(chosen := given_or_current(device))
    return copy_to(t, chosen).requires_grad_(t.requires_grad)


def to(x: Movable, device: DeviceLike) -> Movable:
    """Move a tensor (a differentiable copy, unless it is already there) or a module in place.

    A container comes back as one of its class, with the tensors and modules in it moved.
    """
    patches.install(chosen := registry.resolve(device))
    return _move(x, chosen)


def to_torch(x: Movable) -> Movable:
    """A differentiable plain CPU copy of a backend tensor, or a module moved back in place.

    Containers are taken as by `to`.
    """
    return _move(x, None)


def _move(x: Any, device: Device | None) -> Any:
    if isinstance(x, torch.Tensor):
        return moved(x, device)
    if not isinstance(x, nn.Module) and not containers.is_container(x):
        raise TypeError(f"expected a tensor, a module or a container, not {type(x).__name__}")
    if isinstance(x, list) and x and all(isinstance(item, Number) for item in x):
        raise TypeError("a list of numbers has nothing to move: make a tensor of it first")
    found: list[Any] = []

    def note(item: Any) -> Any:
        found.append(item)
        return item

    containers.map_contents(note, x)
    modules = [item for item in found if isinstance(item, nn.Module)]
    held = [t for module in modules for t in (*module.parameters(), *module.buffers())]
    in_modules = set(map(id, [*modules, *held]))
    loose = [t for t in found if id(t) not in in_modules and has_to_move(t, device)]
    # A differentiable copy needs memory of its own.
    constants = [t for t in loose if not (t.requires_grad and torch.is_grad_enabled())]
    tied = _overlapping([t for t in constants if not subclasses.is_wrapper(t)])
    copy = _copier(tied, device)
    copies = {id(t): copy(t) for t in tied}
    copies |= {id(t): moved(t, device) for t in loose if id(t) not in copies}
    if modules:
        move_in_place(held, device)
    return containers.map_contents(lambda item: copies.get(id(item), item), x)


def _overlapping(candidates: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those that may share elements, as tied weights do. Slices of a data set are copied alone."""
    found: dict[int, torch.Tensor] = {}
    furthest: dict[int, tuple[int, torch.Tensor]] = {}  # for each storage, an end and its tensor
    for t in sorted(candidates, key=byte_offset):
        end, earlier = furthest.get(id(storage_of(t)), (0, t))
        if byte_offset(t) < end:
            found |= {id(earlier): earlier, id(t): t}
        if (own_end := byte_offset(t) + layout_of(t).nbytes) > end:
            furthest[id(storage_of(t))] = own_end, t
    return list(found.values())


def _copier(
    movers: list[torch.Tensor], device: Device | None
) -> Callable[[torch.Tensor], torch.Tensor]:
    """What copies each of `movers`, so that views of one storage stay so."""
    users = Counter(id(storage_of(t)) for mover in movers for t in subclasses.parts(mover))
    tied: dict[int, torch.Tensor] = {}

    def copy(t: torch.Tensor) -> torch.Tensor:
        storage = id(storage_of(t))
        if users[storage] == 1 or not t.is_cpu:
            return copy_to(t, device)
        if storage not in tied:
            tied[storage] = copy_to(tensors.whole_storage(t), device)
        return (tensors.on_storage if device else view_like)(t, storage_of(tied[storage]))

    return functools.partial(subclasses.map_parts, copy)


def move_in_place(held: list[torch.Tensor], device: Device | None) -> None:
    """Keeps each tensor's identity and ties. Everything is copied before anything changes."""
    patches.install(device)
    ready = (t for t in held if not is_lazy(t))
    movers = list({id(t): t for t in ready if has_to_move(t, device)}.values())
    copy = _copier(movers, device)
    with torch.no_grad(), torch.inference_mode(False):
        grads = [t.grad if t.is_leaf else None for t in movers]
        grads = [g if g is None or g.is_sparse else moved(g, device) for g in grads]
        for t, new, grad in list(zip(movers, map(copy, movers), grads, strict=True)):
            become(t, new)
            t.grad = grad
    for t in filter(is_lazy, held):
        lazy_modules.send_to(t, device)
