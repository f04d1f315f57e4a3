"""Lets ``eagerbackend run`` count what its child processes did: each leaves a file in a folder."""

import atexit
import contextlib
import dataclasses
import functools
import json
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from eagerbackend._core.stats import Stats, stats
from eagerbackend._frontend import dispatch

_VARIABLE = "_EAGERBACKEND_REPORTS"


@functools.cache
def report_at_exit() -> None:
    """The file stays empty if the process is killed, as a pool's workers are."""
    if folder := os.environ.get(_VARIABLE):
        with contextlib.suppress(OSError):  # the command may have ended
            descriptor, path = tempfile.mkstemp(dir=folder)
            os.close(descriptor)
            atexit.register(_write, Path(path), os.getpid())


def _write(path: Path, process: int) -> None:
    if process == os.getpid():
        with contextlib.suppress(OSError):
            path.write_text(json.dumps([dispatch.has_seen_ops(), dataclasses.asdict(stats())]))


def start_collecting() -> Path:
    folder = os.environ[_VARIABLE] = tempfile.mkdtemp(prefix="eagerbackend-")
    return Path(folder)


def collect(folder: Path) -> tuple[bool, Stats]:
    """Whether any process may have seen an op, and the sum of their statistics."""
    seen, sums = dispatch.has_seen_ops(), vars(stats())
    for path in folder.glob("*"):
        try:
            child_saw, counts = json.loads(path.read_text())
        except ValueError:
            child_saw, counts = True, {}
        seen |= child_saw
        for name, value in counts.items():
            if name == "fallback_reasons":
                sums[name] |= value
            elif isinstance(value, dict):
                sums[name] = dict(Counter(sums[name]) + Counter(value))
            else:
                sums[name] += value
    shutil.rmtree(folder, ignore_errors=True)
    return seen, Stats(**sums)
