"""Finds the binary of a kernel: in memory, on disk, or by compiling it."""

import contextlib
import functools
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

from eagerbackend._compiler import disk_cache, notices, workers
from eagerbackend._core import options, system
from eagerbackend._core.bundle import Bundle
from eagerbackend._core.caller import users_frame
from eagerbackend._core.kernel import Kernel
from eagerbackend._core.stats import counters
from eagerbackend._core.target import Target

_MOST_BINARIES = 1024


class Binary(workers.Job):
    """A kernel's code, or `workers.CompileError`, as soon as either is known."""

    place: tuple[Path, str] | None = None  # in the cache, if it has to be compiled
    is_new = False  # it had to be, and has not been loaded yet

    def set_result(self, result: bytes) -> None:
        """It is saved first, since the program may end as soon as it has it."""
        with contextlib.suppress(Exception):  # a warning can be an error
            if self.place:
                disk_cache.write(*self.place, result)
        super().set_result(result)


# Failures stay here too, so that a kernel that does not compile is tried once.
_binaries: dict[tuple[Kernel, Target], Binary] = {}


@functools.cache
def start_early(folder: Path, target: Target) -> None:
    """With an empty cache the compilers will be needed, so they load while a script sets up."""
    if not (options.current.bundle or disk_cache.has_entries(folder) or _why_no_compiler(target)):
        workers.submit([], spare=2)


def request(labels: Mapping[Kernel, str], target: Target) -> dict[Kernel, Binary]:
    bundle = options.current.bundle
    bundle = bundle if bundle and bundle.fits(target) else None
    found, unbundled, missing = {}, {}, []
    for kernel, label in labels.items():
        if bundle and (code := bundle.find(kernel)):
            found[kernel] = Binary("compile", kernel, target)
            found[kernel].set_result(code)
            continue
        if (binary := _binaries.pop((kernel, target), None)) is None:
            binary = _from_disk(kernel, label, target)
            missing += [binary] * binary.is_new
        found[kernel] = unbundled[kernel, target] = binary
    if missing:
        disk_cache.create(options.current.cache_dir)
    counters.compiles += len(missing)
    workers.submit(missing)
    _binaries.update(unbundled)
    while len(_binaries) > _MOST_BINARIES:
        del _binaries[next(iter(_binaries))]
    if missing:
        notices.watch_for_loops()
    if bundle and unbundled and not bundle.has_warned:
        _warn_of_gap(bundle, target)  # last, as a warning can be an error
    return found


def _from_disk(kernel: Kernel, label: str, target: Target) -> Binary:
    binary = Binary("compile", kernel, target)
    place = options.current.cache_dir, disk_cache.key_of(kernel, target)
    if (code := disk_cache.read(*place)) is not None:
        binary.set_result(code)
    elif absence := _why_no_compiler(target):
        binary.set_exception(workers.CompileError(absence))
    else:
        notices.log_cause(kernel, label, target)
        binary.place, binary.is_new = place, True
        binary.add_done_callback(_warn_if_mendable)
    return binary


def _warn_if_mendable(binary: Future[bytes]) -> None:
    if str(error := binary.exception()).startswith(workers.CANNOT_RUN):
        warnings.warn(f"{error}, so new ops run on native torch", RuntimeWarning, stacklevel=1)


def _warn_of_gap(bundle: Bundle, target: Target) -> None:
    """Even if the cache has the kernel: it will not on the machine that the bundle is meant for."""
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


def _why_no_compiler(target: Target) -> str | None:
    needed = ["torch-mlir"] + ["iree-base-compiler"] * (target.backend != "refbackend")
    missing = [name for name in needed if disk_cache.installed_version(name) is None]
    if not missing:
        return None
    bundle = options.current.bundle
    return f"its kernel is not in {bundle or 'the cache'}, and {missing[0]} is not installed"


def backlog() -> int:
    return sum(not binary.done() for binary in list(_binaries.values()))


def _forget_unfinished() -> None:
    """A forked child has none of the threads that would finish them."""
    for key in [key for key, future in _binaries.items() if not future.done()]:
        del _binaries[key]


system.at_fork(after_in_child=_forget_unfinished)
