"""Composite ops whose C++ reads an operand's memory directly, before anything dispatches to us."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._dispatch.tensor import Tensor
from eagerbackend._engine import storage as storages

# The position of that operand.
_OPERANDS = {
    "aten.tensor_split.tensor_indices_or_sections": 1,
    "aten.lstm.data": 1,
    "aten.gru.data": 1,
    "aten.rnn_tanh.data": 1,
    "aten.rnn_relu.data": 1,
    "aten._pad_packed_sequence.default": 1,
    "aten._pack_padded_sequence_backward.default": 2,
    "aten.sparse_coo_tensor.indices": 0,
    "aten.sparse_coo_tensor.indices_size": 0,
    "aten._validate_sparse_coo_tensor_args.default": 0,
}


def guarded(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, given a plain tensor where it needs one."""
    if name not in _OPERANDS:
        return kernel

    def call(*args: Any, **kwargs: Any) -> Any:
        operands, position = list(args), _OPERANDS[name]
        if type(args[position]) is Tensor:
            operands[position] = storages.lend(args[position])
        # The sparse ones also read what they compute from that operand.
        with torch_internals.without_modes() if "sparse" in name else contextlib.nullcontext():
            return kernel(*operands, **kwargs)

    return call


def override() -> torch.library.Library:
    """The overrides last as long as the returned object."""
    library = torch.library.Library("aten", "IMPL")
    for name in _OPERANDS:
        op: Any = functools.reduce(getattr, name.split("."), torch.ops)
        if kernel := torch_internals.composite_kernel(op, implicit=True):
            library.impl(op, guarded(name, kernel), "AutogradCPU")
    return library
