"""Devices whose buffers are host memory, which torch's own kernels can use without a copy."""

import contextlib
import ctypes
import itertools
import math
import mmap
import operator
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from eagerbackend._core.kernel import DYNAMIC, TRANSPOSE_TILE, Geometry, Kernel, cost_of
from eagerbackend._devices.device import Device, DirectLaunch, Launcher, ParameterBlock
from eagerbackend._devices.pool import Buffer, Pool

_HUGE_PAGE = 2 << 20
_PHYSICAL_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_address = operator.attrgetter("address")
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


class Starter(NamedTuple):
    """A call that runs a launch; and if a plain C call would do as well, its `DirectLaunch`."""

    start: Callable[[], object]
    function: int = 0
    is_threaded: bool = False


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

    def _launcher(self, executable: Any, kernel: Kernel, geometry: Geometry) -> Launcher:
        tiling, groups = _tiling(kernel, geometry)
        block = ParameterBlock(kernel, geometry, [*tiling, groups])
        memory = ctypes.create_string_buffer(block.size)
        start, function, is_threaded = self._starter(executable, memory, groups, geometry)

        def launch(buffers: Sequence[Buffer], offsets: Sequence[int], scalars: Any) -> None:
            block.write(memory, map(operator.add, map(_address, buffers), offsets), scalars)
            start()

        return Launcher(
            launch, DirectLaunch(function, is_threaded, block.fixed_words) if function else None
        )

    @abstractmethod
    def _starter(
        self, executable: Any, parameters: Any, groups: int, geometry: Geometry
    ) -> Starter:
        """How to run `groups` shares of a kernel on a ctypes array, its parameter block."""


_THREADED_WORK = 1 << 18
_TILE_ELEMENTS = 1 << 14


def _tiling(kernel: Kernel, geometry: Geometry) -> tuple[list[int], int]:
    """The first schedule words of `CpuLoopNest`, and the number of groups that share the tiles."""
    kept = [n for n, reduced in zip(geometry.sizes, kernel.reduced, strict=True) if not reduced]
    *outer, rows, columns = [1, 1, *kept]
    points = math.prod(geometry.sizes)
    per_tile = max(_TILE_ELEMENTS * math.prod(kept) * geometry.parts // points, 1)
    if any(access.is_transposed for access in kernel.accesses):
        width, per_tile = TRANSPOSE_TILE, TRANSPOSE_TILE**2
    elif kernel.reduced[-1]:
        width = min(columns, per_tile)
    elif rows > 1 and any(access.strides[-1] == DYNAMIC for access in kernel.accesses):
        width = 64  # square enough that a transposed operand uses each cache line it fetches
    else:
        width = min(columns, max(per_tile // 64, 4) * 64)
    height = max(per_tile // width, 1)
    tiles = geometry.parts * math.prod(outer) * -(-rows // height) * -(-columns // width)
    threads = torch.get_num_threads()
    cost = 2 * len(kernel.stores) + sum(map(cost_of, kernel.nodes))
    threaded = threads > 1 and points * cost >= _THREADED_WORK
    per_group = -(-tiles // (4 * threads)) if threaded else tiles
    return [height, width, per_group, tiles], -(-tiles // per_group)
