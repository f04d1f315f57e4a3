"""The copies between devices that `nn.DataParallel` needs, which torch has for NVIDIA alone."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagerbackend._core import nn_internals, random_order
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._devices import registry
from eagerbackend._frontend.tensor import is_named


def _to(t: Tensor, index: int) -> Tensor:
    return t.to("cpu" if index < 0 else torch.device(registry.torch_type, index))


def _broadcast(t: Tensor, indices: Sequence[int]) -> list[Tensor]:
    return [_to(t, index) for index in indices]


def _broadcast_each(tensors: Sequence[Tensor], indices: Sequence[int], buffer_size: int) -> Any:
    return [[_to(t, index) for t in tensors] for index in indices]


def _scatter(t: Tensor, indices: Sequence[int], sizes: Any, dim: int, streams: Any) -> list[Tensor]:
    pieces = t.split(list(sizes), dim) if sizes else t.chunk(len(indices), dim)
    return [_to(piece, index) for piece, index in zip(pieces, indices, strict=False)]


def _gather(tensors: Sequence[Tensor], dim: int, index: int) -> Tensor:
    return torch.cat([_to(t, index) for t in tensors], dim)


def _drawing_in_turn(apply: Function, modules: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """The replicas' threads may share a generator, and a seed should still decide the result."""
    finished = [threading.Event() for _ in modules]

    def replica(index: int) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            random_order.draw_after(finished[:index])
            try:
                return modules[index](*args, **kwargs)
            finally:
                finished[index].set()

        return run

    return apply([*map(replica, range(len(modules)))], *args, **kwargs)


def _not_for_named(has_nccl: Function, tensors: Sequence[Tensor]) -> bool:
    return not any(map(is_named, tensors)) and has_nccl(tensors)


def install() -> None:
    nn_internals.serve_copies_between_devices(
        broadcast=_broadcast, broadcast_coalesced=_broadcast_each, scatter=_scatter, gather=_gather
    )
    patch(*nn_internals.replica_runner(), _drawing_in_turn)
    patch(torch.cuda.nccl, "is_available", _not_for_named)
