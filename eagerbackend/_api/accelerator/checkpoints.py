"""Where `torch.load` puts tensors.

A file calls every tensor a CPU one, so that it opens anywhere. One more record, which torch
ignores, lists where its storages were, and a program with ``cuda`` devices gets them back there.
"""

import json
import threading
from collections.abc import Iterator
from typing import Any

import torch

from eagerbackend._api.accelerator import devices
from eagerbackend._api.accelerator.storages import copy_to
from eagerbackend._core import nn_internals
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._devices import registry
from eagerbackend._runtime import storage as storages

_RECORD = "devices.json"  # of each storage that has bytes, in the order of their first uses


class _Thread(threading.local):
    saved: dict[Any, str | None] | None = None
    to_load: Iterator[str | None] = iter(())


_thread = _Thread()


def install() -> None:
    torch.serialization.register_package(0, _note_place, _restore)
    if registry.torch_type == "cuda":
        writer, reader, placer = nn_internals.zip_checkpoint_parts()
        patch(*writer, _writing_places)
        patch(*reader, _reading_places)
        patch(*placer, _with_saved_places)


def _note_place(storage: Any) -> None:
    if _thread.saved is not None and storage.nbytes():
        place = storages.owner_of(storage).device
        _thread.saved[storage] = str(place) if place.type == "cuda" else None


def _restore(storage: Any, location: str) -> Any:
    if location.partition(":")[0] != registry.torch_type:
        return None
    return copy_to(storage, location)


def _writing_places(write: Function, /, content: Any, file: Any, *args: Any, **kwargs: Any) -> None:
    outer, _thread.saved = _thread.saved, dict[Any, str | None]()
    try:
        write(content, file, *args, **kwargs)
        if any(places := list(_thread.saved.values())):
            file.write_record(_RECORD, text := json.dumps(places), len(text))
    finally:
        _thread.saved = outer


def _reading_places(read: Function, /, file: Any, *args: Any, **kwargs: Any) -> Any:
    places = json.loads(file.get_record(_RECORD)) if file.has_record(_RECORD) else ()
    outer, _thread.to_load = _thread.to_load, iter(places)
    try:
        return read(file, *args, **kwargs)
    finally:
        _thread.to_load = outer


def _with_saved_places(choose: Function, map_location: Any) -> Function:
    """What was on a device that this machine lacks stays on the CPU."""
    restore, places = choose(map_location), _thread.to_load
    _thread.to_load = iter(())  # they are not for a storage that is pickled inside the file

    def restore_there(storage: Any, location: str) -> Any:
        place = next(places, None) if storage.nbytes() else None
        is_here = place is not None and devices.index_of(place) < devices.device_count()
        return restore(storage, place if is_here else location)

    return restore_there
