"""Gives the backend the tensors that `torch.load` reads.

Torch fills a storage and then points tensors at it, which looks like memory that others can write.
So the file is read natively, and each storage that only tensors of the result use is taken over.
"""

import threading
from typing import Any

import torch
from torch import nn, serialization

from eagerbackend._core import nn_internals, torch_internals
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._devices.device import Device
from eagerbackend._frontend.tensor import is_ordinary
from eagerbackend._interop import identity, mode_stack, reachable

_thread = threading.local()


def install() -> None:
    nn_internals.watch_restored_storages(_notice)
    for owner, name in nn_internals.checkpoint_readers():
        patch(owner, name, _taking_over)


def _notice(storage: Any) -> None:
    if (restored := getattr(_thread, "restored", None)) is not None:
        restored[id(storage)] = storage


def _taking_over(read: Function, /, *args: Any, **kwargs: Any) -> Any:
    device = mode_stack.current_device()
    is_mapped = kwargs.get("overall_storage") is not None
    writes_through = serialization.get_default_mmap_options() != serialization.MAP_PRIVATE
    if device is None or torch_internals.is_tracing() or (is_mapped and writes_through):
        return read(*args, **kwargs)
    restored: dict[int, Any] = {}
    outer, _thread.restored = getattr(_thread, "restored", None), restored
    try:
        with mode_stack.using(None):
            loaded = read(*args, **kwargs)
            _take_over(loaded, restored, device)
    finally:
        _thread.restored = outer
    return loaded


def _take_over(loaded: Any, restored: dict[int, Any], device: Device) -> None:
    users: dict[int, list[torch.Tensor]] = {}
    for item in reachable.from_data(loaded) if restored else ():
        if type(item) in (torch.Tensor, nn.Parameter) and is_ordinary(item):
            users.setdefault(id(storage_of(item)), []).append(item)
        elif type(item) is torch.UntypedStorage:  # the caller can write to it directly
            restored.pop(id(item), None)
    for key, storage in restored.items():
        if key in users and len(users[key]) == torch_internals.tensors_using(storage):
            identity.take_over(storage, users[key], device)
