"""A small `GRUCell` or `LSTMCell` as two products and one fused op, which torch has only for GPUs.

On the CPU it makes a dozen ops of the gates, and twice as many of their gradient. A loop over small
cells spends its time on recording those.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagerbackend._core import recurrent_cells as cells
from eagerbackend._core import torch_internals
from eagerbackend._frontend import tensor as tensors
from eagerbackend._frontend.dispatch import Mode

_aten = torch.ops.aten
_FUNCTIONS = cells.Functions(torch.sigmoid, torch.tanh, torch.where)
# Of a state. Autograd keeps more for a fused cell, and a large one gains nothing.
_MOST_ELEMENTS = 1 << 14


def _step(
    kind: str, x: Tensor, h: Tensor, state: Tensor, x_bias: Any = None, h_bias: Any = None
) -> tuple[Tensor, ...]:
    inputs, hiddens = (
        (gates if bias is None else gates + bias).chunk(cells.GATES[kind], 1)
        for gates, bias in ((x, x_bias), (h, h_bias))
    )
    hidden, cell, slopes = cells.step(kind, _FUNCTIONS, inputs, hiddens, state, state)
    results = hidden, *[cell] * (kind == "lstm"), torch.cat(slopes(), 1)
    return tuple(result.contiguous() for result in results)


def _step_back(kind: str, grad: Tensor, carry: Any, workspace: Tensor) -> list[Tensor]:
    slopes = workspace.chunk(cells.SLOPES[kind], 1)
    to_hidden, to_input, past = cells.step_back(kind, _FUNCTIONS, grad, carry, slopes)
    return [x.contiguous() for x in (torch.cat(to_input, 1), torch.cat(to_hidden, 1), past)]


def _gru_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Any, ...]:
    *gates, past = _step_back("gru", grad, 0, workspace)
    return *gates, past, *(x.sum(0) if has_bias else None for x in gates)


def _lstm_backward(grad: Any, carry: Any, cell: Tensor, *rest: Any) -> tuple[Any, ...]:
    _, workspace, has_bias = rest
    grad, carry = (torch.zeros_like(cell) if x is None else x for x in (grad, carry))
    gates, _, past = _step_back("lstm", grad, carry, workspace)
    return gates, past, gates.sum(0) if has_bias else None


def _is_small_and_usual(kind: str, x: Tensor, states: Any, *parameters: Any) -> bool:
    """Torch judges any other call."""
    on_input, on_hidden, *biases = parameters
    if type(on_hidden) is not tensors.Tensor or x.dim() != 2 or on_hidden.dim() != 2:
        return False
    if torch.is_grad_enabled() and not on_hidden.requires_grad:  # torch would not save the state
        return False
    (samples, width), units, dtype = x.shape, on_hidden.shape[1], x.dtype
    rows, biases = cells.GATES[kind] * units, [bias for bias in biases if bias is not None]
    operands = x, on_input, on_hidden, *states, *biases
    shapes: list[tuple[int, ...]] = [(samples, width), (rows, width), (rows, units)]
    shapes += [(samples, units)] * (1 + (kind == "lstm")) + [(rows,)] * len(biases)
    return (
        0 < samples * units <= _MOST_ELEMENTS
        and dtype in (torch.float32, torch.float64)
        and [t.shape for t in operands] == shapes
        and all(type(t) in (tensors.Tensor, Tensor) and t.dtype is dtype for t in operands)
        and states[-1].is_contiguous()  # the results follow its strides
        and not torch_internals.is_transformed(())
        and all(type(mode) is Mode for mode in torch_internals.mode_stack())
    )


def _cell(kind: str, kernel: Any, keys: Any, x: Tensor, state: Any, *parameters: Any) -> Any:
    states = state if kind == "lstm" else [state]
    if not (torch_internals.are_plain(keys) and _is_small_and_usual(kind, x, states, *parameters)):
        return kernel(keys, x, state, *parameters)
    shares = F.linear(x, *parameters[::2]), F.linear(states[0], *parameters[1::2])
    if kind == "gru":
        return _aten._thnn_fused_gru_cell.default(*shares, state)[0]
    hidden, cell, _ = _aten._thnn_fused_lstm_cell.default(*shares, states[1])
    return hidden, cell.clone() if cell.requires_grad else cell  # it is saved, and may be written


def override() -> torch.library.Library:
    """The overrides last as long as the returned object. Plain tensors do not meet them."""
    library = torch.library.Library("aten", "IMPL")
    for kind in "gru", "lstm":
        op = torch_internals.aten_op(f"{kind}_cell")
        cell = functools.partial(_cell, kind, torch_internals.first_python_kernel(op))
        library.impl(op, cell, torch_internals.FIRST_PYTHON_KEY, with_keyset=True)
        library.impl(f"_thnn_fused_{kind}_cell", functools.partial(_step, kind), "CPU")
    library.impl("_thnn_fused_gru_cell_backward", _gru_backward, "CPU")
    library.impl("_thnn_fused_lstm_cell_backward_impl", _lstm_backward, "CPU")
    return library
