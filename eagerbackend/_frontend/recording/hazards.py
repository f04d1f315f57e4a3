"""What has to be in order before an op joins the queue. The caller holds the lock."""

from collections.abc import Sequence

import torch

from eagerbackend._core.errors import NoKernel
from eagerbackend._core.sizes import Guards, substitution
from eagerbackend._core.torch_internals import forbid_data_access, storage_of
from eagerbackend._devices.device import Device
from eagerbackend._frontend.binding.builder import Binding
from eagerbackend._frontend.binding.gpu_limits import check_fits
from eagerbackend._ir import overlap
from eagerbackend._ir.recipe import Recipe
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.queue import Cell, Segment


def must_run_first(recipe: Recipe, tensors: Sequence[torch.Tensor]) -> Segment | None:
    """One that the op can neither join nor leave pending."""
    for operand, cell in enumerate(map(storages.cell_of, tensors)):
        if cell is None:
            continue
        if cell.writer is not None and cell.writer.is_running:
            return cell.writer
        for reader in cell.readers if operand in recipe.mutated else ():
            if reader.is_running or cell.loans or cell.pins:
                return reader
    return None


def prepare(
    binding: Binding,
    recipe: Recipe,
    device: Device,
    tensors: Sequence[torch.Tensor],
    cells: Sequence[Cell],
    inputs: tuple[int, ...],
) -> None:
    """Leaves each operand's values on the device, and no stale host memory in reach."""
    if device.target.is_gpu:
        check_fits(device, [cell.nbytes for cell in cells])
    if any(cells.count(cells[operand]) > 1 for operand in recipe.mutated):
        _check_overlap(binding, inputs, [cells.index(cell) for cell in cells[: len(tensors)]])
    for tensor, cell in zip(tensors, cells, strict=False):
        if cell.attached and cell.buffer is None:
            storages.to_device(storage_of(tensor), cell)
    # A weight's packed copy is kept only while nothing can write to it unseen.
    hidden = [o for o in recipe.weights if not (cells[o].pins or cells[o].loans)]
    for operand in (*recipe.mutated, *hidden):
        if cells[operand].attached:
            storages.detach(storage_of(tensors[operand]), cells[operand])
            forbid_data_access(tensors[operand])


def _check_overlap(binding: Binding, inputs: tuple[int, ...], firsts: list[int]) -> None:
    """`firsts` gives, for each operand, the first one on the same storage."""
    found = binding.harmless.find((*inputs, *firsts))
    if found is None:
        guards, count = Guards(), len(inputs) - len(firsts)
        actual = substitution([guards.input(size) for size in inputs[:count]])
        offsets = [guards.free(offset) for offset in inputs[count:]]
        [int(guards.free(first)) for first in firsts]
        layouts = (layout.with_sizes(actual) for layout in binding.recipe.layouts)
        views = list(zip(layouts, offsets, strict=False))
        is_harmless = not any(
            overlap.conflict(*views[written], *views[other], pointwise=binding.pointwise)
            for written in binding.recipe.mutated
            for other, first in enumerate(firsts)
            if first == firsts[written] and other != written
        )
        binding.harmless.add(guards.formula([]), is_harmless)
    if not (is_harmless if found is None else found[0]):
        raise NoKernel("its target overlaps another operand")
