"""The methods that change a tensor's shape or strides in place, for classes with a dispatch.

Autograd finds such a class's views again by replaying the ops that made them, and does not note
these. A later write would then get another view's gradient, so the object becomes a new view.
"""

from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import torch_internals

_NAMES = "as_strided squeeze swapaxes swapdims t transpose unsqueeze".split()


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        change = getattr(torch.Tensor, f"{name}_")
        if not (torch_internals.is_view(self) and torch.is_grad_enabled()) or self.retains_grad:
            return change(self, *args, **kwargs)
        new = getattr(torch.Tensor, name)(self, *args, **kwargs)
        change(self, *args, **kwargs)
        torch_internals.exchange_implementations(self, new)
        return self

    return method


def add_methods(kind: type) -> None:
    for name in _NAMES:
        setattr(kind, f"{name}_", _in_place(name))
