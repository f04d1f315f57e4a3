"""LSTMs, GRUs and plain RNNs, taken above torch's division of them into time steps.

On a host, one direction of a layer is a product for the inputs of all times, and one op for the
recurrence. What that does not cover goes step by step, through torch's code if that is sound.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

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


class _Pass(NamedTuple):
    """One direction over a sequence: (time, sample, feature), or packed as (row, feature). Then
    `starts` has the first row of each time and the end, and the shorter samples come last."""

    kind: str
    is_reversed: bool
    starts: Tensor | None

    def split(self, sequence: Tensor) -> Sequence[Tensor]:
        """By time, in the order of the steps."""
        pieces = sequence.unbind() if self.starts is None else [sequence[x] for x in self._rows()]
        return pieces[::-1] if self.is_reversed else pieces

    def joined(self, pieces: list[Tensor], like: Tensor) -> Tensor:
        pieces = pieces[::-1] if self.is_reversed else pieces
        if self.starts is None:
            return torch.stack(pieces).contiguous()
        sequence = pieces[0].new_zeros(len(like), pieces[0].shape[1])
        for rows, piece in zip(self._rows(), pieces, strict=True):
            sequence[rows] = piece
        return sequence

    def _rows(self) -> list[slice]:
        assert self.starts is not None
        return [slice(*ends) for ends in itertools.pairwise(self.starts.tolist())]

    def edge(self, sequence: Tensor, samples: int, *, is_last: bool) -> Tensor:
        """What it has for each sample at its first step, or at its last."""
        is_latest = is_last != self.is_reversed
        if self.starts is None:
            return sequence[-1 if is_latest else 0]
        if not is_latest:
            return sequence[:samples]
        each = torch.arange(samples, device=self.starts.device)
        lengths = (self.starts.diff() > each.unsqueeze(1)).sum(1)
        return sequence.index_select(0, self.starts.index_select(0, lengths - 1) + each)


# Takes a pass, the input, both states, two weights and two biases. Gives all hidden states, and
# the last cell.
Direction = Callable[..., tuple[Tensor, Any]]


def _first(state: Any, count: int) -> Any:
    return state if state is None or len(state) == count else state[:count]


def _renewed(state: Any, first: Any) -> Any:
    is_whole = state is None or len(state) == len(first)
    return first if is_whole else torch.cat([first, state[len(first) :]])


def _steps(
    way: _Pass, shares: Tensor, hidden: Tensor, cell: Any, weight: Tensor, bias: Any
) -> tuple[Tensor, Any, Iterator[Tensor]]:
    gates, states, memo = cells.GATES[way.kind], [], []
    for own in way.split(shares):
        before, carry = _first(hidden, len(own)), _first(cell, len(own))
        both = own.chunk(gates, 1), F.linear(before, weight, bias).chunk(gates, 1)
        after, carry, slopes = cells.step(way.kind, _FUNCTIONS, *both, before, carry)
        hidden, cell = _renewed(hidden, after), _renewed(cell, carry)
        memo.append((slopes, before))
        states.append(after)
    return way.joined(states, shares), cell, (torch.cat([*s(), x], 1) for s, x in memo)


@own_op(
    "recurrence(Tensor shares, Tensor hidden, Tensor? cell, Tensor weight, Tensor? bias,"
    " bool keeps_slopes, str kind, bool is_reversed, Tensor? starts) -> (Tensor, Tensor, Tensor)"
)
def _recurrence(shares: Tensor, hidden: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """All hidden states, the last carry, and for each time its slopes and the state before it."""
    way, keeps_slopes = _Pass(*rest[4:]), rest[3]
    states, cell, memo = _steps(way, shares, hidden, *rest[:3])
    carry = hidden.new_zeros(hidden.shape) if cell is None else cell.contiguous()
    return states, carry, way.joined([*memo], shares) if keeps_slopes else carry.new_empty(0)


@own_op(
    "recurrence_backward(Tensor grad, Tensor carry, Tensor memo, Tensor weight, str kind,"
    " bool is_reversed, Tensor? starts) -> (Tensor, Tensor, Tensor)"
)
def _recurrence_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the hidden state's shares, a GRU's of the input's, and the last carry."""
    grads, carry, memo, weight, kind, is_reversed, starts = arguments
    back, later = _Pass(kind, not is_reversed, starts), torch.zeros_like(carry)
    to_hidden, to_input = list[Tensor](), list[Tensor]()
    for grad, kept in zip(back.split(grads), back.split(memo), strict=True):
        total, slopes = grad + _first(later, len(grad)), kept.split(grad.shape[1], 1)[:-1]
        *shares, passed = cells.step_back(kind, _FUNCTIONS, total, _first(carry, len(grad)), slopes)
        to_hidden.append(torch.cat(shares[0], 1))
        to_input.append(torch.cat(shares[1], 1))
        carry, later = _renewed(carry, passed), _renewed(later, to_hidden[-1] @ weight)
    carry = carry.clone(memory_format=torch.contiguous_format)
    if_gru = back.joined(to_input, grads) if kind == "gru" else carry.new_empty(0)
    return back.joined(to_hidden, grads), if_gru, carry


