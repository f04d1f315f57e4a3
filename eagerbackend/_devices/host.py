"""Devices whose buffers are host memory, which torch's own kernels can use without a copy."""

import contextlib
import ctypes
import itertools
import math
import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagerbackend._core.kernel import DYNAMIC, TRANSPOSE_TILE, Geometry, Kernel, cost_of
from eagerbackend._core.sizes import larger, smaller
from eagerbackend._devices.device import Device, Launcher, ParameterBlock
from eagerbackend._devices.pool import Buffer, Pool

_HUGE_PAGE = 2 << 20
_PHYSICAL_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_THREADED_WORK = 1 << 18
_TILE_ELEMENTS = 1 << 14
_GROUPS_WORD = 4
_colours = itertools.cycle(range(0, 16 * 4352, 4352))


def _new_block(capacity: int) -> tuple[Any, int]:
    try:
        if capacity < _HUGE_PAGE:
            storage = torch.UntypedStorage(capacity, device="cpu")
            return storage, storage.data_ptr()
        region = mmap.mmap(-1, capacity + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError, RuntimeError) as error:
        raise MemoryError from error
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(region))
    # Equally aligned operands would all compete for the same cache sets.
    return region, start + -start % _HUGE_PAGE + next(_colours)


def launcher(kernel: Kernel, run: Callable[[Any, int], None], function: int = 0) -> Launcher:
    """`run` takes a ctypes array, the parameter block, and the number of groups."""
    block = ParameterBlock(kernel)
    memory_type = ctypes.c_char * block.size

    def start(words: Sequence[int], buffers: Sequence[Buffer], scalars: Sequence[Any]) -> None:
        memory = memory_type()
        block.write(memory, words, [buffer.address for buffer in buffers], scalars)
        run(memory, words[_GROUPS_WORD])

    return Launcher(start, function)


class HostDevice(Device):
    _is_host = True
    _most_buffers = 48
    name = "host processor"

    def __init__(self, kind: str, index: int) -> None:
        super().__init__(kind, index)
        self._pool = Pool(str(self), _new_block, min(_PHYSICAL_MEMORY // 8, 4 << 30))

    def _upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        ctypes.memmove(buffer.address + offset, address, nbytes)

    def _download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        ctypes.memmove(address, buffer.address + offset, nbytes)

    def _schedule(self, kernel: Kernel, geometry: Geometry, threads: int) -> list[int]:
        """Those of `CpuLoopNest`, and the number of groups that share the tiles."""
        kept = [n for n, reduced in zip(geometry.sizes, kernel.reduced, strict=True) if not reduced]
        *outer, rows, columns = [1, 1, *kept]
        points = math.prod(geometry.sizes)
        per_tile = larger(_TILE_ELEMENTS * math.prod(kept) * geometry.parts // points, 1)
        if any(access.is_transposed for access in kernel.accesses):
            width, per_tile = TRANSPOSE_TILE, TRANSPOSE_TILE**2
        elif kernel.reduced[-1]:
            width = smaller(columns, per_tile)
        elif any(access.strides[-1] == DYNAMIC for access in kernel.accesses) and rows > 1:
            width = 64  # square enough that a transposed operand uses each cache line it fetches
        else:
            width = smaller(columns, larger(per_tile // 64, 4) * 64)
        height = larger(per_tile // width, 1)
        tiles = geometry.parts * math.prod(outer) * _shares(rows, height) * _shares(columns, width)
        cost = 2 * len(kernel.stores) + sum(map(cost_of, kernel.nodes))
        is_threaded = smaller(smaller(points * cost // _THREADED_WORK, threads - 1), 1)
        per_group = _shares(tiles, larger(4 * threads * is_threaded, 1))
        return [height, width, per_group, tiles, _shares(tiles, per_group)]


def _shares(total: int, each: int) -> int:
    return (total + each - 1) // each
