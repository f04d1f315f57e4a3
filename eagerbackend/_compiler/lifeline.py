"""Ends a helper process with its program, however that ends. It uses only the standard library.

The helper leads a process group, and its standard input is a pipe that only the program holds.
"""

import contextlib
import os
import select
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def held(scratch: Path) -> Iterator[None]:
    """The helper's work. The program may be gone without the chance to remove `scratch`."""

    def end_when_closed(milliseconds: int | None) -> None:
        poller = select.poll()
        poller.register(0, select.POLLHUP)
        if poller.poll(milliseconds):
            shutil.rmtree(scratch, ignore_errors=True)
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_when_closed, args=[None], daemon=True).start()
    try:
        yield
    finally:
        end_when_closed(0)
