"""LSTMs, GRUs and plain RNNs, taken above torch's division of them into time steps.

On a host, one direction of a layer is a product for the inputs of all times, and one op for the
recurrence. What that does not cover goes step by step, through torch's code if that is sound.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagerbackend._core import recurrent_cells as cells
from eagerbackend._core import torch_internals
from eagerbackend._frontend import tensor as tensors
from eagerbackend._frontend.composed.own_ops import own_op
from eagerbackend._frontend.dispatch import Mode
from eagerbackend._ops import tiled

_FEWEST_STEPS = 4  # that pay for packing the weight
_FUNCTIONS = cells.Functions(torch.sigmoid, torch.tanh, torch.where)

# Takes the kind, whether it is reversed, the input, both states, two weights and two biases.
# Gives all hidden states and the last cell.
Direction = Callable[..., tuple[Tensor, Any]]


def _steps(
    kind: str, is_reversed: bool, shares: Tensor, hidden: Tensor, cell: Any, weight: Any, bias: Any
) -> tuple[Tensor, Any, Iterator[Tensor]]:
    order, gates, states, memo = -1 if is_reversed else 1, cells.GATES[kind], [], []
    for own in shares.unbind()[::order]:
        both = own.chunk(gates, 1), F.linear(hidden, weight, bias).chunk(gates, 1)
        after, cell, slopes = cells.step(kind, _FUNCTIONS, *both, hidden, cell)
        memo.append((slopes, hidden))
        states.append(hidden := after)
    kept = (torch.cat([*slopes(), before], 1) for slopes, before in memo[::order])
    return torch.stack(states[::order]), cell, kept


@own_op(
    "recurrence(Tensor shares, Tensor hidden, Tensor? cell, Tensor weight, Tensor? bias, str kind,"
    " bool is_reversed, bool keeps_slopes) -> (Tensor, Tensor, Tensor)"
)
def _recurrence(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """All hidden states, the last carry, and for each time its slopes and the state before it."""
    shares, hidden, cell, weight, bias, kind, is_reversed, keeps_slopes = arguments
    states, cell, memo = _steps(kind, is_reversed, shares, hidden, cell, weight, bias)
    carry = hidden.new_zeros(hidden.shape) if cell is None else cell
    kept = torch.stack([*memo]) if keeps_slopes else carry.new_empty(0)
    return states.contiguous(), carry.contiguous(), kept.contiguous()


@own_op(
    "recurrence_backward(Tensor grad, Tensor carry, Tensor memo, Tensor weight, str kind,"
    " bool is_reversed) -> (Tensor, Tensor, Tensor)"
)
def _recurrence_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the hidden state's shares, a GRU's of the input's, and the last carry."""
    grads, carry, memo, weight, kind, is_reversed = arguments
    order, to_hidden, to_input = 1 if is_reversed else -1, list[Tensor](), list[Tensor]()
    for grad, kept in zip(grads.unbind()[::order], memo.unbind()[::order], strict=True):
        slopes = kept.split(grad.shape[1], 1)[:-1]
        total = grad + to_hidden[-1] @ weight if to_hidden else grad
        *shares, carry = cells.step_back(kind, _FUNCTIONS, total, carry, slopes)
        to_hidden.append(torch.cat(shares[0], 1))
        to_input.append(torch.cat(shares[1], 1))
    first, second = (torch.stack(own[::order]).contiguous() for own in (to_hidden, to_input))
    carry = carry.clone(memory_format=torch.contiguous_format)
    return first, second if kind == "gru" else carry.new_empty(0), carry


def _shares(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.flatten(0, 1), weight, bias).unflatten(0, x.shape[:2])


def _step_by_step(kind: str, is_reversed: bool, *operands: Any) -> tuple[Tensor, Any]:
    x, hidden, cell, on_input, on_hidden, input_bias, hidden_bias = operands
    shares = _shares(x, on_input, input_bias)
    return _steps(kind, is_reversed, shares, hidden, cell, on_hidden, hidden_bias)[:2]


def _by_kernel(kind: str, is_reversed: bool, *operands: Any, keeps_slopes: bool) -> Any:
    x, hidden, cell, on_input, on_hidden, input_bias, hidden_bias = operands
    shares = _shares(x, on_input, input_bias)
    return _recurrence(
        shares, hidden, cell, on_hidden, hidden_bias, kind, is_reversed, keeps_slopes
    )


class _RecurrentLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: str, is_reversed: bool, *operands: Any) -> tuple[Tensor, Tensor]:
        states, carry, memo = _by_kernel(kind, is_reversed, *operands, keeps_slopes=True)
        ctx.settings = kind, is_reversed
        ctx.save_for_backward(memo, *operands)
        return states, carry

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        (memo, *operands), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or not _is_plain_call(grads):
            return None, None, *_gradients_by_steps(ctx.settings, operands, wanted, grads)
        x, hidden, _, on_input, on_hidden, *_ = operands
        (kind, is_reversed), units = ctx.settings, hidden.shape[1]
        to_hidden, to_input, carry = _recurrence_backward(*grads, memo, on_hidden, *ctx.settings)
        first = to_hidden[-1 if is_reversed else 0]
        to_input = (to_input if kind == "gru" else to_hidden).flatten(0, 1)
        to_hidden = to_hidden.flatten(0, 1)
        total = functools.cache(lambda: to_input.sum(0))
        gradients: list[Callable[[], Tensor]] = [
            lambda: (to_input @ on_input).view(x.shape),
            lambda: first @ on_hidden + carry if kind == "gru" else first @ on_hidden,
            lambda: carry,
            lambda: to_input.t() @ x.flatten(0, 1),
            lambda: to_hidden.t() @ memo.flatten(0, 1)[:, -units:],
            total,
            lambda: to_hidden.sum(0) if kind == "gru" else total().clone(),
        ]
        return None, None, *(g() if w else None for g, w in zip(gradients, wanted, strict=True))


