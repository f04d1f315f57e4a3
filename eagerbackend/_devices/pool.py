"""Device buffers, and the pool that keeps freed ones for reuse."""

import functools
import weakref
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
    """Reuse matters: touching fresh pages costs more than most kernels do."""

    def __init__(
        self,
        name: str,
        new_block: Callable[[int], tuple[Any, int]],
        limit: int,
        *,
        follows_peak: bool = True,
    ) -> None:
        self.limit = limit
        self.arena: Any = None  # the C++ module's allocator, which takes over from this one
        self.free_block: Callable[[int], None] | None = None  # by address, if nothing owns it
        self._name, self._new_block, self._follows_peak = name, new_block, follows_peak
        self._free: dict[int, list[tuple[Any, int]]] = {}
        self._leases: set[_Lease] = set()
        self._ended: list[_Lease] = []
        self._allocated = self._peak = self._cached = 0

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
            self._trim(0)
            if self.arena:
                self.arena.free_idle()

    def _reuse_or_grow(self, nbytes: int) -> Buffer:
        capacity = size_class(nbytes)
        if free := self._free.get(capacity):
            memory = free.pop()
            self._cached -= capacity
        else:
            memory = self._grow(capacity)
        return self._leased(Buffer(*memory), capacity, memory)

    def _leased(self, buffer: Buffer, capacity: int, reusable: tuple[Any, int] | None) -> Buffer:
        lease = _Lease(buffer, self._ended.append)
        lease.capacity, lease.reusable = capacity, reusable
        self._leases.add(lease)
        self._allocated += capacity
        self._peak = max(self._peak, self._allocated)
        return buffer

    def _collect(self) -> None:
        if self.arena:
            self._trim(0)
        while self._ended:
            self._leases.remove(lease := self._ended.pop())
            self._allocated -= lease.capacity
            if lease.reusable and not self.arena and self._cached + lease.capacity <= self.limit:
                self._cached += lease.capacity
                self._free.setdefault(lease.capacity, []).append(lease.reusable)
            elif lease.reusable:
                self._discard(lease.reusable[1])

    def _grow(self, capacity: int) -> tuple[Any, int]:
        if self._follows_peak:
            # Idle blocks of other sizes must not push the footprint far past the most ever in use.
            peak = max(self._peak, self._allocated + capacity)
            self._trim(peak + peak // 4 + (16 << 20) - self._allocated - capacity)
        try:
            return self._new_block(capacity)
        except MemoryError:
            self._trim(0)
        return self._new_block(capacity)

    def _trim(self, keep: int) -> None:
        for capacity, free in self._free.items():
            while free and self._cached > keep:
                self._cached -= capacity
                self._discard(free.pop()[1])

    def _discard(self, address: int) -> None:
        if self.free_block is not None:
            self.free_block(address)
