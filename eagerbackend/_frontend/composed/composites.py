"""Composite ops whose C++ is wrong or slow on backend tensors, before anything dispatches to us."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._frontend.composed import recurrent_layers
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
_REPLACED |= recurrent_layers.LAYERS


def is_sound(name: str) -> bool:
    return name not in _OPERANDS and name not in _REPLACED


def guarded(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, or a stand-in for it that is right."""
    kernel = _lending(name, kernel) if name in _OPERANDS else kernel
    return functools.partial(_REPLACED[name], kernel) if name in _REPLACED else kernel


def _lending(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        operands, position = list(args), _OPERANDS[name]
        if type(args[position]) is Tensor and args[position].is_cpu:
            operands[position] = storages.lend(args[position])
        # The sparse ones also read what they compute from that operand.
        with torch_internals.without_modes() if "sparse" in name else contextlib.nullcontext():
            return kernel(*operands, **kwargs)

    return call


# Autocast leaves these to the products inside them. Under `inference_mode` they would reach the
# backend whole, below autocast.
_CAST_INSIDE = """einsum tensordot inner linalg_multi_dot chain_matmul linalg_matmul lstm_cell
    gru_cell rnn_tanh_cell rnn_relu_cell lstm.input gru.input rnn_tanh.input rnn_relu.input
    lstm.data gru.data rnn_tanh.data rnn_relu.data""".split()


def _under_autocast(op: Any, kernel: Callable[..., Any], keys: Any, *args: Any, **more: Any) -> Any:
    if torch.is_inference_mode_enabled() and not torch_internals.is_recording_reads():
        return kernel(*args, **more)
    return op.redispatch(torch_internals.without_key(keys, "AutocastCPU"), *args, **more)


def override(key: str) -> torch.library.Library:
    """The overrides last as long as the returned object."""
    library = torch.library.Library("aten", "IMPL")
    for name in _OPERANDS | _REPLACED:
        op: Any = functools.reduce(getattr, name.split("."), torch.ops)
        if kernel := torch_internals.composite_kernel(op, implicit=True):
            library.impl(op, guarded(name, kernel), f"Autograd{key}")
    for op in map(torch_internals.aten_op, _CAST_INSIDE if key == "CPU" else ()):
        kernel = torch_internals.composite_kernel(op, implicit=True)
        if kernel and not torch_internals.kernel_at(op, "AutocastCPU"):
            cast = functools.partial(_under_autocast, op, guarded(str(op), kernel))
            library.impl(op, cast, "AutocastCPU", with_keyset=True)
    return library
