"""Operands whose memory is not ours alone: plain tensors, and storages that are on loan.

Someone else may write to such memory at any moment, so it is never read late. A small operand is
copied when the op is recorded, and the op can stay pending; otherwise the op runs at once.
"""

from typing import Any

import torch

from eagerbackend._core.errors import NoKernel
from eagerbackend._core.torch_internals import address_of, storage_of
from eagerbackend._devices.device import Device
from eagerbackend._devices.pool import BorrowedBuffer
from eagerbackend._frontend.binding import Binding
from eagerbackend._ir.pending import Cell
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime import transfer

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

    def __init__(self, device: Device, binding: Binding, tensors: list[Any], cells: list[Any]):
        self.reason_to_hurry: str | None = None
        self._device, self._extents, self._tensors = device, binding.extents, tensors
        self._written: list[tuple[Cell, int]] = []
        self._keep_alive: list[torch.Tensor] = []
        for operand in binding.recipe.mutated:
            if cells[operand] is None or cells[operand].loans:
                cell = self._new_cell(start := self._start(operand), self._extents[operand], True)
                cell.owner = lambda: tensors
                self._written.append((cell, start))
                self.reason_to_hurry = "write to shared memory"

    def cell_for(self, operand: int, own: Cell | None) -> tuple[Cell, int]:
        """The cell, and the operand's offset in it."""
        nbytes = self._extents[operand]
        if own is None or own.loans:
            start = self._start(operand)
        else:  # it follows the others from another device
            self._keep_alive.append(storages.peek(self._tensors[operand]))
            start = address_of(self._keep_alive[-1])
        for cell, origin in self._written:
            if start < origin + cell.nbytes and origin < start + nbytes:
                if start < origin or start + nbytes > origin + cell.nbytes:
                    raise NoKernel("its target overlaps another operand")
                return cell, start - origin
        large = nbytes > SNAPSHOT_BYTES
        if large and self._device._is_host:
            self.reason_to_hurry = "large plain input"
        return self._new_cell(start, nbytes, large), 0

    def _start(self, operand: int) -> int:
        tensor, nbytes = self._tensors[operand], self._extents[operand]
        storage = storage_of(tensor)
        if nbytes and tensor.storage_offset() * tensor.itemsize + nbytes > storage.nbytes():
            raise NoKernel("an operand reaches past its storage")
        return address_of(tensor)

    def _new_cell(self, address: int, nbytes: int, in_place: bool) -> Cell:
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
