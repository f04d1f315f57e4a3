"""Ops that aten lacks. As torch ops, they are recorded, verified and replayed like any other."""

from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "eagerbackend"
_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def own_op(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """Makes an op of a function of plain tensors. Its rule has the name in the `signature`."""

    def define(natively: Callable[..., Any]) -> Any:
        name = _library.define(signature)
        _library.impl(name, natively, "CompositeExplicitAutograd")
        return getattr(getattr(torch.ops, NAMESPACE), name).default

    return define


def with_gradient(op: Any, backward: Callable[..., Any], save: Callable[..., None]) -> None:
    torch.library.register_autograd(op, backward, setup_context=save, lib=_library)
