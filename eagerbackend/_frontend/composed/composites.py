"""Composite ops whose C++ goes wrong on backend tensors, before anything dispatches to us."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from eagerbackend._core import torch_internals
from eagerbackend._frontend.tensor import Tensor, is_any_on_gpu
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


def _lstm_layer(
    x: torch.Tensor,
    hidden: torch.Tensor,
    cell: torch.Tensor,
    weights: Sequence[torch.Tensor],
    backwards: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    order, outputs = -1 if backwards else 1, []
    for from_input in F.linear(x, *weights[::2]).unbind()[::order]:
        admit, keep, new, show = (from_input + F.linear(hidden, *weights[1::2])).chunk(4, 1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
        outputs.append(hidden := show.sigmoid() * cell.tanh())
    return torch.stack(outputs[::order]), hidden, cell


def _lstm(kernel: Callable[..., Any], *args: Any) -> Any:
    """Torch takes a GPU's tensors for the CPU's, and would hand each layer to oneDNN."""
    x, (hiddens, cells), weights, has_biases, layers, dropout, train, two_ways, batch_first = args
    has_projections = hiddens.shape != cells.shape  # which oneDNN lacks
    if not (is_any_on_gpu(*args) and x.is_cpu and x.numel()) or has_projections:
        return kernel(*args)
    x, each, ends = x.transpose(0, 1) if batch_first else x, 4 if has_biases else 2, list[Any]()
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, train) if layer else x, []
        for backwards in (False, True)[: 1 + two_ways]:
            i = len(ends)
            output, *end = _lstm_layer(
                x, hiddens[i], cells[i], weights[i * each :][:each], backwards
            )
            outputs.append(output)
            ends.append(end)
        x = torch.cat(outputs, 2) if two_ways else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


# Each takes torch's kernel first.
_REPLACED: dict[str, Callable[..., Any]] = {
    f"aten.linalg_matrix_rank.{overload}": _matrix_rank
    for overload in ("atol_rtol_tensor_out", "atol_rtol_float_out", "out", "out_tol_tensor")
}
_REPLACED["aten.lstm.input"] = _lstm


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
