"""Devices whose buffers are host memory, which torch's own kernels can use without a copy."""

import contextlib
import ctypes
import itertools
import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagerbackend._core.kernel import Geometry, Kernel
from eagerbackend._devices import tiling
from eagerbackend._devices.device import Device, Launcher, ParameterBlock
from eagerbackend._devices.pool import Buffer, Pool

_HUGE_PAGE = 2 << 20
_PHYSICAL_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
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
        return tiling.schedule(kernel, geometry, threads)
