"""Copies of tensors on another device, with and without autograd."""

import warnings
from typing import Any

import torch
from torch import nn

from eagerbackend._core.lock import lock
from eagerbackend._core.torch_internals import CPU, native, storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.cuda import CudaDevice
from eagerbackend._devices.device import Device
from eagerbackend._frontend import subclasses
from eagerbackend._frontend import tensor as tensors
from eagerbackend._frontend.tensor import Tensor, device_of
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime import transfer


def check_movable(t: object) -> None:
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(t).__name__}")
    for part in [t, *subclasses.parts(t)] if subclasses.is_wrapper(t) else [t]:
        _check_has_values(part)


def _check_has_values(t: torch.Tensor) -> None:
    exotic = t.layout is not torch.strided or t.is_nested or t.is_quantized or t.is_meta
    if exotic or nn.parameter.is_lazy(t):
        raise TypeError(
            "only dense tensors with data can be moved to a backend, not sparse, quantized, "
            "nested, meta or uninitialised ones"
        )
    if isinstance(t, Tensor) or subclasses.is_wrapper(t):
        return
    if subclasses.has_own_dispatch(type(t)):
        raise TypeError(
            f"a {type(t).__name__} cannot be moved: it has a __torch_dispatch__ of its own, and no "
            "__tensor_flatten__ and __tensor_unflatten__ to say which tensors hold its values"
        )


def is_on(t: torch.Tensor, device: Device | None) -> bool:
    return all(device_of(part) is device for part in subclasses.parts(t))


def has_to_move(t: torch.Tensor, device: Device | None) -> bool:
    """One whose copy would behave differently stays, and is an operand like any plain tensor."""
    if is_on(t, device):
        return False
    check_movable(t)
    if subclasses.is_wrapper(t) or not subclasses.has_own_functions(t):
        return True
    warnings.warn(
        f"a {type(t).__name__} stays on the host, since a copy on {device} would lose its "
        "__torch_function__. eagerbackend.Tensor(t, device) copies its values alone.",
        stacklevel=2,
    )
    return False


def copy_to(t: torch.Tensor, device: Device | None, place: torch.device = CPU) -> torch.Tensor:
    """A copy outside autograd, with the strides that `clone` gives. No device means plain."""
    if subclasses.is_wrapper(t):
        return subclasses.map_parts(lambda part: copy_to(part, device), t)
    if device is None:
        return storages.copy_out(t)
    source = storages.peek(t) if type(t) is Tensor else t
    direct = is_on_same_gpu(device, source.device)
    with native():
        if source.numel() and not storage_of(source).nbytes():
            raise ValueError("a tensor whose storage was freed has no values to move")
        strides = torch.empty_like(source, device="meta").stride()
        dense = source.stride() == strides and not (source.is_conj() or source.is_neg())
        if not dense or (source.data_ptr() % 64 if direct else not source.is_cpu):
            source = source.to(source.device if direct else "cpu", copy=True)
        buffer = device.allocate(source.nbytes)
        if direct and source.numel():
            _copy_on_gpu(device, buffer.address, source.data_ptr(), source)
        else:
            transfer.upload(device, buffer, 0, source.data_ptr(), source.nbytes)
    with lock:
        result = tensors.pending(device, place, t.dtype, t.shape, strides)
        storages.own_cell(storage_of(result)).buffer = buffer
    return result


def is_on_same_gpu(device: Device | None, place: torch.device) -> bool:
    """Then copies between the backend's tensors and torch's CUDA tensors never leave it."""
    if not isinstance(device, CudaDevice) or place.type != "cuda" or registry.torch_type == "cuda":
        return False
    return device.index == (torch.cuda.current_device() if place.index is None else place.index)


def _copy_on_gpu(device: Any, target: int, source: int, theirs: torch.Tensor) -> None:
    """Torch's stream is drained first, and the copy has finished when this returns."""
    torch.cuda.current_stream(theirs.device).synchronize()
    device.stream.copy(target, source, theirs.nbytes)


def to_cuda_tensor(dense: torch.Tensor, place: torch.device) -> torch.Tensor:
    """`dense` is a new backend tensor, which starts at the start of its storage."""
    storages.compute(dense, "read")
    cell = storages.own_cell(storage_of(dense))
    with native():
        if cell.buffer is None or not dense.numel():  # a fallback left it on the host
            return storages.peek(dense).to(place)
        result = torch.empty_strided(dense.shape, dense.stride(), dtype=dense.dtype, device=place)
        _copy_on_gpu(cell.device, result.data_ptr(), cell.buffer.address, result)
    return result


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(t: torch.Tensor, device: Device | None) -> torch.Tensor:
        return copy_to(t, device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.origin, ctx.torch_device = device_of(inputs[0]), inputs[0].device
        ctx.destination = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return moved(grads[0], ctx.origin).to(ctx.torch_device), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        return moved(tangents[0], ctx.destination)


def moved(t: torch.Tensor, device: Device | None) -> Any:
    return _Move.apply(t, device) if has_to_move(t, device) else t
