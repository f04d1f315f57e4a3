"""The tensor subclass. Its methods cover what torch does without going through dispatch."""

import copy
import functools
import gc
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.lock import lock
from eagerbackend._core.stats import counters
from eagerbackend._core.torch_internals import CPU, make_wrapper, native, storage_of, without_modes
from eagerbackend._devices.device import Device
from eagerbackend._frontend import addresses, dispatch, reshaping, subclasses
from eagerbackend._frontend.schema import tensors_in
from eagerbackend._ir.recipe import Layout
from eagerbackend._runtime import queue, transfer
from eagerbackend._runtime import storage as storages

_VIEWING = {int, slice, type(None), type(...)}


def _is_a_fill(x: torch.Tensor, key: Any, value: Any) -> bool:
    """For ``x[key] = value``, where torch would make a tensor of the number first."""
    if not _converts_alike(value, x.dtype):
        return False
    is_torchs = torch.Tensor.__setitem__ is torch_internals.TensorBase.__setitem__
    is_view = _VIEWING.issuperset(map(type, key if type(key) is tuple else [key]))
    return is_view and is_torchs and not torch_internals.are_functions_watched()


def _converts_alike(value: Any, dtype: torch.dtype) -> bool:
    """Torch converts an assigned number in its own way; these come out the same."""
    is_wide = dtype in (torch.float32, torch.float64)
    if type(value) is float:
        return is_wide and abs(value) < 1e38
    is_integer = type(value) in (int, bool) and -(2**63) <= value < 2**63
    return is_integer and (is_wide or dtype is torch.int64 or 0 <= value < 128)


