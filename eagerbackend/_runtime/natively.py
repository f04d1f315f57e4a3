"""Runs an op that is already recorded on native torch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.sizes import substitution
from eagerbackend._devices.device import Device
from eagerbackend._ir.recipe import Layout, Op, Recipe
from eagerbackend._runtime import transfer
from eagerbackend._runtime.queue import Cell

_HALVES = torch.float16, torch.bfloat16


def run(device: Device, op: Op, cells: Sequence[Cell]) -> None:
    recipe, created = op.recipe, op.recipe.created
    given = len(cells) - len(created)
    layouts = _layouts(recipe, op.inputs[: len(op.inputs) - given])
    for operand, cell in enumerate(cells):
        if cell.error is None or operand in created:
            continue
        is_updated = operand in recipe.mutated and not _overwrites(op, layouts[operand], cell)
        if operand in recipe.read or is_updated:
            raise cell.error
    used = dict.fromkeys(cells[operand] for operand in (*recipe.read, *recipe.written))
    storages = {cell: _on_host(device, cell, cell in cells[given:]) for cell in used}
    with torch_internals.native():
        tensors = [*map(_view, map(storages.get, cells), layouts, op.offsets)]
        # Most processors multiply half types a hundred times slower, and a GPU sums in float32 too.
        is_widened = recipe.is_heavy and not (device.target.is_host or recipe.mutated)
        operands = [t.float() if is_widened and t.dtype in _HALVES else t for t in tensors[:given]]
        results = recipe.run_natively(operands, op.inputs, op.scalars)
        for target, result in zip(tensors[given:], results, strict=True):
            target.copy_(result)
    for cell in dict.fromkeys(cells[operand] for operand in recipe.written):
        cell.error = None
        if device.target.is_gpu:
            transfer.upload(device, cell.buffer, 0, storages[cell].data_ptr(), cell.nbytes)


@functools.lru_cache(maxsize=512)
def _layouts(recipe: Recipe, sizes: tuple[int, ...]) -> list[Layout]:
    actual = substitution(sizes)
    return [layout.with_sizes(actual) for layout in recipe.layouts]


def _view(storage: Any, layout: Layout, offset: int) -> torch.Tensor:
    """With no storage, only its layout matters."""
    if storage is None:
        return torch.empty_strided(*layout[1:], dtype=layout.dtype, device="cpu")
    return transfer.view_of(storage, layout, offset * layout.dtype.itemsize)


def _overwrites(op: Op, layout: Layout, cell: Cell) -> bool:
    """Whether an op that does not read an operand gives all of its storage new values."""
    return not any(step.is_irregular for step in op.recipe.steps) and layout.fills(cell.nbytes)


def _on_host(device: Device, cell: Cell, is_new: bool) -> Any:
    if cell.buffer is None:
        cell.buffer = device.allocate(cell.nbytes)
    if device.target.is_host:
        return torch_internals.borrowed_storage(cell.buffer.address, cell.nbytes)
    if is_new:
        return torch.UntypedStorage(cell.nbytes, device="cpu")
    return transfer.download(device, cell.buffer, 0, cell.nbytes)
