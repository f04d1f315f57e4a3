"""Keeps the user's signal handlers and finalizers out of steps that must not be left half done.

Either can run between any two lines of Python, and can raise or use tensors.
"""

import _signal
import gc
import itertools
import threading
from typing import Any

_NUMBERS = sorted(_signal.valid_signals())


class _Deferral:
    """Stands in for the Python handlers of signals."""

    def __init__(self) -> None:
        handled = itertools.compress(_NUMBERS, map(callable, map(_signal.getsignal, _NUMBERS)))
        self._handlers = {number: _signal.getsignal(number) for number in handled}
        self._caught: list[tuple[int, Any]] = []
        self._is_active = True

    def start(self) -> None:
        try:
            for number in self._handlers:
                _signal.signal(number, self)
        except BaseException:  # from a handler that was still in place
            self.end()
            raise

    def __call__(self, number: int, frame: Any) -> None:
        if self._is_active:
            self._caught.append((number, frame))
        else:  # `end` has not reached it, or was cut short
            _signal.signal(number, self._handlers[number])
            self._handlers[number](number, frame)

    def end(self) -> None:
        self._is_active = False
        try:
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
        finally:
            self._deliver()

    def _deliver(self) -> None:
        if self._caught:
            number, frame = self._caught.pop(0)
            try:
                self._handlers[number](number, frame)
            finally:
                self._deliver()


class _Uninterrupted(threading.local):
    """A block after which they run. It nests."""

    _depth = 0

    def __enter__(self) -> None:
        if not self._depth:
            deferral = None
            if threading.current_thread() is threading.main_thread():
                (deferral := _Deferral()).start()
            self._deferral, self._collects = deferral, gc.isenabled()
            if self._collects:  # if not, the thread that turned it off may just have turned it on
                gc.disable()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            deferral = self._deferral
            if self._collects:
                gc.enable()
            if deferral is not None:
                deferral.end()


uninterrupted = _Uninterrupted()
