"""What becomes of the cells of a pending op that could not run.

Its new results have no values, and raise until they are overwritten. What it was to change in place
keeps its old values, as it would natively, and raises only until the failure has been reported.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch

from eagerbackend._core.lock import lock
from eagerbackend._ir.recipe import Recipe
from eagerbackend._runtime.queue import Cell


class _Harm(NamedTuple):
    thread: int  # that ran the op
    has_old_values: bool


_unreported: dict[Cell, _Harm] = {}


def note(recipe: Recipe, cells: Sequence[Cell], error: Exception, *, has_begun: bool) -> None:
    """If the op `has_begun`, it may have changed a part of what it writes."""
    inherited = next((cell.error for cell in cells if cell.error is error), None)
    kind = type(error) if isinstance(error, torch.OutOfMemoryError) else RuntimeError
    failure = inherited or kind(f"{recipe.name} failed: {error}")
    failure.__traceback__ = None  # it would keep tensors alive
    with lock:
        for operand in recipe.created:
            cells[operand].buffer = None
        for cell in (cells[operand] for operand in recipe.written):
            if has_begun or cell.error is None:
                cell.error, has_old_values = failure, cell.buffer is not None and not has_begun
                _unreported[cell] = _Harm(threading.get_ident(), has_old_values)


def lose(creator: Recipe, cell: Cell, error: Exception) -> None:
    """For a temporary, whose readers then fail."""
    cell.buffer, cell.error = None, RuntimeError(f"{creator.name} failed: {error}")


def forget_harmless() -> None:
    """Those cells that nothing can see any more, and those that have been overwritten."""
    with lock:
        for cell in [cell for cell in _unreported if cell.error is None or not cell.is_alive]:
            del _unreported[cell]


def raise_if_lost(cell: Cell) -> None:
    if cell.error is not None:
        _report(cell.error)


def raise_unreported() -> None:
    """If an op that this thread ran has failed, and a tensor still shows it."""
    if _unreported:
        forget_harmless()
        for cell, harm in _unreported.copy().items():
            if harm.thread == threading.get_ident():
                raise_if_lost(cell)


def _report(failure: BaseException) -> NoReturn:
    """One error stands for all of a thread's so far, as the first would have ended the step."""
    with lock:
        for cell, harm in _unreported.copy().items():
            if cell.error is failure or harm.thread == threading.get_ident():
                del _unreported[cell]
                cell.error = None if harm.has_old_values else cell.error
    raise type(failure)(*failure.args)  # the stored one must not gain a traceback
