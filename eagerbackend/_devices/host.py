"""Devices whose buffers are host memory, which torch's own kernels can use without a copy."""

import contextlib
import ctypes
import itertools
import mmap
import os
import resource
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagerbackend._core.kernel import TILE_BYTES, Kernel
from eagerbackend._devices import openmp
from eagerbackend._devices.device import Device, Launcher, ParameterBlock
from eagerbackend._devices.pool import Buffer, Pool

# Idle memory up to this much is kept, whatever else the process needs.
KEPT_BYTES = 144 << 20
SHARE_OF_A_LIMIT = 64
_HUGE_PAGE = 2 << 20
_PHYSICAL_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_GROUPS_WORD = 4
_colours = itertools.cycle(range(0, 16 * 4352, 4352))


def _address_of(region: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(region))


def _new_block(capacity: int) -> tuple[Any, int]:
    try:
        if capacity < _HUGE_PAGE:
            storage = torch.UntypedStorage(capacity, device="cpu")
            return storage, storage.data_ptr()
        # Equally aligned operands would all compete for the same cache sets.
        colour = next(_colours)
        region = mmap.mmap(-1, colour + capacity, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError, RuntimeError) as error:
        raise MemoryError from error
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return region, _address_of(region) + colour


def _most_held() -> int:
    """Python hears late of a buffer's end, so what the pool may keep is settled beforehand. Under
    a limit on the address space, a failure comes before anyone could be asked to make room."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    shares = [limit // SHARE_OF_A_LIMIT for limit in limits if limit != resource.RLIM_INFINITY]
    return min([KEPT_BYTES, *shares])


class _Tiles(threading.local):
    """Scratch memory for the threads that run this thread's launches."""

    threads = address = 0

    def reserve(self) -> None:
        if (threads := openmp.thread_count()) > self.threads:
            self._region = mmap.mmap(-1, threads * TILE_BYTES, flags=mmap.MAP_PRIVATE)
            self.threads, self.address = threads, _address_of(self._region)


_tiles = _Tiles()


def launcher(kernel: Kernel, run: Callable[[Any, int], None], function: int = 0) -> Launcher:
    """`run` takes a ctypes array of words, the parameter block, and the number of groups."""
    block = ParameterBlock(kernel)
    memory_type = ctypes.c_uint64 * (kernel.words + 1)

    def start(words: Sequence[int], buffers: Sequence[Buffer], scalars: Sequence[Any]) -> None:
        memory = memory_type()
        block.write(memory, words, [buffer.address for buffer in buffers], scalars)
        memory[-1] = _tiles.address
        run(memory, words[_GROUPS_WORD])

    return Launcher(start, function)


class HostDevice(Device):
    name = "host processor"

    def __init__(self, kind: str, index: int) -> None:
        super().__init__(kind, index)
        self._pool = Pool(str(self), _new_block, min(_PHYSICAL_MEMORY // 8, 4 << 30), _most_held)

    def has_room(self, nbytes: int) -> bool:
        """The system refuses a mapping that passes a limit of the process, or its own memory."""
        try:
            mmap.mmap(-1, nbytes + 1, flags=mmap.MAP_PRIVATE).close()
        except (OSError, OverflowError):
            return False
        return True

    def _prepare_launches(self) -> None:
        try:
            _tiles.reserve()
        except OSError:
            raise torch.OutOfMemoryError(f"{self} has no memory for a thread's tiles") from None

    def upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        ctypes.memmove(buffer.address + offset, address, nbytes)

    def download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        ctypes.memmove(address, buffer.address + offset, nbytes)
