"""Device buffers, and the pool that keeps freed ones for reuse."""

import functools
from collections.abc import Callable
from typing import Any

import torch


class Buffer:
    """`block` is what owns the memory: it goes back to the pool when the buffer dies."""

    __slots__ = ("_capacity", "_pool", "address", "block")

    def __init__(self, pool: "Pool", block: Any, address: int, capacity: int) -> None:
        self._pool = pool
        self.block = block
        self.address = address
        self._capacity = capacity

    def __del__(self) -> None:
        self._pool.release(self.block, self.address, self._capacity)


class AdoptedBuffer(Buffer):
    """Host memory that torch allocated: counted as ours, but freed rather than kept."""

    __slots__ = ()

    def __init__(self, pool: "Pool", block: Any, address: int, capacity: int) -> None:
        self._pool, self.block, self.address, self._capacity = pool, block, address, capacity
        pool.account(capacity)

    def __del__(self) -> None:
        self._pool.allocated -= self._capacity


class BorrowedBuffer(Buffer):
    """Someone else's host memory, for the length of one op."""

    __slots__ = ()

    def __del__(self) -> None:
        pass


@functools.lru_cache(maxsize=1024)
def size_class(nbytes: int) -> int:
    """The next of eight sizes an octave, so that nearby sizes share blocks."""
    step = 1 << max((nbytes - 1).bit_length() - 4, 6)
    return max(-(-nbytes // step), 1) * step


class Pool:
    """Reuse matters: touching fresh pages costs more than most kernels do.

    `release` runs from finalizers at any moment, so it only makes single, atomic list operations.
    """

    __slots__ = (
        "_follows_peak", "_free", "_name", "_new_block", "allocated", "cached", "limit", "peak",
    )  # fmt: skip

    def __init__(
        self,
        name: str,
        new_block: Callable[[int], tuple[Any, int]],
        limit: int,
        *,
        follows_peak: bool = True,
    ) -> None:
        self._follows_peak = follows_peak
        self._name = name
        self._new_block = new_block
        self._free: dict[int, list[tuple[Any, int]]] = {}
        self.limit = limit
        self.allocated = 0
        self.peak = 0
        self.cached = 0

    def allocate(self, nbytes: int) -> Buffer:
        capacity = size_class(nbytes)
        free = self._free.get(capacity)
        if free:
            block, address = free.pop()
            self.cached -= capacity
        else:
            block, address = self._grow(capacity)
        self.account(capacity)
        return Buffer(self, block, address, capacity)

    def account(self, nbytes: int) -> None:
        self.allocated += nbytes
        if self.allocated > self.peak:
            self.peak = self.allocated

    def _grow(self, capacity: int) -> tuple[Any, int]:
        if self._follows_peak:
            # Idle blocks of other sizes must not push the footprint far past the most ever in use.
            peak = max(self.peak, self.allocated + capacity)
            self.trim(peak + peak // 4 + (16 << 20) - self.allocated - capacity)
        try:
            return self._new_block(capacity)
        except MemoryError:
            self.trim(0)
        try:
            return self._new_block(capacity)
        except MemoryError:
            raise torch.OutOfMemoryError(
                f"{self._name} is out of memory: tried to allocate {capacity:,} bytes, "
                f"with {self.allocated:,} in use"
            ) from None

    def release(self, block: Any, address: int, capacity: int) -> None:
        self.allocated -= capacity
        if self.cached + capacity <= self.limit:
            self.cached += capacity
            self._free.setdefault(capacity, []).append((block, address))

    def trim(self, keep: int) -> None:
        for capacity, free in list(self._free.items()):
            while free and self.cached > keep:
                free.pop()
                self.cached -= capacity
