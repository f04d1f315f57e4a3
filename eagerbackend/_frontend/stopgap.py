"""Runs a program of many small ops on native torch, while the C++ module is being built.

Until then Python records each op. A small op's kernel cannot win that time back, and compiling
it would take a core from the build.
"""

import contextlib
import time

from eagerbackend._core import options
from eagerbackend._core.stats import counters
from eagerbackend._devices import openmp, registry
from eagerbackend._runtime import patience

REASON = "the C++ module is being built"
# The pace of small ops, when they are new: each also has to be bound and planned.
WINDOW_CALLS, WINDOW_SECONDS = 1000, 1.0
_ALL_THREADS = contextlib.nullcontext()

is_needed = False
_window: tuple[int, float] | None = None  # the count of calls at its start, and the time


def follow(calls: int, *, is_building: bool) -> None:
    global is_needed, _window
    now = time.perf_counter() - counters.compile_seconds
    if not is_building:
        is_needed, _window = False, None
    elif _window is None or now - _window[1] > WINDOW_SECONDS:
        is_needed, _window = False, (calls, now)
    elif calls - _window[0] >= WINDOW_CALLS:
        is_needed, _window = True, (calls, now)
        patience.use_up()


def is_on() -> bool:
    return is_needed and _is_allowed()


def native_threads() -> contextlib.AbstractContextManager[None]:
    """The block for a native op. A thread on the build's core would hold up both."""
    return openmp.SparingACore() if is_on() else _ALL_THREADS


def _is_allowed() -> bool:
    for device in registry.opened():
        if device.type != "cpu" or device._collected is not None or patience.is_endless(device):
            return False
    return options.current.fast_path
