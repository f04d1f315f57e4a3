"""Keeps Ctrl-C out of steps that must not be left half done."""

import _signal
import signal
import threading
from typing import Any


class InterruptsDeferred:
    """Holds Ctrl-C back until the block is over."""

    def __enter__(self) -> None:
        self._caught: tuple[Any, ...] = ()
        self._handler = _signal.getsignal(signal.SIGINT)
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            _signal.signal(signal.SIGINT, self._note)
        else:
            self._handler = None

    def _note(self, *arguments: Any) -> None:
        self._caught = arguments

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            _signal.signal(signal.SIGINT, self._handler)
            if self._caught:
                self._handler(*self._caught)