def _shares(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


def _step_by_step(way: _Pass, *operands: Any) -> tuple[Tensor, Any]:
    x, hidden, cell, on_input, on_hidden, input_bias, hidden_bias = operands
    return _steps(way, _shares(x, on_input, input_bias), hidden, cell, on_hidden, hidden_bias)[:2]


def _by_kernel(way: _Pass, *operands: Any, keeps_slopes: bool) -> Any:
    x, hidden, cell, on_input, on_hidden, input_bias, hidden_bias = operands
    shares = _shares(x, on_input, input_bias)
    return _recurrence(shares, hidden, cell, on_hidden, hidden_bias, keeps_slopes, *way)


class _RecurrentLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, way: _Pass, *operands: Any) -> tuple[Tensor, Tensor]:
        states, carry, memo = _by_kernel(way, *operands, keeps_slopes=True)
        ctx.way = way
        ctx.save_for_backward(memo, *operands)
        return states, carry

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        (memo, *operands), wanted, way = ctx.saved_tensors, ctx.needs_input_grad[1:], ctx.way
        if torch.is_grad_enabled() or not _is_plain_call(grads):
            return None, *_gradients_by_steps(way, operands, wanted, grads)
        x, hidden, _, on_input, on_hidden, *_ = operands
        (samples, units), is_gru = hidden.shape, way.kind == "gru"
        by_time, to_input, carry = _recurrence_backward(*grads, memo, on_hidden, *way)
        to_hidden = by_time.flatten(0, -2)
        to_input = to_input.flatten(0, -2) if is_gru else to_hidden
        total = functools.cache(lambda: to_input.sum(0))

        def to_first_state() -> Tensor:
            through_gates = way.edge(by_time, samples, is_last=False) @ on_hidden
            return through_gates + carry if is_gru else through_gates

        gradients: list[Callable[[], Tensor]] = [
            lambda: (to_input @ on_input).view(x.shape),
            to_first_state,
            lambda: carry,
            lambda: to_input.t() @ x.flatten(0, -2),
            lambda: to_hidden.t() @ memo.flatten(0, -2)[:, -units:],
            total,
            lambda: to_hidden.sum(0) if is_gru else total().clone(),
        ]
        return None, *(g() if w else None for g, w in zip(gradients, wanted, strict=True))


