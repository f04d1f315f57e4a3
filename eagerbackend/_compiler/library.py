"""Finds the binary of a kernel: in memory, on disk, or by compiling it."""

import os
import time
from collections import OrderedDict
from concurrent.futures import Future

from eagerbackend._compiler import disk_cache, workers
from eagerbackend._core import options
from eagerbackend._core.kernel import Kernel, Target
from eagerbackend._core.stats import counters, log

_MOST_BINARIES = 2048

# Failures stay here too, so that a kernel that does not compile is tried once.
_binaries: OrderedDict[tuple[Kernel, Target], Future[bytes]] = OrderedDict()


def request(kernel: Kernel, target: Target, label: str) -> Future[bytes]:
    """The kernel's binary, or `workers.CompileError`, as soon as either is known."""
    future = _binaries.get((kernel, target))
    if future is None:
        future = _binaries[kernel, target] = _find_or_compile(kernel, target, label)
        if len(_binaries) > _MOST_BINARIES:
            _binaries.popitem(last=False)
    _binaries.move_to_end((kernel, target))
    return future


def _find_or_compile(kernel: Kernel, target: Target, label: str) -> Future[bytes]:
    folder, key = options.current.cache_dir, disk_cache.key_of(kernel, target)
    result: Future[bytes] = Future()
    if (binary := disk_cache.read(folder, key)) is not None:
        result.set_result(binary)
        return result

    def finish(compiled: Future[bytes]) -> None:
        counters.compile_seconds += time.perf_counter() - started
        if (error := compiled.exception()) is not None:
            result.set_exception(error)
            return
        try:
            disk_cache.write(folder, key, compiled.result())
        finally:
            result.set_result(compiled.result())

    log.info("compiling %s for %s", label, target.backend)
    counters.compiles += 1
    started = time.perf_counter()
    workers.submit("compile", kernel, target).add_done_callback(finish)
    return result


def _forget_unfinished() -> None:
    """A forked child has none of the threads that would finish them."""
    for key in [key for key, future in _binaries.items() if not future.done()]:
        del _binaries[key]


os.register_at_fork(after_in_child=_forget_unfinished)
