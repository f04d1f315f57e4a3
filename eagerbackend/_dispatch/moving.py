"""Moving tensors and modules to a device, and back."""

from collections import Counter
from typing import Any, TypeVar

import torch
from torch import nn

from eagerbackend._core import torch_internals
from eagerbackend._core.torch_internals import forbid_data_access, make_wrapper, native, storage_of
from eagerbackend._dispatch import cuda_exchange, patches
from eagerbackend._dispatch import tensor as tensors
from eagerbackend._dispatch.backend import get_backend
from eagerbackend._dispatch.tensor import Tensor, device_of
from eagerbackend._engine import storage as storages
from eagerbackend._engine import transfer
from eagerbackend._engine.flush import lock
from eagerbackend._runtime import registry
from eagerbackend._runtime.device import Device
from eagerbackend._runtime.registry import DeviceLike

Movable = TypeVar("Movable", torch.Tensor, nn.Module)


def _check_movable(t: object) -> None:
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(t).__name__}")
    exotic = t.layout is not torch.strided or t.is_nested or t.is_quantized or t.is_meta
    if exotic or nn.parameter.is_lazy(t):
        raise TypeError(
            "only dense tensors with data can be moved to a backend, not sparse, quantized, "
            "nested, meta or uninitialised ones"
        )


def _copy_to(t: torch.Tensor, device: Device | None) -> torch.Tensor:
    """A copy outside autograd, with the strides that `clone` gives. No device means plain."""
    if device is None:
        return storages.copy_out(t)
    patches.install()
    source = storages.peek(t) if type(t) is Tensor else t
    direct = cuda_exchange.is_direct(device, source.device)
    with native():
        strides = torch.empty_like(source, device="meta").stride()
        dense = source.stride() == strides and not (source.is_conj() or source.is_neg())
        if not dense or (source.data_ptr() % 64 if direct else not source.is_cpu):
            source = source.to(source.device if direct else "cpu", copy=True)
    result: torch.Tensor = make_wrapper(Tensor, t.shape, strides, 0, None, t.dtype)
    forbid_data_access(result)
    cell = storages.give_cell(storage_of(result), device, source.nbytes)
    with lock, native():
        cell.buffer = device._pool.allocate(cell.nbytes)
        if direct:
            cuda_exchange.copy_in(device, source, cell.buffer)
        else:
            transfer.upload(device, cell.buffer, 0, source.data_ptr(), cell.nbytes)
    return result


def _construct(t: torch.Tensor, device: DeviceLike | None) -> Any:
    _check_movable(t)
    where = registry.resolve((get_backend() or "cpu") if device is None else device)
    return _copy_to(t, where).requires_grad_(t.requires_grad)


Tensor._construct = _construct


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(t: torch.Tensor, device: Device | None) -> torch.Tensor:
        return _copy_to(t, device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.origin, ctx.torch_device = device_of(inputs[0]), inputs[0].device
        ctx.destination = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _moved(grads[0], ctx.origin).to(ctx.torch_device), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        return _moved(tangents[0], ctx.destination)


def _moved(t: torch.Tensor, device: Device | None) -> Any:
    if device_of(t) is device:
        return t
    _check_movable(t)
    return _Move.apply(t, device)


def to(x: Movable, device: DeviceLike) -> Movable:
    """Move a tensor (a differentiable copy, unless it is already there) or a module in place."""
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
    return _moved(x, device)


def move_in_place(held: list[torch.Tensor], device: Device | None) -> None:
    """Keeps each tensor's identity and ties. Everything is copied before anything changes."""
    movers = list({id(t): t for t in held if device_of(t) is not device}.values())
    for t in movers:
        _check_movable(t)
    users = Counter(id(storage_of(t)) for t in movers)
    tied: dict[int, torch.Tensor] = {}

    def copy(t: torch.Tensor) -> torch.Tensor:
        storage = id(storage_of(t))
        if users[storage] == 1 or not t.is_cpu:
            return _copy_to(t, device)
        if storage not in tied:
            tied[storage] = _copy_to(tensors.whole_storage(t), device)
        return tensors.view_like(t, storage_of(tied[storage]))

    with torch.no_grad(), torch.inference_mode(False):
        grads = [t.grad if t.is_leaf else None for t in movers]
        grads = [g if g is None or g.is_sparse else _moved(g, device) for g in grads]
        for t, new, grad in list(zip(movers, map(copy, movers), grads, strict=True)):
            _become(t, new)
            t.grad = grad


def _become(t: torch.Tensor, new: torch.Tensor) -> None:
    if type(t) is Tensor and type(new) is Tensor:
        t.data = new
        return
    state, was_parameter = dict(vars(t)), tensors.is_parameter(t)
    state.pop("_is_param", None)
    if was_parameter:
        new = nn.Parameter(new, t.requires_grad)
    vars(new.requires_grad_(t.requires_grad)).update(state)
    torch_internals.exchange_identities(t, new)
    if new.requires_grad:
        new.register_hook(_refuse_stale_gradient)


def _refuse_stale_gradient(grad: torch.Tensor) -> None:
    raise RuntimeError("a module was moved between its forward pass and this backward pass")
