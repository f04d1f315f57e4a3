"""What the GPU drivers share. Device memory is never mapped: data goes through a staging buffer."""

import ctypes
import math
import os
import threading
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.kernel import GPU_GRID_WIDTH, GPU_WORKGROUP, Geometry, Kernel
from eagerbackend._core.lock import lock
from eagerbackend._devices import iree_vm, spinners
from eagerbackend._devices.device import Device, Launcher, ParameterBlock
from eagerbackend._devices.pool import Buffer, Pool

POOL_LIMIT = 1 << 30
_STAGING_BYTES = 8 << 20
_PARAMETER_BYTES = 64 << 10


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
        self.array = (ctypes.c_char * nbytes).from_address(self.address)


class GpuDevice(Device):
    _is_host = False
    _largest_buffer = 2**31 - 1  # kernels index with 32 bits

    def __init__(self, kind: str, index: int) -> None:
        super().__init__(kind, index)
        self._process: int | None = None
        self._turn = threading.RLock()  # there is one queue, and one staging buffer
        # IREE's Vulkan allocator keeps what is freed and reuses little of it, so freeing idle
        # blocks to make room for other sizes would only make the process grow.
        self._pool = Pool(str(self), self._new_block, POOL_LIMIT, follows_peak=False)

    @abstractmethod
    def _create_hal_device(self) -> Any: ...

    def _make_current(self) -> None:
        """For drivers that keep a current device for each thread."""

    def _enter(self) -> None:
        """Called before each use of the driver. A device that is only listed is never started."""
        if self._process not in (None, os.getpid()):
            raise DeviceError(
                f"{self} cannot be used in a forked process. Keep the tensors that workers need "
                'on the host, or start them with "spawn".'
            )
        self._make_current()
        if self._process is None:
            with lock:
                if self._process is None:
                    self._start()

    def _start(self) -> None:
        before = spinners.threads()
        try:
            hal_device = self._create_hal_device()
        except (RuntimeError, ValueError, IndexError) as error:
            raise DeviceError(f"{self.name} cannot be used ({iree_vm.brief(error)})") from None
        self._spinners = spinners.Spinners(
            set() if self._is_hardware else spinners.threads() - before
        )
        self._driver = iree_vm.Driver(hal_device)
        self._staging = _Mapped(hal_device.allocator, _STAGING_BYTES)
        self._staged_parameters = _Mapped(hal_device.allocator, _PARAMETER_BYTES)
        self._parameters = self._allocate(_PARAMETER_BYTES)
        self._process = os.getpid()

    def _new_block(self, capacity: int) -> tuple[Any, int]:
        self._enter()
        return self._allocate(capacity), 0

    def _allocate(self, capacity: int) -> Any:
        rt = iree_vm.runtime()
        try:
            allocate = self._driver.device.allocator.allocate_buffer
            return allocate(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, capacity)
        except (RuntimeError, ValueError, IndexError) as error:
            if any(word in str(error) for word in ("RESOURCE_EXHAUSTED", "OUT_OF_", "too large")):
                raise MemoryError from error
            raise

    def _copy(self, source: Any, start: int, target: Any, offset: int, nbytes: int) -> None:
        self._enter()
        with uninterrupted, self._turn, self._spinners.needed():
            device = self._driver.device
            commands = iree_vm.runtime().HalCommandBuffer(device)
            commands.copy(source, target, start, offset, nbytes, end=True)
            done = device.create_semaphore(0)
            device.queue_execute(commands, [], [(done, 1)])
            done.wait(1)

    def _upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        self._enter()
        for start in range(0, nbytes, _STAGING_BYTES):
            count = min(_STAGING_BYTES, nbytes - start)
            with uninterrupted, self._turn:
                ctypes.memmove(self._staging.address, address + start, count)
                self._copy(self._staging.buffer, 0, buffer.block, offset + start, count)

    def _download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        self._enter()
        for start in range(0, nbytes, _STAGING_BYTES):
            count = min(_STAGING_BYTES, nbytes - start)
            with uninterrupted, self._turn:
                self._copy(buffer.block, offset + start, self._staging.buffer, 0, count)
                ctypes.memmove(address + start, self._staging.address, count)

    def _schedule(self, kernel: Kernel, geometry: Geometry, threads: int) -> list[int]:
        kept = (n for n, reduced in zip(geometry.sizes, kernel.reduced, strict=True) if not reduced)
        return [math.prod(kept) * geometry.parts]

    def _load(self, binary: bytes, kernel: Kernel) -> Launcher:
        self._enter()
        with uninterrupted, self._turn, self._spinners.needed():
            entry = self._driver.load(binary)
        block, bases = ParameterBlock(kernel), [0] * len(kernel.buffers)

        def start(words: Sequence[int], buffers: Sequence[Buffer], scalars: Any) -> None:
            self._enter()
            groups = -(-words[0] // GPU_WORKGROUP)
            integers = min(groups, GPU_GRID_WIDTH), -(-groups // GPU_GRID_WIDTH), block.size
            staged = self._staged_parameters
            bound = [staged.buffer, self._parameters, *(buffer.block for buffer in buffers)]
            inputs, outputs = iree_vm.arguments(integers, bound), iree_vm.arguments([], [])
            with self._turn, self._spinners.needed():
                block.write(staged.array, words, bases, scalars)
                entry.context.invoke(entry.function, inputs, outputs)

        return Launcher(start)
