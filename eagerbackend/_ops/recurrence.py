"""The recurrence of an LSTM, a GRU or a plain RNN, and its gradient, as one kernel of a CPU each.

Sequences are (time, sample, units), with the units of each gate or slope one after another.
Packed ones are (row, units), and `starts` has the first row of each time, and the end.
"""

from collections.abc import Sequence
from typing import Any

from eagerbackend._core import recurrent_cells as cells
from eagerbackend._core.contraction import Recurrence
from eagerbackend._core.dtypes import ITEMSIZE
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
    starts: Value | None,
    weight: Value,
    carry: Value,
    sequences: Sequence[Value],
    others: Sequence[Value],
    outputs: Sequence[Value],
) -> None:
    require(call.target.is_host, "there is no rule for it")
    require_dtype(weight.dtype, ("f32", "f64"))
    times = outputs[0].shape[0] if starts is None else starts.shape[0] - 1
    shape = _, samples, units = times, *carry.shape

    def by_steps(x: Value) -> Value:
        return x.narrow(0, times - 1, times, -1) if is_reversed else x

    def placed(x: Value) -> Value:
        """The kernel gives a packed sequence a time's first row in place of the time."""
        x = by_steps(x) if starts is None else x.windows(0, 0, (times, samples), (1, 1))
        return x.narrow(2, 0, units)

    words = 2 * cells.MOST_SHARERS * cells.COUNTER_PITCH
    counters = call.materialize(constant(0, "i64").expand([words])).permute()
    operands = [_in_panels(call, weight), counters, carry]
    operands += (placed(_in_rows(call, x)) for x in sequences)
    operands += (x.narrow(x.rank - 1, 0, units) for x in others)
    if starts is not None:
        operands += (by_steps(starts.narrow(0, i, times)).unsqueeze(1, 2) for i in (0, 1))
    node = Value("recurrence", weight.dtype, shape, tuple(operands), recurrence)
    call.whole_kernel(node, [0], [counters, carry, *map(placed, outputs)])


@rule("recurrence", exact_probe=True)
def _recurrence(call: Call, shares: Value, hidden: Value, *rest: Any) -> tuple[Value, Value, Value]:
    cell, weight, bias, keeps_slopes, kind, is_reversed, starts = rest
    states, carry, memo = (call.result(i, shape) for i, shape in enumerate(call.shapes))
    call.write(carry, carry.like(0) if cell is None else cell)
    others = [call.materialize(hidden)] + ([] if bias is None else [_in_rows(call, bias)])
    way = Recurrence(kind, is_backward=False, is_packed=starts is not None), is_reversed, starts
    outputs = [states, memo] if keeps_slopes else [states]
    _kernel(call, *way, weight.grouped(cells.GATES[kind], 0), carry, [shares], others, outputs)
    return states, carry, memo


@rule("recurrence_backward", exact_probe=True)
def _recurrence_backward(call: Call, grad: Value, *rest: Any) -> tuple[Value, Value, Value]:
    carried, memo, weight, kind, is_reversed, starts = rest
    to_hidden, to_input, carry = (call.result(i, shape) for i, shape in enumerate(call.shapes))
    call.write(carry, carried)
    way = Recurrence(kind, is_backward=True, is_packed=starts is not None), not is_reversed, starts
    outputs = [to_hidden, to_input] if kind == "gru" else [to_hidden]
    _kernel(call, *way, weight.permute(1, 0).unsqueeze(0), carry, [grad, memo], [], outputs)
    return to_hidden, to_input, carry
