"""Cuts blocks from large chunks by best fit, and joins them again when they are freed.

IREE's Vulkan allocator does that itself up to 64 MiB, but reuses little of what is freed, and gives
none of it back. A larger allocation goes straight to the driver, so every chunk is larger.
"""

import bisect
import itertools
from collections.abc import Callable
from typing import Any

_LEAST_CHUNK = 65 << 20
_ALIGNMENT = 256  # of a binding, on any device
_PITCH = 1 << 40  # between the made-up addresses of chunks


class Chunks:
    """A chunk is let go as soon as all of it is free."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate = allocate
        self._chunks: dict[int, tuple[Any, int]] = {}  # by number, with their sizes
        self._taken: dict[int, int] = {}  # sizes, by address
        self._free: list[tuple[int, int]] = []  # sizes and addresses, in order
        self._end_of: dict[int, int] = {}  # of each free stretch, by its start
        self._start_of: dict[int, int] = {}

    def take(self, nbytes: int) -> tuple[Any, int, int]:
        """A chunk, an offset into it, and the address by which that block is given back."""
        size = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        if not self._free or self._free[-1][0] < size:
            self._grow(size)
        _, start = self._free[bisect.bisect_left(self._free, (size, 0))]
        end = self._remove(start)
        if start + size < end:
            self._add(start + size, end)
        self._taken[start] = size
        number, offset = divmod(start, _PITCH)
        return self._chunks[number][0], offset, start

    def give_back(self, start: int) -> None:
        end = start + self._taken.pop(start)
        if end in self._end_of:
            end = self._remove(end)
        if start in self._start_of:
            self._remove(start := self._start_of[start])
        if end - start == self._chunks[start // _PITCH][1]:
            del self._chunks[start // _PITCH]
        else:
            self._add(start, end)

    def _grow(self, size: int) -> None:
        """Blocks of one size come in numbers, so a chunk is a whole number of them."""
        size *= -(-_LEAST_CHUNK // size)
        number = next(n for n in itertools.count() if n not in self._chunks)
        self._chunks[number] = self._allocate(size), size
        self._add(number * _PITCH, number * _PITCH + size)

    def _add(self, start: int, end: int) -> None:
        bisect.insort(self._free, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._free[bisect.bisect_left(self._free, (end - start, start))]
        return end