def _plain_like(tensor: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    """Torch refuses some reads of a tensor that requires grad, and should still do so."""
    return plain.requires_grad_() if tensor.requires_grad else plain


def _reading(name: str) -> Callable[..., Any]:
    def method(self: torch.Tensor, *args: Any) -> Any:
        plain = storages.peek(self)
        with native():
            return getattr(plain, name)(*args)

    return method


def _scalar(name: str) -> Callable[..., Any]:
    """A tracer has to see the read, or it would take the value for a constant."""
    untraced = _reading(name)

    def method(self: torch.Tensor) -> Any:
        if not torch_internals.is_recording_reads():
            return untraced(self)
        storages.settle(self)
        return getattr(torch_internals.TensorBase, name)(self)

    torch_internals.hide_from_dynamo(method)
    return method


def _lending(name: str) -> Callable[..., Any]:
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_cpu and name == "__dlpack__":
            raise BufferError(f"DLPack cannot describe {self.device}. Export `tensor.cpu()`.")
        if not self.is_cpu and name != "numpy":  # as on any device but the CPU, torch refuses
            return getattr(torch.Tensor, name)(self, *args, **kwargs)
        plain = _plain_like(self, storages.lend(self))
        if (device := device_of(self)) is not None and device.target.is_host:
            counters.bytes_to_host += self.nbytes
        operands = [storages.peek(x) if type(x) is Tensor else x for x in args]
        with without_modes():
            result = getattr(plain, name)(*operands, **kwargs)
        return self if result is plain else result

    return method


def _address(name: str) -> Callable[..., Any]:
    def method(self: torch.Tensor) -> int:
        start = addresses.hand_out(storage_of(self), name)
        return start + storages.byte_offset(self) if self.numel() else 0

    torch_internals.hide_from_dynamo(method)
    return method


@functools.singledispatch
def construct(t: object, device: Any) -> Any:
    """``Tensor(t, device)``. `_api/moving.py` registers what can be moved."""
    raise TypeError(f"expected a tensor, not {type(t).__name__}")


class Tensor(torch.Tensor):
    """A tensor whose values live on a backend device.

    ``Tensor(t, device=None)`` is a copy of `t`, outside its autograd graph. The default device is
    the current backend, or else ``"cpu"``.
    """

    __module__ = "eagerbackend"
    __torch_function__ = torch_internals.no_torch_function
    __torch_dispatch__: Any = classmethod(dispatch.for_tensor)

    def __new__(cls, t: torch.Tensor, device: Any = None, **state: Any) -> Any:
        if not state:
            return construct(t, device)
        # Loaders rebuild a parameter as ``type(old)(values, requires_grad=..., **vars(old))``.
        if device is not None or not state.keys() & {"requires_grad", "_is_param"}:
            raise TypeError(f"Tensor() got an unexpected keyword argument {next(iter(state))!r}")
        parameter = torch.nn.Parameter(t, state.pop("requires_grad", True))
        vars(parameter).update({k: v for k, v in state.items() if k != "_is_param"})
        return parameter

    def __init__(self, t: torch.Tensor, device: Any = None, **state: Any) -> None:
        pass

    @property
    def elem(self) -> "DeviceArray":
        """The result on the device. Asking for it computes it."""
        return DeviceArray(self)

    tolist = _reading("tolist")
    # Torch calls these with dispatch off, as in torch.tensor([t0, t1]).
    item = _scalar("item")
    __bool__, __int__, __index__ = map(_scalar, ("__bool__", "__int__", "__index__"))
    __float__, __complex__ = map(_scalar, ("__float__", "__complex__"))
    numpy, __dlpack__ = _lending("numpy"), _lending("__dlpack__")
    apply_, map_, map2_ = map(_lending, ("apply_", "map_", "map2_"))
    data_ptr, const_data_ptr = map(_address, ("data_ptr", "const_data_ptr"))

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError("a backend tensor has no address that NVIDIA's software could use")

    def untyped_storage(self) -> Any:
        return addresses.hand_out_storage(storage_of(self))

    def __setitem__(self, key: Any, value: Any) -> None:
        if _is_a_fill(self, key, value):
            self[key].fill_(value)
        else:
            super().__setitem__(key, value)

    def __coerce_same_metadata_as_tangent__(self, metadata: Any, kind: Any = None) -> Any:
        """A compiled backward pass that expects a plain gradient can take this one."""
        return self if kind is torch.Tensor else None

    def is_shared(self) -> bool:
        return bool(storages.alias_of(storage_of(self)).is_shared())

    def as_subclass(self, cls: type) -> Any:
        if cls is Tensor:
            return self.view(self.shape)
        with without_modes():
            return PlainAlias.apply(self).as_subclass(cls)

    def __repr__(self) -> str:  # type: ignore[override]
        plain = storages.peek(self)
        with native():
            text = repr(plain).removesuffix(")")
        if not self.is_cpu:
            values, *rest = re.split(r"(?=,\s+(?:size|dtype)=)", text, maxsplit=1)
            text = "".join([values, f", device='{self.device}'", *rest])
        if self.grad_fn is not None:
            text += f", grad_fn=<{type(self.grad_fn).__name__}>"
        elif self.requires_grad:
            text += ", requires_grad=True"
        return f"Parameter containing:\n{text})" if is_parameter(self) else f"{text})"

    def __format__(self, format_spec: str) -> str:
        if self.dim() == 0 and not is_parameter(self):
            return format(self.item(), format_spec)
        return object.__format__(self, format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved as a plain tensor, so that the file loads without this package."""
        plain = _plain_like(self, storages.lend(self))
        with without_modes():
            if is_parameter(self):
                plain = torch.nn.Parameter(plain, self.requires_grad)
            vars(plain).update({k: v for k, v in vars(self).items() if k != "_is_param"})
            return plain.__reduce_ex__(protocol)

    def __copy__(self) -> torch.Tensor:
        twin = self.data.requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # raises
        if is_parameter(self):
            twin = self.detach().clone()
        else:  # as natively, views of one storage stay views of one storage
            storage, copies = storage_of(self), memo.setdefault(Tensor, {})
            if id(storage) not in copies:
                copies[id(storage)] = storage, whole_storage(self).clone()
            twin = on_storage(self, storage_of(copies[id(storage)][1]))
            twin.grad = copy.deepcopy(self.grad, memo)
        memo[id(self)] = twin.requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


reshaping.add_methods(Tensor)


def pending(
    device: Device, place: torch.device, dtype: Any, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """A new tensor that has no values yet. Torch takes it to be at `place`."""
    tensor: Tensor = make_wrapper(Tensor, shape, strides, dtype=dtype, device=place)
    torch_internals.forbid_data_access(tensor)
    with lock:
        queue.give_cell(storage_of(tensor), device)
    return tensor


def all_alive() -> list[Tensor]:
    """Slow, but it spares every op the upkeep of a registry."""
    return [item for item in gc.get_objects() if type(item) is Tensor]


def is_named(tensor: torch.Tensor) -> bool:
    """Whether it is a backend tensor on a device that torch knows, such as ``iree:1``."""
    return type(tensor) is Tensor and not tensor.is_cpu


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is a backend tensor, or a dense array in host memory."""
    return (
        (tensor.is_cpu or type(tensor) is Tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
    )


def is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of all of the tensor's storage."""
    storage = storage_of(tensor)
    dtype = tensor.dtype if storage.nbytes() % tensor.itemsize == 0 else torch.uint8
    layout = Layout(dtype, (storage.nbytes() // dtype.itemsize,), (1,))
    flat = transfer.view_of(storages.alias_of(storage), layout, 0)
    return on_storage(flat, storage) if type(tensor) is Tensor else flat


def on_storage(model: torch.Tensor, storage: Any) -> Tensor:
    """A backend tensor with the layout of `model`."""
    tensor: Tensor = make_wrapper(Tensor, (0,), dtype=model.dtype, device=storage.device)
    torch_internals.set_layout(tensor, storage, model)
    return tensor


def wrapped(result: torch.Tensor, storage: Any) -> Tensor:
    """The backend tensor for a native kernel's result, which is on `storage` or on its alias."""
    if storage.device != CPU:
        return on_storage(result, storage)
    return torch_internals.make_subclass(Tensor, result)


def taken_if_alone(device: Device, plain: torch.Tensor) -> torch.Tensor:
    """A backend tensor in its place, if torch allocated its memory and nothing else uses that."""
    if type(plain) is not torch.Tensor or not is_ordinary(plain) or storages.cell_of(plain):
        return plain
    if not (storage := storage_of(plain)).resizable() or torch_internals.tensors_using(storage) > 1:
        return plain
    storages.adopt(storage, device)
    with native():
        return wrapped(plain, storage)


def device_of(t: torch.Tensor) -> Device | None:
    """The backend device that a tensor lives on, or its parts do. None for a plain one."""
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"device_of takes a tensor, not {type(t).__name__}")
    if type(t) is torch.Tensor:
        return None
    if not isinstance(t, Tensor):
        parts = subclasses.parts(t) if subclasses.is_wrapper(t) else []
        return next(filter(None, map(device_of, parts)), None)
    cell = storages.cell_of(t)
    return cell.device if cell else None


def is_any_on_gpu(*nested: Any) -> bool:
    return any(device.target.is_gpu for device in filter(None, map(device_of, tensors_in(nested))))


class PlainAlias(torch.autograd.Function):
    """A plain tensor on the same memory, in the same autograd graph."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return storages.lend(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> torch.Tensor:
        return grads[0]


class DeviceArray:
    """A computed result in device memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor = tensor.detach()
        self.shape = tuple(tensor.shape)
        self.dtype = tensor.dtype
        self.device = device_of(tensor)
        storages.compute(tensor, "read")

    def to_host(self) -> np.ndarray:
        """A numpy copy of the values."""
        values = storages.copy_out(self._tensor)
        with native():
            if values.dtype is not torch.bfloat16:
                return values.numpy()
            import ml_dtypes

            return values.view(torch.int16).numpy().view(ml_dtypes.bfloat16)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_host(), dtype)

    def __repr__(self) -> str:
        values = np.array2string(self.to_host(), separator=", ", prefix="DeviceArray(")
        return f"DeviceArray({values}, dtype={self.dtype}, device={self.device})"
