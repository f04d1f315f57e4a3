"""What becomes of the cells of a pending op that could not run.

Its new results have no values, and raise until they are overwritten. What it was to change in place
keeps its old values, as it would natively, and raises only until the failure has been reported.
"""

import threading
from collections.abc import Sequence
from typing import NoReturn

import torch

from eagerbackend._core.lock import lock
from eagerbackend._ir.recipe import Recipe
from eagerbackend._runtime.queue import Cell


class _Thread(threading.local):
    unreported: BaseException | None = None  # the first since this thread last raised one


_thread = _Thread()
_unchanged: dict[Cell, int] = {}  # with the thread that ran the op


def note(recipe: Recipe, cells: Sequence[Cell], error: Exception, *, has_begun: bool) -> None:
    """If the op `has_begun`, it may have changed a part of what it writes."""
    failure: BaseException = error
    if not any(cell.error is error for cell in cells):
        kind = type(error) if isinstance(error, torch.OutOfMemoryError) else RuntimeError
        failure = kind(f"{recipe.name} failed: {error}")
        _thread.unreported = _thread.unreported or failure
    failure.__traceback__ = None  # it would keep tensors alive
    with lock:
        for operand in recipe.written:
            cell = cells[operand]
            if has_begun or operand in recipe.created or cell.buffer is None:
                _unchanged.pop(cell, None)
                cell.error = failure
            elif cell.error is None:
                cell.error, _unchanged[cell] = failure, threading.get_ident()
        for operand in recipe.created:
            cells[operand].buffer = None


def forget_dead() -> None:
    with lock:
        for cell in [cell for cell in _unchanged if not cell.is_alive]:
            del _unchanged[cell]


def holds_cells() -> bool:
    return bool(_unchanged)


def is_lost(cell: Cell) -> bool:
    return cell.error is not None and cell not in _unchanged


def raise_if_lost(cell: Cell) -> None:
    if cell.error is not None:
        _report(cell.error)


def raise_unreported() -> None:
    if _thread.unreported is not None:
        _report(_thread.unreported)


def _report(failure: BaseException) -> NoReturn:
    """One error stands for all of a thread's so far, as the first would have ended the step."""
    with lock:
        _thread.unreported = None
        for cell, thread in list(_unchanged.items()):
            if cell.error is failure or thread == threading.get_ident():
                cell.error = None
                del _unchanged[cell]
    raise type(failure)(*failure.args)  # the stored one must not gain a traceback
