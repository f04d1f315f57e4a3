"""Every change that the package makes to torch. They are installed on first use, not on import."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack

from eagerbackend._core import torch_internals
from eagerbackend._core.torch_internals import TensorBase, without_modes
from eagerbackend._dispatch import tensor as tensors
from eagerbackend._dispatch.tensor import Tensor
from eagerbackend._engine import storage as storages


@functools.cache
def install() -> object:
    target: Any = torch.Tensor
    target.data = property(TensorBase.data.__get__, _set_data, doc=TensorBase.data.__doc__)
    target._make_subclass = staticmethod(_make_subclass)
    target.__deepcopy__ = _without_modes(target.__deepcopy__)
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = _lending(torch.utils.dlpack.to_dlpack)
    for types in torch_internals.foreach_type_lists():  # or optimizers take their slow path
        types.append(Tensor)
    return _override_host_readers()


def _set_data(self: torch.Tensor, value: torch.Tensor) -> None:
    """The setter does not dispatch, and would point a plain tensor at memory that is not there."""
    device = tensors.device_of(self)
    if type(value) is Tensor and device is None:
        storages.share(value, resizable=True)
    TensorBase.data.__set__(self, value)
    if device is not None:
        storages.take_in(self, device)


def _make_subclass(cls: type, data: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Torch cannot give a backend tensor another class, which lazy modules ask it to."""
    if type(data) is Tensor and cls is not Tensor:
        storages.share(data, resizable=True)
        with torch_internals.native():
            data = data.detach()
    return torch_internals.make_subclass(cls, data, *args, **kwargs)


def _without_modes(deepcopy: Callable[..., Any]) -> Callable[..., Any]:
    """A plain tensor's deepcopy insists that `new_empty` returns a plain tensor."""

    @functools.wraps(deepcopy)
    def wrapper(self: torch.Tensor, memo: Any) -> Any:
        if type(self).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return deepcopy(self, memo)
        with without_modes():
            return deepcopy(self, memo)

    return wrapper


def _lending(export: Callable[..., Any]) -> Callable[..., Any]:
    """`to_dlpack` reads the data pointer in C++."""

    def to_dlpack(data: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return export(storages.lend(data) if type(data) is Tensor else data, *args, **kwargs)

    return to_dlpack


def _override_host_readers() -> torch.library.Library:
    """These composite ops read an operand's memory above the dispatch key that we are given."""
    library = torch.library.Library("aten", "IMPL")
    for name in tensors.HOST_OPERANDS:
        op = functools.reduce(getattr, name.split("."), torch.ops.aten)
        composite = torch_internals.composite_kernel(op, implicit=True)  # type: ignore[arg-type]
        library.impl(op, functools.partial(_after_computing, name, composite), "AutogradCPU")
    return library


def _after_computing(name: str, composite: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tensors.prepare_host_operands(name, args)
    return composite(*args, **kwargs)
