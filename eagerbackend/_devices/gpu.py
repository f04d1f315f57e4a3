"""What the GPU drivers share. Device memory is never mapped: data goes through staging buffers."""

import atexit
import contextlib
import ctypes
import os
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.kernel import GPU_GRID_WIDTH, Geometry, Kernel
from eagerbackend._core.lock import lock
from eagerbackend._devices import gpu_tiling, iree_vm, spinners
from eagerbackend._devices.device import Device, Launcher, ParameterBlock
from eagerbackend._devices.pool import Buffer, Pool
from eagerbackend._devices.stream import MOST_WORK, STAGING_BYTES, Stream


class GpuDevice(Device):
    _is_host = False
    _largest_buffer = 2**31 - 1  # unless its kernels can be wide

    def __init__(self, kind: str, index: int, memory: int) -> None:
        super().__init__(kind, index)
        self._process: int | None = None
        self._turn = threading.RLock()
        # IREE's Vulkan allocator keeps what is freed and reuses little of it, so freeing idle
        # blocks to make room for other sizes would only make the process grow.
        self._pool = Pool(str(self), self._new_block, memory // 2, follows_peak=False)
        self._pool.freeing = self._current

    @abstractmethod
    def _create_hal_device(self) -> Any: ...

    def _current(self) -> contextlib.AbstractContextManager[Any]:
        """For drivers that keep a current device for each thread."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[Stream]:
        """Around each use of the driver. A device that is only listed is never started."""
        if self._process not in (None, os.getpid()):
            raise DeviceError(
                f"{self} cannot be used in a forked process. Keep the tensors that workers need "
                'on the host, or start them with "spawn".'
            )
        with uninterrupted, self._current():
            if self._process is None:
                with lock:
                    if self._process is None:
                        self._start()
            with self._turn, self._spinners.needed():
                yield self._stream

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
        self._stream = Stream(hal_device, self._allocate)
        self._process = os.getpid()
        atexit.register(self._wait)

    def _wait(self) -> None:
        if self._process == os.getpid():
            with self._in_use() as stream:
                stream.wait()

    def _new_block(self, capacity: int) -> tuple[Any, int]:
        with self._in_use() as stream:
            with contextlib.suppress(MemoryError):
                return self._allocate(capacity), 0
            stream.wait()  # its command buffers may hold blocks that are otherwise free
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

    def _upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        for start in range(0, nbytes, STAGING_BYTES):
            count = min(STAGING_BYTES, nbytes - start)
            with self._in_use() as stream:
                stream.upload(buffer.block, offset + start, address + start, count)

    def _download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        for start in range(0, nbytes, STAGING_BYTES):
            count = min(STAGING_BYTES, nbytes - start)
            with self._in_use() as stream:
                stream.download(buffer.block, offset + start, address + start, count)

    def _schedule(self, kernel: Kernel, geometry: Geometry, threads: int) -> list[int]:
        return gpu_tiling.schedule(kernel, geometry)

    def _load(self, binary: bytes, kernel: Kernel) -> Launcher:
        with self._in_use():
            entry = self._driver.load(binary)
        block, bases = ParameterBlock(kernel), [0] * len(kernel.buffers)
        memory_type = ctypes.c_char * block.size

        def start(words: Sequence[int], buffers: Sequence[Buffer], scalars: Any) -> None:
            """A long launch is cut into several, by its workgroups."""
            _, total, work, *rest = words
            most, blocks = max(MOST_WORK // work, 1), [buffer.block for buffer in buffers]
            for first in range(0, total, most):
                count, memory = min(most, total - first), memory_type()
                block.write(memory, [first, first + count, 0, *rest], bases, scalars)
                grid = min(count, GPU_GRID_WIDTH), -(-count // GPU_GRID_WIDTH)
                with self._in_use() as stream:
                    stream.launch(entry, grid, memory, blocks, count * work)

        return Launcher(start)
