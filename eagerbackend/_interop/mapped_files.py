"""Gives the backend the tensors that are cut from a file's bytes, as safetensors does.

Such a loader maps the file privately, slices that storage, and calls `torch.asarray` on each slice.
Nothing else writes to a slice, so a host device uses it where it lies. Loaders read in threads that
have no backend, so a file remembers the one under which it was opened.
"""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import nn_internals, torch_internals
from eagerbackend._core.torch_internals import native, storage_of
from eagerbackend._core.wrapping import Function, around, patch
from eagerbackend._devices.device import Device
from eagerbackend._frontend import tensor as tensors
from eagerbackend._interop import identity, mode_stack
from eagerbackend._interop.on_import import when_imported
from eagerbackend._runtime import storage as storages


class _File:
    def __init__(self) -> None:
        self._device = mode_stack.current_device()
        self._process, self._thread = os.getpid(), threading.current_thread()
        self._slices: dict[tuple[int, int], Callable[[], Any]] = {}

    def _reader_device(self) -> Device | None:
        is_helper = self._process == os.getpid() and self._thread is not threading.current_thread()
        return mode_stack.current_device() or (self._device if is_helper else None)

    def read(self, make: Callable[[], torch.Tensor], piece: Any) -> torch.Tensor:
        """The tensor that `make` puts on `piece`."""
        device, span = self._reader_device(), (piece.data_ptr(), piece.nbytes())
        with mode_stack.using(None):
            plain = make()
            if not plain.is_cpu or storage_of(plain).data_ptr() != piece.data_ptr():
                return plain
            earlier = self._slices.get(span)
            if device is None:
                self._slices.setdefault(span, lambda: None)
                return plain
            if earlier is not None and (storage := earlier()) is not None:
                return tensors.on_storage(plain, storage).requires_grad_(plain.requires_grad)
            with native():  # an earlier reader's pending ops may still need these bytes
                storage = piece[:] if earlier is None else piece.clone()
            self._slices[span] = weakref.ref(storage)
            result = storages.view_like(plain, storage).requires_grad_(plain.requires_grad)
            identity.take_over(storage, [result], device)
        return result


def install() -> None:
    storage: Any = torch.UntypedStorage
    storage.from_file = staticmethod(around(storage.from_file, _remembering))
    patch(storage, "__getitem__", _slicing)
    nn_internals.fix_factory_list()
    patch(torch, "asarray", _from_slice)
    when_imported("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(torch.asarray))
    patch(torch, "frombuffer", _from_bytes)


def _remembering(from_file: Function, filename: Any, shared: bool = False, nbytes: int = 0) -> Any:
    mapping = from_file(filename, shared, nbytes)
    if not shared:
        mapping._file = _File()
    return mapping


def _slicing(getitem: Function, whole: Any, key: Any) -> Any:
    piece = getitem(whole, key)
    if isinstance(key, slice) and hasattr(whole, "_file"):
        piece._slice_of = whole._file
    return piece


def _from_slice(asarray: Function, /, obj: Any, *args: Any, **kwargs: Any) -> Any:
    is_slice = type(obj) is torch.UntypedStorage and hasattr(obj, "_slice_of")
    if not is_slice or torch_internals.is_tracing():
        return asarray(obj, *args, **kwargs)
    return obj._slice_of.read(functools.partial(asarray, obj, *args, **kwargs), obj)


def _from_bytes(frombuffer: Function, /, buffer: Any, *args: Any, **kwargs: Any) -> Any:
    """Without a mapping, safetensors reads into buffers of its own. Any other may be written to."""
    result = frombuffer(buffer, *args, **kwargs)
    makers = type(buffer).__module__, sys._getframe(2).f_globals.get("__name__", "")
    is_loaded = any(name.partition(".")[0] == "safetensors" for name in makers)
    device = mode_stack.current_device() if is_loaded else None
    if device is not None and not torch_internals.is_tracing():
        identity.take_over(storage_of(result), [result], device)
    return result
