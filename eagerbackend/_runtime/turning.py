"""Gives turned cells torch's order of elements, for ops that leave their program."""

import ctypes
from collections.abc import Iterable, Sequence

import numpy as np

from eagerbackend._core import runtime
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._ir.recipe import Op
from eagerbackend._runtime import failures
from eagerbackend._runtime.programs import Task
from eagerbackend._runtime.queue import Segment
from eagerbackend._schedule.layouts import Image, Turned


def turn(segment: Segment, cells: Iterable[Turned], *, back: bool) -> None:
    """In place. It calls nothing of torch's, since the matcher may be in the middle of a call."""
    for slot, creator, operand in cells:
        cell, op = segment.cell(slot), Op._make(segment.op(creator))
        if cell is None or cell.buffer is None:
            continue
        batch, *sides, dtype = Image.of(op, operand)
        memory = (ctypes.c_char * cell.nbytes).from_address(cell.buffer.address)
        images = np.frombuffer(memory, f"u{dtype.itemsize}")
        try:
            for image in images.reshape(batch, *(reversed(sides) if back else sides)):
                image.ravel()[:] = image.T.ravel()
        except MemoryError as error:
            failures.lose(op.recipe, cell, error)


def _restore(segment: Segment, program: Sequence[Task], position: int) -> None:
    """Before the ops of the tasks from `position` on are queued again."""
    with uninterrupted:
        turn(segment, {cell for task in program[position:] for cell in task.turned}, back=True)


runtime.restore_layouts_by(_restore)
