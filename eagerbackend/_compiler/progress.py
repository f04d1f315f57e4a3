"""Shows a terminal what a program is waiting for, without disturbing what else is on its line."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from eagerbackend._core import system

_SAVE, _RESTORE, _NO_WRAP, _WRAP, _ERASE = "\x1b7", "\x1b8", "\x1b[?7l", "\x1b[?7h", "\x1b[K"


@contextlib.contextmanager
def shown() -> Iterator[Callable[[str], None]]:
    """Gives a function that sets the text, which is gone after the block."""
    stream, last = sys.stderr, ""

    def show(text: str) -> None:
        nonlocal last
        if text != last and stream is not None and system.is_terminal(stream):
            last, line = text, text and f"eagerbackend: {text}"
            stream.write(f"{_SAVE}{_NO_WRAP}{line}{_ERASE}{_WRAP}{_RESTORE}")
            stream.flush()

    try:
        yield show
    finally:
        show("")
