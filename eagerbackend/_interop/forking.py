"""What a forked child, such as a data loader's worker, needs in order to read backend tensors."""

import gc
import itertools
import sys
import time
from collections.abc import Iterable
from typing import Any

import psutil
import torch

from eagerbackend._core import nn_internals, system
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.lock import lock
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend import subclasses
from eagerbackend._frontend import tensor as tensors
from eagerbackend._interop import reachable
from eagerbackend._runtime import queue
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.flush import run_all
from eagerbackend._runtime.storage import own_cell

GUESSED_BYTES = 1 << 30
_POOLS = "multiprocessing.pool", "concurrent.futures.process"
_Storages = dict[int, Any]  # by id
_on_host: list[Any] = []  # the storages of GPUs that the child can use


def _before() -> None:
    """Ends with the lock held, and no thread in the middle of a segment."""
    with uninterrupted:
        try:
            run_all("fork")
            _copy_to_host()
        finally:
            lock.__enter__()
        while any(segment.is_running for segment in queue.segments()):
            lock.__exit__()
            time.sleep(1e-3)
            lock.__enter__()


def _copy_to_host() -> None:
    """A GPU's driver does not survive a fork, so what the child may read gets a host copy."""
    frame = sys._getframe(1).f_back
    caller = frame.f_globals.get("__name__") if frame else None
    if not Device.has_gpu or caller == "subprocess":
        return
    alive = gc.get_objects()
    on_gpu = _storages_on_gpu(alive)
    if away := {key: storage for key, storage in on_gpu.items() if not own_cell(storage).attached}:
        process = frame.f_locals.get("process_obj") if frame else None
        for storage in _needed(away, process, alive):
            storages.settle(storage)
    _on_host.extend(storage for storage in on_gpu.values() if own_cell(storage).attached)


def _needed(away: _Storages, process: Any, alive: list[Any]) -> list[Any]:
    """All that the process can reach. Beyond that it is a guess, which leaves out models if the
    process has a task of its own."""
    reached = _storages_on_gpu(reachable.from_code(process))
    is_known = process is not None and not _serves_a_pool(process)
    holders = [x for x in alive if issubclass(type(x), torch.nn.Module | torch.optim.Optimizer)]
    in_models = _storages_on_gpu(t for holder in holders for t in _tensors_of(holder))
    trained = _storages_on_gpu(t for t in alive if _is_ours(t) and t.requires_grad)
    rest = [away[key] for key in away.keys() - reached.keys() - trained.keys()]
    data = [storage for storage in rest if id(storage) not in in_models]
    if is_known:
        return [*reached.values(), *_smallest(data, GUESSED_BYTES)]
    spare = psutil.virtual_memory().available // 2
    return [*reached.values(), *_smallest(rest, GUESSED_BYTES), *_smallest(data, spare)]


def _serves_a_pool(process: Any) -> bool:
    return getattr(getattr(process, "_target", None), "__module__", None) in _POOLS


def _tensors_of(holder: Any) -> list[Any]:
    if isinstance(holder, torch.optim.Optimizer):
        return nn_internals.flatten_nested(list(vars(holder).get("state", {}).values()))[0]
    own = nn_internals.own_tensors(holder)
    grads = [t.grad for t in own if t.is_leaf]
    return [part for t in (*own, *grads) for part in subclasses.parts(t)]


def _is_ours(item: Any) -> bool:
    return issubclass(type(item), tensors.Tensor)  # a proxy would run code for `isinstance`


def _storages_on_gpu(items: Iterable[Any]) -> _Storages:
    found = map(storage_of, filter(_is_ours, items))
    cells = ((storage, queue.cell_of(storage)) for storage in found)
    return {
        id(s): s for s, cell in cells if cell and not (cell.device.target.is_host or cell.error)
    }


def _smallest(candidates: list[Any], room: int) -> list[Any]:
    ordered = sorted(candidates, key=lambda storage: storage.nbytes())
    totals = itertools.accumulate(storage.nbytes() for storage in ordered)
    return [storage for storage, total in zip(ordered, totals, strict=True) if total <= room]


def _in_child() -> None:
    for storage in _on_host:
        if own_cell(storage).attached:  # another thread may have written it since
            storages.attach(storage, writable=True, resizable=True).device = registry.resolve("cpu")
    _after()


def _after() -> None:
    _on_host.clear()
    lock.__exit__()


def install() -> None:
    system.at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
