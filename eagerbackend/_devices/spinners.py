"""Keeps a driver's busy-waiting threads from taking a core while the device is idle.

IREE has a thread wait for any of two semaphores for as long as a Vulkan device is open, and
lavapipe implements that wait as a spin.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

_THREADS = Path("/proc/self/task")


def threads() -> set[int]:
    return {int(path.name) for path in _THREADS.glob("*")}


def _is_running(thread: int) -> bool:
    with contextlib.suppress(OSError):
        return (_THREADS / f"{thread}/stat").read_text().rpartition(") ")[2][0] == "R"
    return False


def _may_raise_priority() -> bool:
    import resource

    return os.geteuid() == 0 or resource.getrlimit(resource.RLIMIT_NICE)[0] >= 20


class Spinners:
    """Those of `candidates` that spin. They get only spare time, except inside `needed()`."""

    def __init__(self, candidates: set[int]) -> None:
        self._threads = candidates if candidates and _may_raise_priority() else set()
        for _ in range(3 if self._threads else 0):
            time.sleep(0.01)
            self._threads = set(filter(_is_running, self._threads))
        self._schedule(os.SCHED_IDLE)

    def _schedule(self, policy: int) -> None:
        for thread in self._threads:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(thread, policy, os.sched_param(0))

    @contextlib.contextmanager
    def needed(self) -> Iterator[None]:
        self._schedule(os.SCHED_OTHER)
        try:
            yield
        finally:
            self._schedule(os.SCHED_IDLE)
