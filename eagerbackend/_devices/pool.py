"""Device buffers, and the pool that keeps freed ones for reuse."""

import functools
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from eagerbackend._core.lock import lock


class Buffer:
    """`block` is what owns the memory."""

    __slots__ = ("__weakref__", "address", "block")

    def __init__(self, block: Any, address: int) -> None:
        self.block, self.address = block, address


class _Lease(weakref.ref[Buffer]):
    """Tells the pool of a buffer's end. A `__del__` would swallow a Ctrl-C that fell into it."""

    __slots__ = ("capacity", "reusable")
    capacity: int
    reusable: tuple[Any, int] | None


class Usage(NamedTuple):
    allocated: int
    peak: int
    cached: int


@functools.lru_cache(maxsize=1024)
def size_class(nbytes: int) -> int:
    """The next of eight sizes an octave, so that nearby sizes share blocks."""
    step = 1 << max((nbytes - 1).bit_length() - 4, 6)
    return max(-(-nbytes // step), 1) * step


def largest_within(capacity: int) -> int:
    """The most bytes whose size class is no larger."""
    step = 1 << max(capacity.bit_length() - 4, 6)
    return capacity // step * step


class Pool:
    """Reuse matters: touching fresh pages costs more than most kernels do.

    It keeps idle blocks up to `limit`. With `most_held`, it keeps only so many bytes of those that
    it handed out last, and any other is freed with its buffer.
    """

    def __init__(
        self,
        name: str,
        new_block: Callable[[int], tuple[Any, int]],
        limit: int,
        most_held: Callable[[], int] | None = None,
    ) -> None:
        self.limit = limit
        self.arena: Any = None  # the C++ module's allocator, which takes over from this one
        self.free_block: Callable[[int], None] | None = None  # by address, if nothing owns it
        self._name, self._new_block, self._most_held = name, new_block, most_held
        self._free: dict[int, list[_Lease]] = {}
        self._leases: set[_Lease] = set()
        self._ended: list[_Lease] = []
        self._held = OrderedDict[_Lease, None]()  # those that are reusable, oldest first
        self._allocated = self._peak = self._cached = self._held_bytes = 0

    def allocate(self, nbytes: int) -> Any:
        with lock:
            self._collect()
            try:
                return self.arena.allocate(nbytes) if self.arena else self._reuse_or_grow(nbytes)
            except (MemoryError, OverflowError):
                raise torch.OutOfMemoryError(
                    f"{self._name} is out of memory: tried to allocate {nbytes:,} bytes, "
                    f"with {self.usage().allocated:,} in use"
                ) from None

    def adopt(self, storage: Any) -> Any:
        """A buffer for host memory that torch allocated: counted as ours, but not kept."""
        with lock:
            self._collect()
            buffer = Buffer(storage, storage.data_ptr())
            if self.arena:
                return self.arena.adopt(buffer, storage.nbytes())
            return self._leased(buffer, storage.nbytes(), None)

    def usage(self) -> Usage:
        with lock:
            self._collect()
            allocated, peak, cached = self.arena.usage() if self.arena else (0, 0, 0)
            return Usage(
                self._allocated + allocated,
                max(self._peak, self._allocated + peak),
                self._cached + cached,
            )

    def reset_peak(self) -> None:
        with lock:
            self._collect()
            self._peak = self._allocated
            if self.arena:
                self.arena.reset_peak()

    def free_idle(self) -> None:
        with lock:
            self._collect()
            self._trim()
            if self.arena:
                self.arena.free_idle()

    def _reuse_or_grow(self, nbytes: int) -> Buffer:
        capacity = size_class(nbytes)
        if free := self._free.get(capacity):
            memory = self._let_go(free.pop())
            self._cached -= capacity
        else:
            memory = self._grow(capacity)
        buffer = self._leased(Buffer(*memory), capacity, memory)
        most = self._most_held() if self._most_held else math.inf
        while self._held_bytes > most:
            self._let_go(oldest := next(iter(self._held)))
            if oldest not in self._leases:
                self._free[oldest.capacity].remove(oldest)
                self._cached -= oldest.capacity
        return buffer

    def _leased(self, buffer: Buffer, capacity: int, reusable: tuple[Any, int] | None) -> Buffer:
        lease = _Lease(buffer, self._ended.append)
        lease.capacity, lease.reusable = capacity, reusable
        self._leases.add(lease)
        if reusable:
            self._held[lease] = None
            self._held_bytes += capacity
        self._allocated += capacity
        self._peak = max(self._peak, self._allocated)
        return buffer

    def _let_go(self, lease: _Lease) -> tuple[Any, int]:
        memory, lease.reusable = lease.reusable, None
        assert memory is not None
        del self._held[lease]
        self._held_bytes -= lease.capacity
        return memory

    def _collect(self) -> None:
        if self.arena:
            self._trim()
        while self._ended:
            self._leases.remove(lease := self._ended.pop())
            self._allocated -= lease.capacity
            if lease.reusable and not self.arena and self._cached + lease.capacity <= self.limit:
                self._cached += lease.capacity
                self._free.setdefault(lease.capacity, []).append(lease)
            elif lease.reusable:
                self._discard(lease)

    def _grow(self, capacity: int) -> tuple[Any, int]:
        """Idle blocks make room only when they must: CUDA waits for the GPU to free memory."""
        try:
            return self._new_block(capacity)
        except MemoryError:
            self._trim()
        return self._new_block(capacity)

    def _trim(self) -> None:
        for capacity, free in self._free.items():
            while free:
                self._cached -= capacity
                self._discard(free.pop())

    def _discard(self, lease: _Lease) -> None:
        _, address = self._let_go(lease)
        if self.free_block is not None:
            self.free_block(address)
