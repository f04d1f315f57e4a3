"""What the GPU drivers share. Device memory is never mapped: data goes through staging buffers."""

import contextlib
import os
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.exiting import at_last
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.kernel import Kernel
from eagerbackend._core.lock import lock
from eagerbackend._devices.device import Buffer, Device

STAGING_BYTES = 8 << 20


class Stream(Protocol):
    """A GPU's work, in order. The host runs ahead, and a read waits. Callers take turns.

    No kernel overlaps another, so a buffer can be reused as soon as its last use is queued.
    """

    def upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        """Of at most `STAGING_BYTES`, as a download is."""

    def download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None: ...

    def load(self, binary: bytes) -> Any:
        """The `entry` of a kernel."""

    def launch(
        self, entry: Any, grid: tuple[int, int], block: Any, buffers: Sequence[Buffer], work: int
    ) -> None:
        """`block` is a ctypes array of the parameters."""

    def wait(self) -> None: ...


class GpuDevice(Device):
    def __init__(self, kind: str, index: int, memory: int) -> None:
        super().__init__(kind, index, self.target)
        self._process: int | None = None
        self._turn = threading.RLock()
        self._capacity = memory - memory // 16  # the driver and a display take some

    @abstractmethod
    def _start(self) -> Stream: ...

    @abstractmethod
    def _new_block(self, capacity: int) -> tuple[Any, int]: ...

    @abstractmethod
    def _free_block(self, address: int) -> None:
        """A forked child, or a GPU that has failed, has nothing left to free."""

    @abstractmethod
    def _active(self) -> contextlib.AbstractContextManager[Any]:
        """What the driver needs around each use."""

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[Any]:
        """Gives the stream. A device that is only listed is never started."""
        if self._process not in (None, os.getpid()):
            raise DeviceError(
                f"{self} cannot be used in a forked process. Keep the tensors that workers need "
                'on the host, or start them with "spawn".'
            )
        with uninterrupted:
            if self._process is None:
                with lock:
                    if self._process is None:
                        self._stream, self._process = self._start(), os.getpid()
                        at_last(self.wait)
            with self._turn, self._active():
                yield self._stream

    def wait(self) -> None:
        if self._process == os.getpid():
            with self._in_use() as stream:
                stream.wait()

    def has_room(self, nbytes: int) -> bool:
        """By our own use alone, so that other programs cannot change which kernels run."""
        return self._pool.usage().allocated + nbytes <= self._capacity

    def upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        for start in range(0, nbytes, STAGING_BYTES):
            count = min(STAGING_BYTES, nbytes - start)
            with self._in_use() as stream:
                stream.upload(buffer, offset + start, address + start, count)

    def download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        for start in range(0, nbytes, STAGING_BYTES):
            count = min(STAGING_BYTES, nbytes - start)
            with self._in_use() as stream:
                stream.download(buffer, offset + start, address + start, count)

    def load(self, binary: bytes, kernel: Kernel) -> Any:
        raise DeviceError("the stream is not in the runtime yet")
