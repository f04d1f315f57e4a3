"""One step of a GRU or an LSTM after its products, and its gradient, as torch's fused ops.

Their workspace has the step's slopes, one after another along each row.
"""

import functools
from collections.abc import Sequence
from typing import Any

from eagerbackend._core import recurrent_cells as cells
from eagerbackend._ir.value import Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.rule import Call, require, require_dtype, rule


def _functions(call: Call) -> cells.Functions:
    """Each gate is a step, so that all who read it share a kernel."""
    return cells.Functions(
        lambda x: call.materialize(f.sigmoid(x)), lambda x: call.materialize(f.tanh(x)), where
    )


def _pieces(x: Value, units: int, count: int) -> list[Value]:
    return [x.narrow(1, i * units, units) for i in range(count)]


def _joined(call: Call, position: int, pieces: Sequence[Value]) -> Value:
    """In one step, which picks among them: each write to a part would be a launch of its own."""
    (rows, units), count = pieces[0].shape, len(pieces)
    number, value = call.coordinate((rows, count, units), 1), pieces[0].unsqueeze(1)
    for i, piece in enumerate(pieces[1:], 1):
        value = where(number.eq(i), piece.unsqueeze(1), value)
    result = call.result(position, (rows, count * units))
    call.write(result.unflatten(1, (count, units)), value)
    return result


def _step(kind: str, call: Call, x: Value, h: Value, state: Value, *biases: Any) -> Any:
    require(all(bias is None for bias in biases), "there is no rule for it")
    require_dtype(call.dtype, ("f32", "f64"))
    inputs, hiddens = (_pieces(gates, state.shape[1], cells.GATES[kind]) for gates in (x, h))
    hidden, cell, slopes = cells.step(kind, _functions(call), inputs, hiddens, state, state)
    results = [hidden, cell] if kind == "lstm" else [hidden]
    return *results, _joined(call, len(results), [*map(call.materialize, slopes())])


def _step_back(kind: str, call: Call, *operands: Any) -> tuple[list[Value], list[Value], Value]:
    grad, carry, workspace, has_bias = operands
    require(not has_bias, "there is no rule for it")
    require_dtype(call.dtype, ("f32", "f64"))
    slopes = _pieces(workspace, grad.shape[1], cells.SLOPES[kind])
    return cells.step_back(kind, _functions(call), grad, carry, slopes)


for _kind in "gru", "lstm":
    rule(f"_thnn_fused_{_kind}_cell", exact_probe=True)(functools.partial(_step, _kind))


@rule("_thnn_fused_gru_cell_backward", exact_probe=True)
def _gru_backward(call: Call, grad: Value, workspace: Value, has_bias: bool) -> tuple[Value, ...]:
    to_hidden, to_input, past = _step_back("gru", call, grad, 0, workspace, has_bias)
    return _joined(call, 0, to_input), _joined(call, 1, to_hidden), past


@rule("_thnn_fused_lstm_cell_backward_impl", exact_probe=True)
def _lstm_backward(call: Call, grad: Any, carry: Any, cell: Value, *rest: Any) -> tuple[Value, ...]:
    grad, carry = (cell.like(0).expand(cell.shape) if x is None else x for x in (grad, carry))
    gates, _, past = _step_back("lstm", call, grad, carry, *rest[1:])
    return _joined(call, 0, gates), past
