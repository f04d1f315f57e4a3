"""The CTC loss. Only the lengths are read, as they are by torch's CUDA kernel.

A sample's states are its labels with blanks around them. Tensors are (time, sample, state).
"""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagerbackend._frontend.composed.decompositions import MISFIT, decomposition
from eagerbackend._frontend.composed.own_ops import own_op
from eagerbackend._frontend.composed.places import gather_inside
from eagerbackend._ops.rule import require
from eagerbackend._runtime import storage as storages

_STEPS_AN_OP = 16


@own_op("ctc_steps(Tensor paths, Tensor emissions, Tensor may_skip) -> Tensor")
def _steps(paths: Tensor, emissions: Tensor, may_skip: Tensor) -> Tensor:
    """The log-probability of the paths into each state after each step, from that before them."""
    after = []
    for emitted in emissions:
        wider = F.pad(paths, (2, 0), value=-math.inf)
        ways = paths, wider[:, 1:-1], wider[:, :-2].where(may_skip, -math.inf)
        after.append(paths := torch.stack(ways).logsumexp(0) + emitted)
    return torch.stack(after)


def _listed(lengths: Any) -> list[int]:
    if not isinstance(lengths, Tensor):
        return list(lengths)
    require(not (lengths.is_floating_point() or lengths.dtype == torch.bool), MISFIT)
    storages.settle(lengths)  # so that the gradient does not wait for them again
    return lengths.reshape(-1).tolist()


class _Lattice:
    """`labels` are those of the states. `durations` and `last` states are columns."""

    def __init__(self, scores: Tensor, targets: Tensor, *lengths: Any, blank: int) -> None:
        durations, counts = map(_listed, lengths)
        require(_fit_together(scores, targets, durations, counts, blank), MISFIT)
        device, longest = scores.device, max(counts)
        starts = [0, *itertools.accumulate(counts[:-1])]
        columns = torch.tensor([durations, counts, starts], device=device).unsqueeze(2)
        self.durations, self.last = columns[0], columns[1] * 2
        self.times = torch.arange(len(scores), device=device).view(-1, 1, 1)
        self.states = torch.arange(2 * longest + 1, device=device).unsqueeze(0)
        self.labels = columns.new_full((len(counts), 2 * longest + 1), blank)
        if longest and targets.dim() == 1:
            places = columns[2] + torch.arange(longest, device=device)
            self.labels[:, 1::2] = gather_inside(targets.to(device).unsqueeze(0), 1, places)
        elif longest:
            self.labels[:, 1::2] = targets[:, :longest]
        self.emissions = gather_inside(scores, 2, self.labels.unsqueeze(0))

    def paths(self, emissions: Tensor, labels: Tensor) -> Tensor:
        """The first row is that before any step."""
        emissions = emissions.masked_fill(self.states > self.last, -math.inf)
        may_skip = (self.states > 1) & (labels != gather_inside(labels, 1, self.states - 2))
        paths = emissions.new_empty(len(emissions) + 1, *labels.shape)
        paths[0] = torch.where(self.states > 0, -math.inf, 0)
        for start in range(0, len(emissions), _STEPS_AN_OP):
            storages.compute(paths, "recurrence")  # or each length would be planned anew
            some = emissions[start : start + _STEPS_AN_OP]
            paths[start + 1 : start + 1 + len(some)] = _steps(paths[start], some, may_skip)
        storages.compute(paths, "recurrence")
        return paths

    def mirrored(self, x: Tensor) -> Tensor:
        """With each sample's times and states in reverse."""
        x = gather_inside(x, 0, self.durations - 1 - self.times)
        return gather_inside(x, 2, (self.last - self.states).unsqueeze(0))


def _fit_together(
    scores: Tensor, targets: Tensor, durations: list[int], counts: list[int], blank: int
) -> bool:
    has_types = scores.dtype in (torch.float32, torch.float64)
    has_types &= targets.dtype in (torch.int32, torch.int64)
    if not (has_types and scores.dim() == 3 and scores.numel()):
        return False
    steps, batch, classes = scores.shape
    if not (len(durations) == len(counts) == batch and 0 <= blank < classes):
        return False
    is_padded = targets.dim() == 2 and len(targets) == batch and targets.shape[1] >= max(counts)
    has_targets = is_padded or targets.shape == (sum(counts),)
    return has_targets and min(durations + counts) >= 0 and max(durations) <= steps


@decomposition("_ctc_loss.default _ctc_loss.Tensor", trial=None)
def _loss(scores: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    lattice = _Lattice(scores, *arguments[:3], blank=arguments[3])
    paths = lattice.paths(lattice.emissions, lattice.labels)
    ends = gather_inside(paths, 0, lattice.durations.unsqueeze(0))[0]
    ends = ends.masked_fill((lattice.states < lattice.last - 1), -math.inf)
    return -ends.logsumexp(1), paths[1:].transpose(0, 1).clone(
        memory_format=torch.contiguous_format
    )


@decomposition("_ctc_loss_backward.default _ctc_loss_backward.Tensor", trial=None)
def _loss_backward(grad: Tensor, scores: Tensor, *arguments: Any) -> Tensor:
    """As in torch, this is the gradient by the logits, whose `log_softmax` the scores are."""
    *given, loss, forward, blank, zero_infinity = arguments
    lattice, loss = _Lattice(scores, *given, blank=blank), loss.unsqueeze(1)
    labels = gather_inside(lattice.labels, 1, lattice.last - lattice.states)
    backward = lattice.mirrored(lattice.paths(lattice.mirrored(lattice.emissions), labels)[1:])
    shares = (forward.transpose(0, 1) + backward + loss - lattice.emissions).exp()
    shares = shares.masked_fill(lattice.states > lattice.last, 0)
    unused = (loss - math.inf - scores).exp()  # zero, or torch's NaN for what is impossible
    places = lattice.labels.clamp(0, scores.shape[2] - 1).expand_as(shares)
    slopes = (scores.exp() - unused.scatter_add(2, places, shares)) * grad.unsqueeze(1)
    is_idle = lattice.times >= lattice.durations
    is_idle = is_idle | (loss == math.inf) if zero_infinity else is_idle
    return slopes.masked_fill(is_idle, 0).contiguous()