def _gradients_by_steps(
    way: _Pass, operands: list[Any], wanted: Sequence[bool], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    """For gradients that are differentiated again, or batched."""
    is_kept = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that the gradients are only this layer's, also where one tensor stands twice.
        operands = [x.view_as(x) if w else x for x, w in zip(operands, wanted, strict=True)]
        results = [y for y in _step_by_step(way, *operands) if y is not None]
    leaves = [x for x, is_wanted in zip(operands, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(results, leaves, grads[: len(results)], create_graph=is_kept))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _at_once(way: _Pass, *operands: Any) -> tuple[Tensor, Any]:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands):
        return _RecurrentLayer.apply(way, *operands)
    return _by_kernel(way, *operands, keeps_slopes=False)[:2]


def _is_plain_call(operands: Sequence[Tensor]) -> bool:
    """Whether nothing watches or transforms the ops, which would not know the recurrence."""
    if torch_internals.is_recording_reads() or torch_internals.is_transformed(operands):
        return False
    kinds = tensors.Tensor, Tensor, torch.nn.Parameter
    is_alone = all(isinstance(mode, Mode) for mode in torch_internals.mode_stack())
    return is_alone and all(type(x) in kinds and tensors.is_ordinary(x) for x in operands)


class _Layers(NamedTuple):
    """What aten's ops take after their input."""

    kind: str
    states: Sequence[Tensor]
    weights: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    is_training: bool
    has_two_ways: bool

    @staticmethod
    def of(kind: str, first: Any, *rest: Any) -> "_Layers":
        return _Layers(kind, first if kind == "lstm" else [first], *rest)

    def fit(self, x: Tensor, samples: int) -> bool:
        """Torch judges any other call, and computes those with projections."""
        states, ways = self.states, 1 + self.has_two_ways
        has_states = len(states) == 1 + (self.kind == "lstm") and states[0].dim() == 3
        if not (has_states and x.numel() and states[0].numel() and 0 <= self.dropout <= 1):
            return False
        units = states[0].shape[2]
        rows, shapes = cells.GATES[self.kind] * units, list[tuple[int, ...]]()
        for width in x.shape[-1], *[ways * units] * (self.layers - 1):
            shapes += [(rows, width), (rows, units), *[(rows,)] * (2 * self.has_biases)] * ways
        shapes += [(self.layers * ways, samples, units)] * len(states)
        found = [(t.shape, t.dtype, t.device) for t in (*self.weights, *states)]
        return found == [(shape, x.dtype, x.device) for shape in shapes]

    def run(self, direction: Direction, x: Tensor, starts: Tensor | None) -> tuple[Tensor, ...]:
        each, ends = 4 if self.has_biases else 2, list[Any]()
        for layer in range(self.layers):
            x = F.dropout(x, self.dropout, self.is_training) if layer and self.dropout else x
            outputs = []
            for is_reversed in (False, True)[: 1 + self.has_two_ways]:
                i, way = len(ends), _Pass(self.kind, is_reversed, starts)
                hidden, cell = self.states[0][i], self.states[1][i] if self.kind == "lstm" else None
                parameters = [*self.weights[i * each :][:each], None, None][:4]
                output, cell = direction(way, x, hidden, cell, *parameters)
                outputs.append(output)
                ends.append((way.edge(output, len(hidden), is_last=True), cell)[: len(self.states)])
            x = torch.cat(outputs, 2 if starts is None else 1) if len(outputs) > 1 else outputs[0]
        return x, *map(torch.stack, zip(*ends, strict=True))


def _place(operands: Sequence[Tensor]) -> Literal["gpu", "host"] | None:
    """Where the call runs: on a GPU, on a host whose kernels suit it, or else neither."""
    x, targets = operands[0], [d.target for d in {*map(tensors.device_of, operands)} if d]
    if any(target.is_gpu for target in targets):
        return "gpu"
    modes = (mode for mode in torch_internals.mode_stack() if isinstance(mode, Mode))
    targets = targets or [mode.device.target for mode in modes if mode.device]
    if len(targets) != 1 or not targets[0].is_host or not _is_plain_call(operands):
        return None
    is_wide = x.dtype in (torch.float32, torch.float64)
    is_cast = torch.is_autocast_enabled(x.device.type)
    return "host" if is_wide and not is_cast and tiled.beats_native(targets[0], x, 1) else None


def _padded(kind: str, kernel: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
    batch_first = arguments[-1]
    is_long = x.dim() == 3 and x.shape[batch_first] >= _FEWEST_STEPS
    is_for_onednn = x.dim() == 3 and kind == "lstm" and x.is_cpu  # torch would hand it each layer
    if not (is_long or is_for_onednn):
        return kernel(x, *arguments)
    layers = _Layers.of(kind, *arguments[:-1])
    place = _place((x, *layers.states, *layers.weights))
    is_at_once = is_long and place == "host"
    if not (is_at_once or (is_for_onednn and place)) or not layers.fit(x, x.shape[not batch_first]):
        return kernel(x, *arguments)
    direction = _at_once if is_at_once else _step_by_step
    y, *ends = layers.run(direction, x.transpose(0, 1) if batch_first else x, None)
    return y.transpose(0, 1) if batch_first else y, *ends


def _packed(kind: str, kernel: Callable[..., Any], x: Tensor, sizes: Tensor, *rest: Any) -> Any:
    layers = _Layers.of(kind, *rest)
    is_usual = x.dim() == 2 and sizes.dim() == 1 and sizes.dtype == torch.int64 and sizes.is_cpu
    if not is_usual or _place((x, *layers.states, *layers.weights)) != "host":
        return kernel(x, sizes, *rest)
    counts = sizes.tolist()
    is_sound = sum(counts) == len(x) and all(a >= b > 0 for a, b in itertools.pairwise(counts))
    if len(counts) < _FEWEST_STEPS or not is_sound or not layers.fit(x, counts[0]):
        return kernel(x, sizes, *rest)
    starts = x.new_tensor([0, *itertools.accumulate(counts)], dtype=torch.int64)
    return layers.run(_at_once, x, starts)


# Each takes torch's kernel first.
LAYERS = {
    f"aten.{kind}.{overload}": functools.partial(function, kind)
    for kind in cells.GATES
    for overload, function in (("input", _padded), ("data", _packed))
}
