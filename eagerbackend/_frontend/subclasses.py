"""Tensors of other subclasses. One that wraps tensors, and can list them, moves with them."""

from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import torch_internals


def is_wrapper(t: torch.Tensor) -> bool:
    return hasattr(type(t), "__tensor_flatten__") and hasattr(type(t), "__tensor_unflatten__")


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_own_functions(t: torch.Tensor) -> bool:
    """Whether its class changes what torch's functions do, which a copy of its values would not."""
    owner = next(kind for kind in type(t).__mro__ if "__torch_function__" in vars(kind))
    is_off = vars(owner)["__torch_function__"] is torch_internals.no_torch_function
    return owner is not torch.Tensor and not is_off


def parts(t: Any) -> list[torch.Tensor]:
    """The tensors that hold its values: any but a wrapper is its own."""
    if not is_wrapper(t):
        return [t] if isinstance(t, torch.Tensor) else []
    return [part for name in t.__tensor_flatten__()[0] for part in parts(getattr(t, name))]


def map_parts(change: Callable[[torch.Tensor], torch.Tensor], t: Any) -> Any:
    if not is_wrapper(t):
        return change(t) if isinstance(t, torch.Tensor) else t
    names, context = t.__tensor_flatten__()
    with torch.no_grad():
        inner = {name: map_parts(change, getattr(t, name)) for name in names}
        return type(t).__tensor_unflatten__(inner, context, t.shape, t.stride())
