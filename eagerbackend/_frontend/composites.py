"""Composite ops whose C++ goes wrong on backend tensors, before anything dispatches to us."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._frontend import recurrent
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._runtime import storage as storages

# These read the memory of the operand at this position directly.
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
    **{f"aten._foreach_{op}.Tensor": 3 for op in ("addcdiv", "addcdiv_", "addcmul", "addcmul_")},
}


def _matrix_rank(
    kernel: Callable[..., Any], *args: Any, out: torch.Tensor, **kwargs: Any
) -> torch.Tensor:
    """Given a subclass or a mode, torch's code leaves `out` unwritten."""
    kernel(*args, out=out, **kwargs)  # checks and resizes it
    return out.copy_(torch.ops.aten.linalg_matrix_rank(*args, **kwargs))


# Each takes torch's kernel first.
_REPLACED: dict[str, Callable[..., Any]] = {
    f"aten.linalg_matrix_rank.{overload}": _matrix_rank
    for overload in ("atol_rtol_tensor_out", "atol_rtol_float_out", "out", "out_tol_tensor")
}
_REPLACED["aten.lstm.input"] = recurrent.lstm


def is_sound(name: str) -> bool:
    return name not in _OPERANDS and name not in _REPLACED


def guarded(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, or a stand-in for it that is right."""
    if name in _REPLACED:
        return functools.partial(_REPLACED[name], kernel)
    if name not in _OPERANDS:
        return kernel

    def call(*args: Any, **kwargs: Any) -> Any:
        operands, position = list(args), _OPERANDS[name]
        if type(args[position]) is Tensor and args[position].is_cpu:
            operands[position] = storages.lend(args[position])
        # The sparse ones also read what they compute from that operand.
        with torch_internals.without_modes() if "sparse" in name else contextlib.nullcontext():
            return kernel(*operands, **kwargs)

    return call


def override(key: str) -> torch.library.Library:
    """The overrides last as long as the returned object."""
    library = torch.library.Library("aten", "IMPL")
    for name in (*_OPERANDS, *_REPLACED):
        op: Any = functools.reduce(getattr, name.split("."), torch.ops)
        if kernel := torch_internals.composite_kernel(op, implicit=True):
            library.impl(op, guarded(name, kernel), f"Autograd{key}")
    return library
