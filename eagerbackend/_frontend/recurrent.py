"""An LSTM for GPUs. Torch takes our tensors for the CPU's, and would hand each layer to oneDNN."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagerbackend._frontend.schema import tensors_in
from eagerbackend._frontend.tensor import device_of


def _layer(
    x: Tensor, hidden: Tensor, cell: Tensor, weights: Sequence[Tensor], backwards: bool
) -> tuple[Tensor, Tensor, Tensor]:
    order, outputs = -1 if backwards else 1, []
    for from_input in F.linear(x, *weights[::2]).unbind()[::order]:
        admit, keep, new, show = (from_input + F.linear(hidden, *weights[1::2])).chunk(4, 1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
        outputs.append(hidden := show.sigmoid() * cell.tanh())
    return torch.stack(outputs[::order]), hidden, cell


def lstm(kernel: Callable[..., Any], *args: Any) -> Any:
    x, (hiddens, cells), weights, has_biases, layers, dropout, train, two_ways, batch_first = args
    is_on_gpu = any(
        device.target.is_gpu for device in filter(None, map(device_of, tensors_in(args)))
    )
    has_projections = hiddens.shape != cells.shape  # which oneDNN lacks
    if not (is_on_gpu and x.is_cpu and x.numel()) or has_projections:
        return kernel(*args)
    x, each, ends = x.transpose(0, 1) if batch_first else x, 4 if has_biases else 2, list[Any]()
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, train) if layer else x, []
        for backwards in (False, True)[: 1 + two_ways]:
            i = len(ends)
            output, *end = _layer(x, hiddens[i], cells[i], weights[i * each :][:each], backwards)
            outputs.append(output)
            ends.append(end)
        x = torch.cat(outputs, 2) if two_ways else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))
