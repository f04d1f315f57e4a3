"""Storages on a named device. Torch's C++ has no allocator for them and cannot reach their memory,
so their methods work through a tensor of bytes."""

from typing import Any

import torch

from eagerbackend._core import nn_internals
from eagerbackend._core.torch_internals import CPU, storage_of, without_modes
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._frontend import addresses, placement
from eagerbackend._frontend import tensor as tensors
from eagerbackend._runtime import storage as storages


def install() -> None:
    bodies: dict[str, Function] = {"__new__": _new, "new": _another, "resize_": _resize}
    bodies |= {"copy_": _copy, "fill_": _fill, nn_internals.STORAGE_FILE_READER: _read}
    for name, body in bodies.items():
        patch(torch.UntypedStorage, name, body)


def _is_named(storage: Any) -> bool:
    return placement.is_name(storage.device)


def _bytes_of(storage: Any) -> torch.Tensor:
    storage = storage.untyped()
    with without_modes():
        if not _is_named(storage):
            return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        layout = torch.empty(storage.nbytes(), dtype=torch.uint8, device="meta")
        return tensors.on_storage(layout, storage)


def copy_to(storage: Any, place: Any) -> Any:
    return addresses.with_address(storage_of(_bytes_of(storage).to(place, copy=True)))


def _new(make: Function, kind: type, *args: Any, **kwargs: Any) -> Any:
    if (place := kwargs.get("device")) is None or not placement.is_name(torch.device(place)):
        return make(kind, *args, **kwargs)
    return copy_to(make(kind, *args, device=CPU), place)


def _another(new: Function, storage: Any) -> Any:
    return type(storage)(device=storage.device) if _is_named(storage) else new(storage)


def _copy(copy: Function, target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    if not (_is_named(target) or _is_named(source)):
        return copy(target, source, *args, **kwargs)
    if target.nbytes() != source.nbytes():
        raise RuntimeError(f"size does not match: {target.nbytes()} and {source.nbytes()} bytes")
    _bytes_of(target).copy_(_bytes_of(source))
    return target


def _fill(fill: Function, storage: Any, value: int) -> Any:
    if not _is_named(storage):
        return fill(storage, value)
    _bytes_of(storage).fill_(value)
    return storage


def _read(read: Function, storage: Any, *source: Any) -> Any:
    """In torch's old format, a storage is placed first and filled later."""
    if not _is_named(storage):
        return read(storage, *source)
    return storage.copy_(read(torch.UntypedStorage(storage.nbytes(), device=CPU), *source))


def _resize(resize: Function, storage: Any, nbytes: int) -> Any:
    if not _is_named(storage):
        return resize(storage, nbytes)
    with storages.idle("read", written=[storage]):
        cell = storages.attach(storage, writable=True, resizable=True)
        storages.point_at(storage, resize(storages.alias_of(storage), nbytes))
        cell.nbytes = nbytes
    return storage
