"""Sends backend tensors to other processes as torch sends its own: in shared memory."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import reduce_tensor

from eagerbackend._core import nn_internals
from eagerbackend._core.torch_internals import storage_of, without_modes
from eagerbackend._devices import registry
from eagerbackend._frontend import tensor as tensors
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._runtime import storage as storages


def install() -> None:
    ForkingPickler.register(Tensor, _reduce)


def install_for_named(register_devices: Callable[[list[str]], None]) -> None:
    """The receiver calls `register_devices`, so that a tensor arrives on its device."""

    def reduce(t: torch.Tensor) -> Any:
        if t.is_cpu:
            return _reduce(t)
        names = list(map(str, registry.torch_devices))
        return _named, (register_devices, names, t.device.index, _plain(t))

    def collate(batch: list[torch.Tensor], **options: Any) -> Any:
        """In a worker, torch would allocate the batch's storage, which it cannot on this device."""
        return collators[torch.Tensor](batch, **options) if batch[0].is_cpu else torch.stack(batch)

    ForkingPickler.register(Tensor, reduce)
    collators = nn_internals.collate_functions()
    collators[Tensor] = collate


def _reduce(t: torch.Tensor) -> Any:
    return reduce_tensor(_plain(t))


def _plain(t: torch.Tensor) -> torch.Tensor:
    """On the tensor's own storage: the shared memory has to outlive the message."""
    if not t.is_leaf:
        reduce_tensor(t)  # raises
    storages.share(storage := storage_of(t), resizable=True)
    with without_modes():
        if not t.is_cpu:  # the memory moves, and the named storage has to follow
            storages.point_at(storage, storages.alias_of(storage).share_memory_())
        plain = storages.view_like(t, storage).requires_grad_(t.requires_grad)
        return nn.Parameter(plain, t.requires_grad) if tensors.is_parameter(t) else plain


def _named(register_devices: Any, names: list[str], index: int, plain: torch.Tensor) -> Any:
    if len(registry.torch_devices) < len(names):
        register_devices(names)
    with without_modes():
        storage = storages.named_for(storage_of(plain), torch.device(registry.torch_type, index))
        t = tensors.on_storage(plain, storage).requires_grad_(plain.requires_grad)
        storages.take_in(t, registry.torch_devices[index])
        return nn.Parameter(t, t.requires_grad) if tensors.is_parameter(plain) else t
