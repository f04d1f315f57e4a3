"""Runs the C++ compiler for a program, and ends with it.

The binary ends in its own SHA-256, which the loader ignores. Of several processes, one builds and
the others wait.
"""

import contextlib
import hashlib
import os
import queue
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import filelock

from eagerbackend._compiler import lifeline

_TIME_LIMIT_SECONDS = 1800


def lock_of(binary: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(binary.with_name("lock"))


def _build(binary: Path, scratch: Path, wait: Callable[[], None], *command: str) -> str | None:
    """Why it failed, if it did."""
    for stale in binary.parent.glob("scratch*"):  # from a process that was killed
        shutil.rmtree(stale, ignore_errors=True)
    scratch.mkdir()
    try:
        if shutil.which(command[0]):
            wait()
        done = subprocess.run(
            [*command, "-o", scratch / "built"],
            stderr=subprocess.PIPE,
            errors="replace",
            env=os.environ | {"TMPDIR": str(scratch)},
            timeout=_TIME_LIMIT_SECONDS,
        )
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            return f"the C++ compiler failed ({(errors or [done.stderr.strip()])[0][-200:]})"
        content = (scratch / "built").read_bytes()
        (scratch / "built").write_bytes(content + hashlib.sha256(content).digest())
        (scratch / "built").replace(binary)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return None


def main(scratch: str, path: str, delay: str, *command: str) -> str | None:
    """`scratch` is a folder to make beside the binary's `path`. The `command`, which lacks its
    output, starts after a `delay` in seconds, or at any message."""
    binary, messages = Path(path), lifeline.messages(Path(scratch))

    def version() -> int | None:
        return binary.stat().st_ino if binary.exists() else None

    def wait() -> None:
        with contextlib.suppress(queue.Empty):
            messages.get(timeout=float(delay))

    try:
        before = version()
        with lock_of(binary):
            return _build(binary, Path(scratch), wait, *command) if version() == before else None
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
