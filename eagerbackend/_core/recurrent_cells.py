"""The arithmetic of one step of a recurrent layer, for a kernel's vectors and for torch's tensors.

A step gets each gate's share from the input and from the previous hidden state. Besides that state
it may pass a *carry* on: an LSTM's cell. It also gives *slopes*, with which its gradient is linear.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

CellKind = Literal["lstm", "gru", "rnn_tanh", "rnn_relu"]

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
SLOPES = {"lstm": 6, "gru": 5, "rnn_tanh": 1, "rnn_relu": 1}
# What a kernel and its schedule agree on.
MOST_ROWS = 96  # of the batch, in a block
MOST_SHARERS = 64  # units that wait for each other
COUNTER_PITCH = 16  # words, so that no two counters share a pair of cache lines


class Functions(NamedTuple):
    sigmoid: Callable[[Any], Any]
    tanh: Callable[[Any], Any]
    where: Callable[[Any, Any, Any], Any]


def vectors_a_gate(gates: int) -> int:
    """In a panel of the packed weight, which has the same hidden units of each gate."""
    return 4 // gates


def step(
    kind: str, f: Functions, x: Sequence[Any], h: Sequence[Any], hidden: Any, carry: Any
) -> tuple[Any, Any, Callable[[], list[Any]]]:
    """The new hidden state, the new carry, and what computes the slopes."""
    if kind == "lstm":
        admit, keep, show = (f.sigmoid(x[i] + h[i]) for i in (0, 1, 3))
        new = f.tanh(x[2] + h[2])
        cell = keep * carry + admit * new
        shown = f.tanh(cell)

        def slopes() -> list[Any]:
            of_cell = new * (1 - admit) * admit, carry * (1 - keep) * keep, admit * (1 - new * new)
            return [*of_cell, shown * (1 - show) * show, show * (1 - shown * shown), keep]

        return show * shown, cell, slopes
    if kind == "gru":
        reset, keep = (f.sigmoid(x[i] + h[i]) for i in (0, 1))
        new = f.tanh(x[2] + reset * h[2])
        gap = hidden - new

        def slopes() -> list[Any]:
            to_new = (1 - keep) * (1 - new * new)
            of_gates = to_new * h[2] * (1 - reset) * reset, gap * (1 - keep) * keep, to_new * reset
            return [*of_gates, to_new, keep]

        return gap * keep + new, carry, slopes
    if kind == "rnn_tanh":
        new = f.tanh(x[0] + h[0])
        return new, carry, lambda: [1 - new * new]
    total = x[0] + h[0]
    return f.where(total < 0, 0.0, total), carry, lambda: [total]


def step_back(
    kind: str, f: Functions, grad: Any, carry: Any, slopes: Sequence[Any]
) -> tuple[list[Any], list[Any], Any]:
    """The gradients of the gates' shares, the hidden state's first, and the new carry. A GRU's
    carry is the gradient that goes past its gates."""
    if kind == "lstm":
        to_cell = carry + grad * slopes[4]
        gates = [*(to_cell * slope for slope in slopes[:3]), grad * slopes[3]]
        return gates, gates, to_cell * slopes[5]
    if kind == "gru":
        reset, keep, from_hidden, from_input, past = ((grad + carry) * slope for slope in slopes)
        return [reset, keep, from_hidden], [reset, keep, from_input], past
    gate = grad * slopes[0] if kind == "rnn_tanh" else f.where(slopes[0] <= 0, 0.0, grad)
    return [gate], [gate], carry
