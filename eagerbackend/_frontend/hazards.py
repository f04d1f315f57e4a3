"""Readies calls that write to their operands, can fail on their data, or use outside memory."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from eagerbackend._core import options
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.torch_internals import forbid_data_access, storage_of
from eagerbackend._devices.device import Device
from eagerbackend._frontend import overlap, verify
from eagerbackend._frontend.binding import Binding
from eagerbackend._frontend.foreign import Outsiders
from eagerbackend._frontend.gpu_limits import check_fits
from eagerbackend._frontend.template import Rejected
from eagerbackend._ir.pending import Cell, Recipe
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime import transfer
from eagerbackend._runtime.state import queue


class Hurry(NamedTuple):
    """Why a call cannot stay pending, and what to do once it has run."""

    reason: str
    outsiders: Outsiders | None
    check: Callable[[list[Any]], None] | None

    def finish(self, tensors: list[Any]) -> None:
        if self.outsiders is not None:
            self.outsiders.write_back()
        if self.check is not None:
            self.check(tensors)


def prepare(
    binding: Binding,
    device: Device,
    tensors: list[Any],
    cells: list[Any],
    offsets: list[int],
    scalars: list[Any],
) -> Hurry | None:
    """Leaves a cell on `device` for each operand in `cells`, and its place there in `offsets`."""
    recipe = binding.recipe
    if not device._is_host:
        check_fits(device, [cell.nbytes for cell in cells if cell is not None])
    outsiders = None
    for operand, cell in enumerate(cells):
        if cell is None or cell.loans or cell.device is not device:
            outsiders = outsiders or Outsiders(device, binding, tensors, cells)
            cells[operand], offsets[operand] = outsiders.cell_for(operand, cell)
        elif cell.attached and cell.buffer is None:
            storages.to_device(storage_of(tensors[operand]), cell)
    for operand in recipe.mutated:
        if cells.count(cells[operand]) > 1:
            _check_overlap(binding, operand, cells, offsets)
    if binding.guard is not None:
        _check_data(binding.guard, device, cells, offsets, scalars)
    check = verify.prepare(binding, tensors, scalars) if options.current.verify else None
    for operand in recipe.mutated:
        if cells[operand].attached:
            storages.detach(storage_of(tensors[operand]), cells[operand])
            forbid_data_access(tensors[operand])
    reason = "verify" if check else outsiders.reason_to_hurry if outsiders else None
    return Hurry(reason, outsiders, check) if reason else None


def _check_overlap(binding: Binding, written: int, cells: list[Cell], offsets: list[int]) -> None:
    layouts = binding.recipe.layouts
    for other, cell in enumerate(cells):
        if cell is cells[written] and other != written:
            distance = offsets[other] - offsets[written]
            if overlap.conflict(layouts[written], layouts[other], distance, binding.pointwise):
                raise NoKernel("its target overlaps another operand")


def _check_data(
    guard: Recipe,
    device: Device,
    cells: list[Cell],
    offsets: list[int],
    scalars: list[Any],
) -> None:
    flag = Cell(device, 4, lambda: guard)
    op = guard, [*cells, flag], [*offsets[: len(cells)], 0], scalars
    queue.append(device, op)
    storages.compute(flag, "data check")
    found = ctypes.c_int32()
    if device._is_host:
        device._download(flag.buffer, 0, ctypes.addressof(found), 4)
    else:
        transfer.download_to(device, flag.buffer, 0, ctypes.addressof(found), 4)
    if found.value:
        raise Rejected("its data did not pass the check for errors")
