"""Finds the binary of a kernel: in memory, on disk, or by compiling it."""

import functools
import os
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path

from eagerbackend._compiler import disk_cache, notices, workers
from eagerbackend._core import options
from eagerbackend._core.caller import users_frame
from eagerbackend._core.kernel import Kernel
from eagerbackend._core.stats import counters
from eagerbackend._core.target import Target

_MOST_BINARIES = 1024

# Failures stay here too, so that a kernel that does not compile is tried once.
_binaries: OrderedDict[tuple[Kernel, Target], Future[bytes]] = OrderedDict()
_unused: weakref.WeakSet[Future[bytes]] = weakref.WeakSet()
_compiling: dict[Future[bytes], tuple[workers.Job, Path, str]] = {}  # with its place in the cache


@functools.cache
def start_early(folder: Path, target: Target) -> None:
    """With an empty cache the compilers will be needed, so they load while a script sets up."""
    if not (options.current.bundle or disk_cache.has_entries(folder) or _why_no_compiler(target)):
        workers.submit([], spare=2)


def request(labels: Mapping[Kernel, str], target: Target) -> dict[Kernel, Future[bytes]]:
    """Each kernel's binary, or `workers.CompileError`, as soon as either is known."""
    found = {k: _from_bundle(k, target) or _binaries.pop((k, target), None) for k in labels}
    futures = {kernel: future or Future() for kernel, future in found.items()}
    folder, missing = options.current.cache_dir, []
    for kernel in (kernel for kernel in labels if found[kernel] is None):
        key = disk_cache.key_of(kernel, target)
        if (binary := disk_cache.read(folder, key)) is not None:
            futures[kernel].set_result(binary)
        elif absence := _why_no_compiler(target):
            futures[kernel].set_exception(workers.CompileError(absence))
        else:
            notices.log_cause(kernel, labels[kernel], target)
            missing.append(job := workers.Job("compile", kernel, target))
            _compiling[futures[kernel]] = job, folder, key
            job.add_done_callback(functools.partial(_finish, futures[kernel]))
            _unused.add(futures[kernel])
    if missing:
        disk_cache.create(folder)
    counters.compiles += len(missing)
    workers.submit(missing)
    _binaries.update({(kernel, target): future for kernel, future in futures.items()})
    while len(_binaries) > _MOST_BINARIES:
        _binaries.popitem(last=False)
    if missing:
        notices.watch_for_loops()
    _warn_if_not_bundled(labels, target)  # last, as a warning can be an error
    return futures


def _warn_if_not_bundled(kernels: Iterable[Kernel], target: Target) -> None:
    """Even if the cache has them: it will not on the machine that the bundle is meant for."""
    bundle = options.current.bundle
    if bundle is None or bundle.has_warned or not bundle.fits(target):
        return
    if all(bundle.find(kernel) for kernel in kernels):
        return
    bundle.has_warned = True
    outcome = "run on native torch" if _why_no_compiler(target) else "are compiled"
    message = (
        f"{bundle} lacks a kernel that this program needs, probably because the program or "
        f"eagerbackend has changed since it was recorded. Such ops {outcome}, unless the kernel "
        f"cache has them. Record it again with `{bundle.command}`"
    )
    frame = users_frame()
    place = (frame.f_code.co_filename, frame.f_lineno) if frame else (str(bundle.path), 0)
    warnings.warn_explicit(message, RuntimeWarning, *place)


def _from_bundle(kernel: Kernel, target: Target) -> Future[bytes] | None:
    bundle = options.current.bundle
    binary = bundle.find(kernel) if bundle and bundle.fits(target) else None
    if binary is None:
        return None
    future: Future[bytes] = Future()
    future.set_result(binary)
    return future


def _why_no_compiler(target: Target) -> str | None:
    needed = ["torch-mlir"] + ["iree-base-compiler"] * (target.backend != "refbackend")
    missing = [name for name in needed if disk_cache.installed_version(name) is None]
    if not missing:
        return None
    bundle = options.current.bundle
    return f"its kernel is not in {bundle or 'the cache'}, and {missing[0]} is not installed"


def was_just_compiled(binary: Future[bytes]) -> bool:
    """True the first time that it is asked of a binary that no cache had."""
    fresh = binary in _unused
    _unused.discard(binary)
    return fresh


def backlog() -> int:
    return len(_compiling)


def hurry(binary: Future[bytes], heat: float) -> None:
    """The hottest of those that are still to be compiled go first."""
    if entry := _compiling.get(binary):
        entry[0].heat = max(entry[0].heat, heat)


def _finish(result: Future[bytes], compiled: Future[bytes]) -> None:
    _, folder, key = _compiling.pop(result)
    if (error := compiled.exception()) is not None:
        result.set_exception(error)
        if str(error).startswith(workers.CANNOT_RUN):  # the user can mend that
            warnings.warn(f"{error}, so new ops run on native torch", RuntimeWarning, stacklevel=1)
        return
    try:
        disk_cache.write(folder, key, compiled.result())
    finally:
        result.set_result(compiled.result())


def _forget_unfinished() -> None:
    """A forked child has none of the threads that would finish them."""
    for key in [key for key, future in _binaries.items() if not future.done()]:
        del _binaries[key]
    _compiling.clear()


os.register_at_fork(after_in_child=_forget_unfinished)
