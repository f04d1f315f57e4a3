"""Runs the C++ compiler for a program, and ends with it.

Its arguments are the path of the binary, a scratch folder to make beside it, the seconds to wait
first unless input comes, and the command without its output. The binary ends in its own SHA-256,
which the loader ignores. Of several processes, one builds and the others wait.
"""

import fcntl
import hashlib
import os
import runpy
import select
import shutil
import subprocess
import sys
from pathlib import Path

_TIME_LIMIT_SECONDS = 1800


def _build(binary: Path, scratch: Path, delay: float, command: list[str]) -> str | None:
    """Why it failed, if it did."""
    for stale in binary.parent.glob("scratch*"):  # from a process that was killed
        shutil.rmtree(stale, ignore_errors=True)
    scratch.mkdir()
    try:
        if shutil.which(command[0]) and select.select([0], [], [], delay)[0] and not os.read(0, 1):
            return None  # the program has ended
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


def main() -> str | None:
    (binary, scratch), delay = map(Path, sys.argv[1:3]), float(sys.argv[3])
    # Importing it would import the package, and with it torch.
    lifeline = runpy.run_path(str(Path(__file__).with_name("lifeline.py")))

    def version() -> int | None:
        return binary.stat().st_ino if binary.exists() else None

    try:
        before = version()
        with lifeline["held"](scratch), binary.with_name("lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            return _build(binary, scratch, delay, sys.argv[4:]) if version() == before else None
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
