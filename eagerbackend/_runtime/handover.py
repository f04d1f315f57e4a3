"""Moves the pending ops and the cells from Python's queue to the C++ module's."""

from typing import Any

import torch

from eagerbackend._core.lock import lock
from eagerbackend._runtime import failures, queue
from eagerbackend._runtime.queue import Cell, Queue

_FIELDS = ("nbytes", "buffer", "attached", "loans", "pins", "error", "is_counted")


def is_possible() -> bool:
    """Not while a thread runs a segment, or anything holds a cell that it cannot look up again."""
    segments = queue.current.segments()
    is_awaited = (
        c.is_alive and not torch.is_storage(c.owner()) for s in segments for c in s.cells()
    )
    is_running = any(segment.is_running for segment in segments)
    return not (is_running or any(is_awaited) or failures.holds_cells())


def hand_over(old: Queue, new: Any) -> None:
    """Other cells follow when they are next looked up."""
    queue.current, new_bytes = new, old.new_bytes
    for_old: dict[Cell, Cell] = {}
    for segment in old.segments():
        for cell in segment.cells():
            if cell not in for_old:
                for_old[cell] = _twin(cell, cell.owner())
        twin: Any = None  # it stays whole, even if its ops do not all depend on each other
        for recipe, cells, *numbers in segment.entries:
            own = [for_old[cell] for cell in cells]
            twin = new.append(segment.device, recipe, own, *numbers, into=twin)
        twin.thread = segment.thread
        old.retire(segment, segment.op_count)
    new.new_bytes = new_bytes  # or its budget would cut the program at other ops


def take_cell(storage: Any) -> None:
    with lock:
        if isinstance(storage._cell, Cell):
            _twin(storage._cell, storage)


def _twin(cell: Cell, storage: Any) -> Cell:
    if storage is None:
        twin = queue.current.new_cell(cell.device, cell.nbytes, False)
    else:
        twin = queue.current.give_cell(storage, cell.device)
    for name in _FIELDS:
        setattr(twin, name, getattr(cell, name))
    return twin
