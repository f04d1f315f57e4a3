"""The stream of a Vulkan device: command buffers, submitted on a timeline semaphore.

A barrier stands before and after each kernel. A command buffer keeps its buffers alive.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerbackend._devices import iree_vm
from eagerbackend._devices.chunks import Chunks
from eagerbackend._devices.device import Buffer
from eagerbackend._devices.gpu import STAGING_BYTES
from eagerbackend._devices.targets import MOST_WORK

_BATCHES = 3
_PARAMETER_BYTES = 128 << 10
_ALIGNMENT = 256  # of a binding, on any device
_MOST_LAUNCHES = 128  # so that the device starts while the host still records
_MOST_COPIES = 64  # between barriers, each of which is compared with the others


class _Mapped:
    """Host memory that the device can copy to and from."""

    def __init__(self, allocator: Any, nbytes: int) -> None:
        rt = iree_vm.runtime()
        kind = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
        usage = rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING_SCOPED
        try:  # uncached memory is very slow to read, but some GPUs offer no other
            self.buffer = allocator.allocate_buffer(kind | rt.MemoryType.HOST_CACHED, usage, nbytes)
        except (RuntimeError, ValueError):
            self.buffer = allocator.allocate_buffer(kind, usage, nbytes)
        self._mapping = self.buffer.map()  # the memory is coherent, so it can stay mapped
        self.address = self._mapping.asarray([nbytes], np.dtype(np.uint8)).ctypes.data


class _Batch:
    """A command buffer, and the memory that it reads until the timeline reaches `end`."""

    def __init__(self, allocator: Any, parameters: Any) -> None:
        self.staging = _Mapped(allocator, STAGING_BYTES)
        self.staged_parameters, self.parameters = _Mapped(allocator, _PARAMETER_BYTES), parameters
        self.commands: Any = None
        self.end = 0

    def begin(self, device: Any) -> None:
        self.commands = iree_vm.runtime().HalCommandBuffer(device)
        self.staged = self.parameter_bytes = self.launches = self.work = 0
        self.copied: list[Any] = []  # the buffers of the copies since the last barrier


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class VulkanStream:
    def __init__(self, device: Any) -> None:
        self._device, self._timeline = device, device.create_semaphore(0)
        self._driver, self._chunks = iree_vm.Driver(device), Chunks(self._allocate)
        self.load = self._driver.load
        self._idle = [
            _Batch(device.allocator, self._allocate(_PARAMETER_BYTES)) for _ in range(_BATCHES)
        ]
        self._open: _Batch | None = None
        self._submitted = 0
        self._barrier: iree_vm.Entry | None = None  # Python can record one only through a module

    def take(self, capacity: int) -> tuple[Any, int]:
        chunk, offset, address = self._chunks.take(capacity)
        return self._driver.part_of(chunk, offset, capacity), address

    def give_back(self, address: int) -> None:
        if self._open is not None and self._open.copied:  # a later copy may meet their memory
            self.submit()
        self._chunks.give_back(address)

    def _allocate(self, capacity: int) -> Any:
        rt = iree_vm.runtime()
        try:
            allocate = self._device.allocator.allocate_buffer
            return allocate(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, capacity)
        except (RuntimeError, ValueError, IndexError) as error:
            if any(word in str(error) for word in ("RESOURCE_EXHAUSTED", "OUT_OF_", "too large")):
                raise MemoryError from error
            raise

    def _batch(self, has_room: Callable[[_Batch], bool]) -> _Batch:
        if self._open is not None and not has_room(self._open):
            self.submit()
        if self._open is None:
            self._timeline.wait(self._idle[0].end)
            self._idle[0].begin(self._device)
            self._open = self._idle.pop(0)
        return self._open

    def submit(self) -> None:
        batch, self._open = self._open, None
        if batch is None:
            return
        self._idle.append(batch)
        if batch.copied and self._barrier is not None:  # which also shows them to the host
            self._barrier.call([], [batch.commands])
        batch.commands.end()
        before, after = ([(self._timeline, self._submitted + i)] for i in (0, 1))
        self._device.queue_execute(batch.commands, before, after)
        batch.end = self._submitted = self._submitted + 1

    def wait(self) -> None:
        self.submit()
        self._timeline.wait(self._submitted)
        for batch in self._idle:
            batch.commands, batch.copied = None, []

    def _batch_for_copy(self, block: Any, staged: int) -> _Batch:
        def has_room(batch: _Batch) -> bool:
            is_apart = not any(block is other for other in batch.copied)
            fits = batch.staged + staged <= STAGING_BYTES and len(batch.copied) < _MOST_COPIES
            return is_apart and fits

        batch = self._batch(has_room)
        batch.copied.append(block)
        batch.staged += _aligned(staged)
        return batch

    def upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        batch = self._batch_for_copy(buffer.block, nbytes)
        place = batch.staged - _aligned(nbytes)
        ctypes.memmove(batch.staging.address + place, address, nbytes)
        batch.commands.copy(batch.staging.buffer, buffer.block, place, offset, nbytes)

    def download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        batch = self._batch_for_copy(buffer.block, nbytes)
        place = batch.staged - _aligned(nbytes)
        batch.commands.copy(buffer.block, batch.staging.buffer, offset, place, nbytes)
        self.wait()
        ctypes.memmove(address, batch.staging.address + place, nbytes)

    def launch(
        self,
        entry: iree_vm.Entry,
        grid: tuple[int, int],
        block: Any,
        buffers: Sequence[Buffer],
        work: int,
    ) -> None:
        size, blocks = len(block), [buffer.block for buffer in buffers]
        batch = self._batch(
            lambda x: x.parameter_bytes + size <= _PARAMETER_BYTES and x.work + work <= MOST_WORK
        )
        if not batch.launches:  # all threads read the parameters, which are final when this runs
            staged = batch.staged_parameters.buffer
            batch.commands.copy(staged, batch.parameters, 0, 0, _PARAMETER_BYTES)
        place = batch.parameter_bytes
        ctypes.memmove(batch.staged_parameters.address + place, block, size)
        self._barrier = entry.sibling("barrier")
        if batch.copied or not batch.launches:
            self._barrier.call([], [batch.commands])
        entry.call([*grid, place, size], [batch.commands, batch.parameters, *blocks])
        batch.parameter_bytes += _aligned(size)
        batch.launches, batch.work, batch.copied = batch.launches + 1, batch.work + work, []
        if batch.launches >= _MOST_LAUNCHES:
            self.submit()
