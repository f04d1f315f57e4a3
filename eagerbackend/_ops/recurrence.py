"""The recurrence of an LSTM, a GRU or a plain RNN, and its gradient, as one kernel of a CPU each.

Sequences are (time, sample, units), with the units of each gate or slope one after another.
"""

from collections.abc import Sequence

from eagerbackend._core import recurrent_cells as cells
from eagerbackend._core.contraction import Recurrence
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.recurrent_cells import CellKind
from eagerbackend._ir.value import Value, constant
from eagerbackend._ops.rule import Call, require, require_dtype, rule


def _in_panels(call: Call, weight: Value) -> Value:
    """From (gate, unit, depth) to (panel, depth, gate, unit in the panel)."""
    gates, units, depth = weight.shape
    lanes = max(call.target.vector_bytes, 32) // ITEMSIZE[weight.dtype]
    span = cells.vectors_a_gate(gates) * lanes
    whole, rest = units // span, units % span
    packed = call.temporary(weight.dtype, ((units + span - 1) // span, depth, gates, span))
    places = packed.permute(2, 0, 3, 1)
    call.write(places.narrow(1, 0, whole), weight.windows(1, 0, (whole, span), (span, 1)))
    if rest:
        last = places.narrow(1, whole, 1).squeeze([1])
        call.write(last.narrow(1, 0, rest), weight.narrow(1, whole * span, rest))
        call.write(last.narrow(1, rest, span - rest), weight.like(0))
    return packed.permute()


def _in_rows(call: Call, x: Value) -> Value:
    return x if x.attr.strides[-1] == 1 else call.materialize(x)


def _kernel(
    call: Call,
    recurrence: Recurrence,
    is_reversed: bool,
    weight: Value,
    carry: Value,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
) -> None:
    require(call.target.is_host, "there is no rule for it")
    require_dtype(weight.dtype, ("f32", "f64"))
    shape = times, _, units = outputs[0].shape[0], *carry.shape

    def placed(x: Value) -> Value:
        x = x.narrow(x.rank - 1, 0, units)
        return x.narrow(0, times - 1, times, -1) if is_reversed and x.rank == 3 else x

    words = 2 * cells.MOST_SHARERS * cells.COUNTER_PITCH
    counters = call.materialize(constant(0, "i64").expand([words])).permute()
    operands = _in_panels(call, weight), counters, carry, *map(placed, inputs)
    node = Value("recurrence", weight.dtype, shape, operands, recurrence)
    call.whole_kernel(node, [0], [counters, carry, *map(placed, outputs)])


@rule("recurrence", exact_probe=True)
def _recurrence(
    call: Call,
    shares: Value,
    hidden: Value,
    cell: Value | None,
    weight: Value,
    bias: Value | None,
    kind: CellKind,
    is_reversed: bool,
    keeps_slopes: bool,
) -> tuple[Value, Value, Value]:
    states, carry, memo = (call.result(i, shape) for i, shape in enumerate(call.shapes))
    call.write(carry, carry.like(0) if cell is None else cell)
    inputs = [_in_rows(call, shares), call.materialize(hidden)]
    inputs += [] if bias is None else [_in_rows(call, bias)]
    by_gate, outputs = weight.grouped(cells.GATES[kind], 0), [states, memo][: 1 + keeps_slopes]
    _kernel(call, Recurrence(kind, is_backward=False), is_reversed, by_gate, carry, inputs, outputs)
    return states, carry, memo


@rule("recurrence_backward", exact_probe=True)
def _recurrence_backward(
    call: Call,
    grad: Value,
    carried: Value,
    memo: Value,
    weight: Value,
    kind: CellKind,
    is_reversed: bool,
) -> tuple[Value, Value, Value]:
    to_hidden, to_input, carry = (call.result(i, shape) for i, shape in enumerate(call.shapes))
    call.write(carry, carried)
    inputs = [_in_rows(call, grad), _in_rows(call, memo)]
    turned, outputs = (
        weight.permute(1, 0).unsqueeze(0),
        [to_hidden, to_input][: 1 + (kind == "gru")],
    )
    _kernel(
        call, Recurrence(kind, is_backward=True), not is_reversed, turned, carry, inputs, outputs
    )
    return to_hidden, to_input, carry
