"""The lock that guards the queue, the cells and the caches. No kernel or compile runs under it."""

import ctypes
import threading

from eagerbackend._core.interrupts import uninterrupted


class _Lock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        # The C++ code's changes are atomic under the GIL, so it only has to stand back.
        self._depth = ctypes.c_int()
        self.depth_address = ctypes.addressof(self._depth)

    def __enter__(self) -> None:
        uninterrupted.__enter__()
        self._lock.acquire()
        self._depth.value += 1

    def __exit__(self, *exception: object) -> None:
        self._depth.value -= 1
        self._lock.release()
        uninterrupted.__exit__()


lock = _Lock()
