"""Runs an op that is already recorded on native torch."""

from collections.abc import Sequence
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.sizes import substitution
from eagerbackend._devices.device import Device
from eagerbackend._ir.recipe import Layout, Op
from eagerbackend._runtime import transfer
from eagerbackend._runtime.queue import Cell


def run(device: Device, op: Op, cells: Sequence[Cell]) -> None:
    recipe, actual = op.recipe, substitution(op.inputs)
    layouts = [layout.with_sizes(actual) for layout in recipe.layouts]
    for operand, cell in enumerate(cells):
        if cell.error is None or operand in recipe.created:
            continue
        is_updated = operand in recipe.mutated and not _overwrites(op, layouts[operand], cell)
        if operand in recipe.read or is_updated:
            raise cell.error
    used = dict.fromkeys(cells[operand] for operand in (*recipe.read, *recipe.written))
    created = [cells[operand] for operand in recipe.created]
    storages = {cell: _on_host(device, cell, cell in created) for cell in used}
    with torch_internals.native():
        tensors = [
            transfer.view_of(storages[cell], layout, offset * layout.dtype.itemsize)
            if cell in storages
            else torch.empty_strided(*layout[1:], dtype=layout.dtype, device="cpu")
            for cell, layout, offset in zip(cells, layouts, op.offsets, strict=True)
        ]
        results = recipe.run_natively(tensors, op.inputs, op.scalars)
        for operand, result in zip(recipe.created, results, strict=True):
            tensors[operand].copy_(result)
    for cell in dict.fromkeys(cells[operand] for operand in recipe.written):
        cell.error = None
        if not device._is_host:
            transfer.upload(device, cell.buffer, 0, storages[cell].data_ptr(), cell.nbytes)


def _overwrites(op: Op, layout: Layout, cell: Cell) -> bool:
    """Whether an op that does not read an operand gives all of its storage new values."""
    return not any(step.is_irregular for step in op.recipe.steps) and layout.fills(cell.nbytes)


def _on_host(device: Device, cell: Cell, is_new: bool) -> Any:
    if cell.buffer is None:
        cell.buffer = device._pool.allocate(cell.nbytes)
    if device._is_host:
        return torch_internals.borrowed_storage(cell.buffer.address, cell.nbytes)
    if is_new:
        return torch.UntypedStorage(cell.nbytes, device="cpu")
    return transfer.download(device, cell.buffer, 0, cell.nbytes)
