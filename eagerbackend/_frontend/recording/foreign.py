"""Operands whose memory is not ours alone: plain tensors, and storages that are on loan.

Someone else may write to such memory at any moment, so it is never read late. A small operand is
copied when the op is recorded, and the op can stay pending; otherwise the op runs at once.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from eagerbackend._core import runtime
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.lock import lock
from eagerbackend._core.torch_internals import address_of, storage_of
from eagerbackend._devices.device import Device
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._ir.recipe import Recipe
from eagerbackend._runtime import queue, thin_views, transfer
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.failures import raise_if_lost
from eagerbackend._runtime.flush import flush_until
from eagerbackend._runtime.queue import Cell, Segment

SNAPSHOT_BYTES = thin_views.CHEAP_BYTES
SHARED_WRITE = "write to shared memory"


def is_foreign(tensor: torch.Tensor) -> bool:
    cell = storages.cell_of(tensor) if type(tensor) is Tensor else None
    return cell is None or bool(cell.loans)


def is_better_at_once(recipe: Recipe, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a heavy op on the host should run natively, and not wait on copies."""
    most = -1 if recipe.is_library_call else SNAPSHOT_BYTES
    return any(is_foreign(tensor) and tensor.nbytes > most for tensor in tensors)


class Operands:
    """The cells of an op, and its tensors' offsets in them. Foreign memory gets cells of its own.

    It is made under the lock.
    """

    def __init__(
        self,
        device: Device,
        recipe: Recipe,
        tensors: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
    ) -> None:
        self.flush_reason: str | None = None
        self.cells: list[Cell] = []
        self.offsets: list[int] = []
        self._device = device
        self._written = [tensors[operand] for operand in recipe.mutated] + list(results)
        self._shared: list[tuple[Cell, int]] = []  # foreign memory that is written, and its address
        self.attached: list[Any] = []  # the storages of ours among that, which `run_now` unpins
        own = [self._own_cell(t, operand in recipe.mutated) for operand, t in enumerate(tensors)]
        for operand in recipe.mutated:
            if own[operand] is None:
                self._share(tensors[operand])
        for operand, (tensor, cell) in enumerate(zip(tensors, own, strict=True)):
            offset = int(tensor.storage_offset())
            if cell is None and (operand in recipe.read or operand in recipe.mutated):
                cell, offset = self._foreign_cell(tensor)
            self.cells.append(cell or queue.new_cell(device, 0, False))
            self.offsets.append(offset)
        self.cells += filter(None, map(storages.cell_of, results))

    def _own_cell(self, tensor: torch.Tensor, is_written: bool) -> Cell | None:
        """Another thread's native op may be using a storage, which then has to stay attached."""
        cell = storages.cell_of(tensor) if type(tensor) is Tensor else None
        if cell is None or cell.loans or (cell.pins and (is_written or cell.buffer is None)):
            return None
        return cell

    def _share(self, tensor: torch.Tensor) -> None:
        if storages.has_cell(storage_of(tensor)):
            storages.attach(storage_of(tensor), writable=True)
            self.attached.append(storage_of(tensor))
        address, nbytes = _extent(tensor)
        self._shared.append((self._new_cell(tensor, nbytes, True, True), address))
        self.flush_reason = SHARED_WRITE

    def _foreign_cell(self, tensor: torch.Tensor) -> tuple[Cell, int]:
        start, nbytes = _extent(tensor)
        for cell, origin in self._shared:
            if start < origin + cell.nbytes and origin < start + nbytes:
                offset, misaligned = divmod(start - origin, tensor.itemsize)
                if misaligned or start < origin or start + nbytes > origin + cell.nbytes:
                    raise NoKernel("its target overlaps another operand")
                return cell, offset
        large = nbytes > SNAPSHOT_BYTES
        if large and self._device.target.is_host:
            self.flush_reason = self.flush_reason or "large plain input"
        return self._new_cell(tensor, nbytes, large, False), 0

    def _new_cell(self, tensor: torch.Tensor, nbytes: int, in_place: bool, is_alive: bool) -> Cell:
        device = self._device
        cell = queue.new_cell(device, nbytes, is_alive)
        if in_place and device.target.is_host:
            cell.buffer = runtime.Buffer(storage_of(tensor), address_of(tensor))
        else:
            cell.buffer = device.allocate(nbytes)
            transfer.upload(device, cell.buffer, 0, address_of(tensor), nbytes)
        return cell

    def _written_cells(self) -> list[Cell]:
        shared = [cell for cell, _ in self._shared]
        return shared + list(filter(None, map(storages.cell_of, self._written)))

    def _writer(self) -> Segment | None:
        with lock:
            return next(filter(None, (cell.writer for cell in self._written_cells())), None)

    def _unpin(self) -> None:
        with lock:
            storages.pin(self.attached, -1)

    def run_now(self, reason: str) -> None:
        """The op must not stay pending, so after Ctrl-C it runs without waiting for its kernel."""
        try:
            flush_until(self._writer, reason)
        finally:
            with uninterrupted, contextlib.ExitStack() as stack:
                stack.callback(self._unpin)
                flush_until(self._writer, reason, wait=False)
                for cell, address in self._shared:
                    if self._device.target.is_gpu and cell.error is None:
                        transfer.download_to(self._device, cell.buffer, 0, address, cell.nbytes)
        for cell in self._written_cells():
            raise_if_lost(cell)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Its address, and the bytes that it spans."""
    nbytes = storages.layout_of(tensor).nbytes
    if nbytes and storages.byte_offset(tensor) + nbytes > storage_of(tensor).nbytes():
        raise NoKernel("an operand reaches past its storage")
    return address_of(tensor), nbytes
