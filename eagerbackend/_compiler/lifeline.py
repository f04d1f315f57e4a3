"""Ends a helper process with its program, however that ends.

The helper leads a process group, and its standard input is a pipe that only the program holds.
"""

import contextlib
import os
import pickle
import queue
import shutil
import threading
from pathlib import Path
from typing import IO, Any

from eagerbackend._core import system


def messages(scratch: Path) -> queue.SimpleQueue[Any]:
    """What the program sends. It may be gone without the chance to remove `scratch`."""
    received, pipe = queue.SimpleQueue[Any](), os.fdopen(os.dup(0), "rb")
    _point_nowhere(0)  # on Windows, a library that is being loaded waits for any read of it
    threading.Thread(target=_listen, args=[pipe, received, scratch], daemon=True).start()
    return received


def _listen(pipe: IO[bytes], received: queue.SimpleQueue[Any], scratch: Path) -> None:
    with contextlib.suppress(Exception):  # whatever it is, no more can be read
        while True:
            received.put(pickle.load(pipe))
    end(scratch)


def end(scratch: Path) -> None:
    _point_nowhere(1, 2)  # or they could keep a file from being removed
    os.chdir(scratch.parent)
    shutil.rmtree(scratch, ignore_errors=True)
    system.kill_group(os.getpid())


def _point_nowhere(*descriptors: int) -> None:
    with open(os.devnull, "r+b") as nowhere:
        for descriptor in descriptors:
            os.dup2(nowhere.fileno(), descriptor)
