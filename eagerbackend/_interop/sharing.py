"""Sends backend tensors to other processes as torch sends its own: in shared memory."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import reduce_tensor

from eagerbackend._core import nn_internals
from eagerbackend._core.torch_internals import make_subclass, without_modes
from eagerbackend._devices import registry
from eagerbackend._frontend import tensor as tensors
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._interop.iree_tensor import NamedTensor, named
from eagerbackend._runtime import storage as storages


def install() -> None:
    ForkingPickler.register(Tensor, _reduce)


def install_for_named(register_devices: Callable[[list[str]], None]) -> None:
    """The receiver calls `register_devices`, so that a tensor arrives on its device."""

    def reduce(t: torch.Tensor) -> Any:
        names = list(map(str, registry.torch_devices))
        return _named, (register_devices, names, t.device.index, _plain(t))

    ForkingPickler.register(NamedTensor, reduce)
    # In a worker, torch would allocate the batch's storage itself, which it cannot on this device.
    nn_internals.collate_functions()[NamedTensor] = lambda batch, **options: torch.stack(batch)


def _reduce(t: torch.Tensor) -> Any:
    return reduce_tensor(_plain(t))


def _plain(t: torch.Tensor) -> torch.Tensor:
    """On the tensor's own storage: the shared memory has to outlive the message."""
    if not t.is_leaf:
        reduce_tensor(t)  # raises
    storages.share_storage(storage := tensors.backend_storage(t), resizable=True)
    with without_modes():
        plain = storages.view_like(t, storage).requires_grad_(t.requires_grad)
        return nn.Parameter(plain, t.requires_grad) if tensors.is_parameter(t) else plain


def _named(register_devices: Any, names: list[str], index: int, plain: torch.Tensor) -> Any:
    if len(registry.torch_devices) < len(names):
        register_devices(names)
    with without_modes():
        inner = make_subclass(Tensor, storages.view_like(plain, tensors.backend_storage(plain)))
        storages.take_in(inner, registry.torch_devices[index])
        t = named(inner).requires_grad_(plain.requires_grad)
        return nn.Parameter(t, t.requires_grad) if tensors.is_parameter(plain) else t
