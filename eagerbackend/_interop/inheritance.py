"""Hands a process-wide backend on to new threads and child processes, but not to data loaders."""

import functools
import multiprocessing.spawn
import os
import sys
import threading
from pathlib import Path
from typing import Any

from eagerbackend._core import nn_internals, torch_internals
from eagerbackend._core.options import CUDA_VARIABLE, DEVICE_VARIABLE
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._devices.device import Device
from eagerbackend._frontend.dispatch import Mode
from eagerbackend._interop import mode_stack, native_threads

_STARTUP = str(Path(__file__).with_name("startup"))
_thread = threading.local()
# All threads that inherit have this one, so that a later choice reaches them too.
shared_mode = Mode(None)


def offer_to_threads(device: Device | None) -> None:
    if device is not None:
        _install()
    shared_mode.device = device


def keep_from_threads(mode: Mode | None) -> None:
    """The calling thread has chosen `mode` for itself alone."""
    if mode is not None:
        _wrap_threads()
    native_threads.watch_those_started_under(mode)


def offer_to_children(variable: str, choice: Device | str | None) -> None:
    """Through the environment, which reaches any Python that this process starts."""
    path = [part for part in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if part != _STARTUP]
    path = path if any(path) else []
    if choice is None:
        os.environ.pop(variable, None)
    else:
        os.environ[variable] = str(choice)
    if DEVICE_VARIABLE in os.environ or CUDA_VARIABLE in os.environ:
        path.insert(0, _STARTUP)
    if path:
        os.environ["PYTHONPATH"] = os.pathsep.join(path)


def switch_off() -> None:
    for mode in (shared_mode, *torch_internals.mode_stack()):
        if isinstance(mode, Mode):
            mode.device = None
    mode_stack.replace_mode(None)


def keep_loader_workers_native() -> None:
    starter, worker = nn_internals.data_loader_parts()
    patch(*starter, _starting_workers)
    patch(*worker, _as_worker)


@functools.cache
def _wrap_threads() -> None:
    # Subclasses replace `run`, so the step before it is wrapped.
    patch(threading.Thread, "_bootstrap_inner", _inheriting)
    patch(threading.Thread, "start", native_threads.noting)


@functools.cache
def _install() -> None:
    _wrap_threads()
    patch(multiprocessing.spawn, "get_preparation_data", _with_choice)


def _inheriting(bootstrap: Function, thread: threading.Thread) -> None:
    with mode_stack.using(
        shared_mode if shared_mode.device else native_threads.new_watcher(thread)
    ):
        bootstrap(thread)


def _starting_workers(start: Function, /, *args: Any, **kwargs: Any) -> None:
    _thread.is_starting_workers = True
    try:
        start(*args, **kwargs)
    finally:
        _thread.is_starting_workers = False


def _as_worker(loop: Function, /, *args: Any, **kwargs: Any) -> None:
    """A spawned worker has run the script's top level again, which may have set a backend."""
    switch_off()
    offer_to_children(DEVICE_VARIABLE, None)
    loop(*args, **kwargs)


class _Code:
    """Runs when it is unpickled, which is before the child has the parent's `sys.path`."""

    def __init__(self, source: str) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self._source, {})


def _with_choice(describe: Function, name: str) -> dict[str, Any]:
    """The environment cannot tell a worker from other children, and a fork server's is old."""
    device = os.environ.get(DEVICE_VARIABLE)
    source = f"import os, sys; os.environ.pop({DEVICE_VARIABLE!r}, None)"
    if device and not getattr(_thread, "is_starting_workers", False):
        source += f"; sys.path[:] = {list(map(str, sys.path))!r}; import eagerbackend"
        source += f"; eagerbackend.set_backend({device!r}, process_wide=True)"
    return describe(name) | {"eagerbackend": _Code(source)}
