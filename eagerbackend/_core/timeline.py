"""Tells whoever listens what the backend is doing, and for how long."""

import contextlib
import threading
import time
from typing import Any, Protocol

from eagerbackend._core import system

ACTIVITIES = KERNELS, LIBRARY_CALLS, FALLBACKS, TRANSFERS, COMPILING, RECORDING = (
    "kernels",
    "library calls",
    "fallbacks",
    "transfers",
    "compiling",
    "recording",
)


class Listener(Protocol):
    def passes(self, span: "Span", start: float, stop: float) -> None: ...

    def ends(self, span: "Span") -> None: ...

    def compiles(self, label: str, cause: str) -> None: ...


# While there is one, Python sees each launch, library call and fallback.
listeners: list[Listener] = []
system.at_fork(after_in_child=listeners.clear)


class _Thread(threading.local):
    innermost: "Span | None" = None


_thread = _Thread()


class Span:
    """A block whose clock stops during the spans within it. `reason` is that of a fallback or a
    flush, and `launch` a kernel's device, description and words."""

    def __init__(
        self,
        activity: str = RECORDING,
        name: str = "",
        reason: str | None = None,
        launch: Any = None,
    ) -> None:
        self.activity, self.name, self.reason, self.launch = activity, name, reason, launch
        self.seconds = self.transfer_seconds = self._since = 0.0
        self.outer = _thread.innermost

    def _stop(self) -> None:
        now = time.perf_counter()
        self.seconds += now - self._since
        for listener in listeners:
            listener.passes(self, self._since, now)

    def __enter__(self) -> None:
        if self.outer:
            self.outer._stop()
        _thread.innermost, self._since = self, time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        _thread.innermost = self.outer
        self._stop()
        for listener in listeners:
            listener.ends(self)
        if self.outer:
            self.outer.transfer_seconds += self.seconds * (self.activity == TRANSFERS)
            self.outer._since = time.perf_counter()


_UNHEARD = contextlib.nullcontext()


def span(
    activity: str, name: str = "", reason: str | None = None, launch: Any = None
) -> contextlib.AbstractContextManager[None]:
    return Span(activity, name, reason, launch) if listeners else _UNHEARD
