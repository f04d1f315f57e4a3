"""Runs an op that is already recorded on native torch, because its kernel is not to be had."""

from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.stats import count_fallback
from eagerbackend._devices.device import Device
from eagerbackend._ir.pending import Cell, PendingOp
from eagerbackend._runtime import transfer


def run(device: Device, op: PendingOp, reason: str) -> None:
    recipe, cells, offsets, scalars = op
    created = [cells[operand] for operand in recipe.created]
    storages = {cell: _on_host(device, cell, cell in created) for cell in cells}
    with torch_internals.native():
        tensors = [
            transfer.view_of(storages[cell], layout, offsets[operand] if offsets else 0)
            for operand, (cell, layout) in enumerate(zip(cells, recipe.layouts, strict=True))
        ]
        results = recipe.run_natively(tensors, scalars)
        for operand, result in zip(recipe.created, results, strict=True):
            tensors[operand].copy_(result)
    if not device._is_host:
        for cell in {*created, *(cells[operand] for operand in recipe.mutated)}:
            transfer.upload(device, cell.buffer, 0, storages[cell].data_ptr(), cell.nbytes)
    if recipe.is_aten_call:
        count_fallback(recipe.name, reason)


def _on_host(device: Device, cell: Cell, is_new: bool) -> Any:
    if cell.error is not None:
        raise cell.error
    if cell.buffer is None:
        cell.buffer = device._pool.allocate(cell.nbytes)
    if device._is_host:
        return torch_internals.borrowed_storage(cell.buffer.address, cell.nbytes)
    if is_new:
        return torch.UntypedStorage(cell.nbytes, device="cpu")
    return transfer.download(device, cell.buffer, 0, cell.nbytes)
