"""Operands whose memory is not ours alone: plain tensors, and storages that are on loan.

Someone else may write to such memory at any moment, so it is never read late. A small operand is
copied when the op is recorded, and the op can stay pending; otherwise the op runs at once.
"""

from typing import Any

import torch

from eagerbackend._core.errors import NoKernel
from eagerbackend._core.torch_internals import address_of, storage_of
from eagerbackend._dispatch.tensor import Tensor
from eagerbackend._engine import storage as storages
from eagerbackend._engine import transfer
from eagerbackend._graph.pending import Cell, Recipe
from eagerbackend._runtime.device import Device
from eagerbackend._runtime.pool import BorrowedBuffer

SNAPSHOT_BYTES = 256 << 10


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor is a dense array in host memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
    )


def check_is_ordinary(tensor: torch.Tensor) -> None:
    if not is_ordinary(tensor):
        raise NoKernel("an operand is not a dense CPU tensor")


class Outsiders:
    """Gives cells, for the length of one op, to its outside operands."""

    def __init__(self, device: Device, recipe: Recipe, tensors: list[Any]) -> None:
        self.reason_to_hurry = ""
        self._device, self._recipe, self._tensors = device, recipe, tensors
        self._written: list[tuple[Cell, int]] = []
        self._keep_alive: list[torch.Tensor] = []

    def cell_for(self, operand: int) -> tuple[Cell, int]:
        """The cell, and the operand's offset in it."""
        start, end = self._extent(operand)
        for mutated in self._recipe.mutated:
            if self._is_outside(mutated):
                cell, origin = self._written_cell(mutated)
                if start < origin + cell.nbytes and origin < end:
                    if start < origin or end > origin + cell.nbytes:
                        raise NoKernel("its target overlaps another operand")
                    return cell, start - origin
        large = end - start > SNAPSHOT_BYTES
        if large and self._device._is_host:
            self.reason_to_hurry = "large plain input"
        return self._new_cell(start, end - start, in_place=large), 0

    def _is_outside(self, operand: int) -> bool:
        tensor = self._tensors[operand]
        cell = storages.cell_of(tensor) if type(tensor) is Tensor else None
        return cell is None or cell.loans > 0

    def _extent(self, operand: int) -> tuple[int, int]:
        tensor, layout = self._tensors[operand], self._recipe.layouts[operand]
        if not self._is_outside(operand):  # it follows the others from another device
            tensor = storages.peek(tensor)
            self._keep_alive.append(tensor)
        nbytes = transfer.span(layout.shape, layout.strides) * layout.dtype.itemsize
        if (
            nbytes
            and tensor.storage_offset() * tensor.itemsize + nbytes > storage_of(tensor).nbytes()
        ):
            raise NoKernel("an operand reaches past its storage")
        start = address_of(tensor)
        return start, start + nbytes

    def _written_cell(self, operand: int) -> tuple[Cell, int]:
        start, end = self._extent(operand)
        for cell, origin in self._written:
            if origin <= start and end <= origin + cell.nbytes:
                return cell, origin
        self.reason_to_hurry = "write to shared memory"
        self._written.append((self._new_cell(start, end - start, in_place=True), start))
        self._written[-1][0].owner = lambda: self._tensors
        return self._written[-1]

    def _new_cell(self, address: int, nbytes: int, *, in_place: bool) -> Cell:
        device, cell = self._device, Cell(self._device, nbytes)
        if in_place and device._is_host:
            cell.buffer = BorrowedBuffer(device._pool, None, address, nbytes)
        else:
            cell.buffer = device._pool.allocate(nbytes)
            transfer.upload(device, cell.buffer, 0, address, nbytes)
        return cell

    def write_back(self) -> None:
        if not self._device._is_host:
            for cell, address in self._written:
                transfer.download_to(self._device, cell.buffer, 0, address, cell.nbytes)