def _gradients_by_steps(
    settings: tuple[str, bool], operands: list[Any], wanted: Sequence[bool], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    """For gradients that are differentiated again, or batched."""
    is_kept = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that the gradients are only this layer's, also where one tensor stands twice.
        operands = [x.view_as(x) if w else x for x, w in zip(operands, wanted, strict=True)]
        results = [y for y in _step_by_step(*settings, *operands) if y is not None]
    leaves = [x for x, is_wanted in zip(operands, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(results, leaves, grads[: len(results)], create_graph=is_kept))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _at_once(kind: str, is_reversed: bool, *operands: Any) -> tuple[Tensor, Any]:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands):
        return _RecurrentLayer.apply(kind, is_reversed, *operands)
    return _by_kernel(kind, is_reversed, *operands, keeps_slopes=False)[:2]


def _is_plain_call(operands: Sequence[Tensor]) -> bool:
    """Whether nothing watches or transforms the ops, which would not know the recurrence."""
    if torch_internals.is_recording_reads() or torch_internals.is_transformed(operands):
        return False
    kinds = tensors.Tensor, Tensor, torch.nn.Parameter
    is_alone = all(isinstance(mode, Mode) for mode in torch_internals.mode_stack())
    return is_alone and all(type(x) in kinds and tensors.is_ordinary(x) for x in operands)


def _fit_together(kind: str, x: Tensor, states: Sequence[Tensor], *rest: Any) -> bool:
    """Torch judges any other call, and computes those with projections."""
    weights, has_biases, layers, dropout, _, two_ways, batch_first = rest
    if x.dim() != 3 or len(states) != 1 + (kind == "lstm") or not 0 <= dropout <= 1 or layers < 1:
        return False
    ways, units = 1 + two_ways, states[0].shape[-1] if states[0].dim() else 0
    rows, shapes = cells.GATES[kind] * units, list[tuple[int, ...]]()
    for width in x.shape[2], *[ways * units] * (layers - 1):
        shapes += [(rows, width), (rows, units), *[(rows,)] * (2 * has_biases)] * ways
    shapes += [(layers * ways, x.shape[0 if batch_first else 1], units)] * len(states)
    is_alike = all(t.dtype == x.dtype and t.device == x.device for t in (*weights, *states))
    return (
        bool(x.numel() and units) and is_alike and shapes == [t.shape for t in (*weights, *states)]
    )


def _suits_a_host(operands: Sequence[Tensor]) -> bool:
    modes = (mode.device for mode in torch_internals.mode_stack() if isinstance(mode, Mode))
    device = next(filter(None, map(tensors.device_of, operands)), None) or next(modes, None)
    if device is None or not device.target.is_host or not _is_plain_call(operands):
        return False
    x = operands[0]
    is_wide = x.dtype in (torch.float32, torch.float64)
    is_cast = torch.is_autocast_enabled(x.device.type)
    return is_wide and not is_cast and tiled.beats_native(device.target, x, 1)


def _direction(kind: str, x: Tensor, states: Sequence[Tensor], *rest: Any) -> Direction | None:
    """How to compute the call, unless torch does."""
    operands = x, *states, *rest[0]
    is_on_gpu = tensors.is_any_on_gpu(operands)
    if not (is_on_gpu or _suits_a_host(operands)) or not _fit_together(kind, x, states, *rest):
        return None
    if not is_on_gpu and x.shape[1 if rest[-1] else 0] >= _FEWEST_STEPS:
        return _at_once
    # Torch would hand each layer of an LSTM to oneDNN.
    return _step_by_step if kind == "lstm" and x.is_cpu else None


def _layers(kind: str, kernel: Callable[..., Any], x: Tensor, first: Any, *rest: Any) -> Any:
    states = first if kind == "lstm" else [first]
    if (direction := _direction(kind, x, states, *rest)) is None:
        return kernel(x, first, *rest)
    weights, has_biases, layers, dropout, train, two_ways, batch_first = rest
    x, each, ends = x.transpose(0, 1) if batch_first else x, 4 if has_biases else 2, list[Any]()
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, train) if layer and dropout else x, []
        for is_reversed in (False, True)[: 1 + two_ways]:
            i = len(ends)
            own = states[0][i], states[1][i] if kind == "lstm" else None
            parameters = [*weights[i * each :][:each], None, None][:4]
            output, cell = direction(kind, is_reversed, x, *own, *parameters)
            outputs.append(output)
            ends.append((output[0 if is_reversed else -1], cell)[: len(states)])
        x = torch.cat(outputs, 2) if two_ways else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


# Each takes torch's kernel first.
LAYERS = {f"aten.{kind}.input": functools.partial(_layers, kind) for kind in cells.GATES}
