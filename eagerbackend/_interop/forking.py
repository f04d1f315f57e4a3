"""What a forked child, such as a data loader's worker, needs in order to read backend tensors."""

import os
import time

from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.leaks import never_free
from eagerbackend._core.lock import lock
from eagerbackend._devices import registry
from eagerbackend._frontend import tensor as tensors
from eagerbackend._runtime import queue
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.flush import run_all
from eagerbackend._runtime.queue import Cell

COPY_LIMIT = 1 << 30
_gpu_cells: list[Cell] = []


def _before() -> None:
    """Ends with the lock held, and no thread in the middle of a segment."""
    with uninterrupted:
        try:
            run_all("fork")
            _copy_to_host()
        finally:
            lock.__enter__()
        while any(segment.is_running for segment in queue.current.segments()):
            lock.__exit__()
            time.sleep(1e-3)
            lock.__enter__()


def _copy_to_host() -> None:
    """A GPU's driver does not survive a fork, so its tensors get host copies, smallest first."""
    if not registry.has_open_gpu:
        return
    data = (t for t in tensors.all_alive() if not t.requires_grad)
    cells = {storages.cell_of(t): t for t in data}
    on_gpu = [cell for cell in cells if cell and not cell.device._is_host and cell.error is None]
    room = COPY_LIMIT
    for cell in sorted(on_gpu, key=lambda cell: cell.nbytes):
        room -= cell.nbytes
        if room >= 0:
            storages.settle(cells[cell])
    _gpu_cells.extend(cell for cell in on_gpu if cell.attached)


def _in_child() -> None:
    for device in registry.opened():
        if not device._is_host:
            never_free(device)
    for cell in _gpu_cells:
        never_free(cell.buffer)
        cell.device, cell.buffer = registry.resolve("cpu"), None
    _after()


def _after() -> None:
    _gpu_cells.clear()
    lock.__exit__()


def install() -> None:
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
