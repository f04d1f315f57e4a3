"""Runs the C++ compiler, in a process that may outlive the program that started it.

Its arguments are the path of the library, and the command without its output. The library ends in
its own SHA-256, which the loader ignores. Of several processes, one builds and the others wait.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

_TIME_LIMIT_SECONDS = 1800


def _build(library: Path, command: list[str]) -> str | None:
    """Why it failed, if it did."""
    scratch = library.with_name("scratch")
    shutil.rmtree(scratch, ignore_errors=True)  # from a process that was killed
    scratch.mkdir()
    try:
        done = subprocess.run(
            [*command, "-o", scratch / "built"],
            capture_output=True,
            errors="replace",
            env=os.environ | {"TMPDIR": str(scratch)},
            timeout=_TIME_LIMIT_SECONDS,
        )
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            return f"the C++ compiler failed ({(errors or [done.stderr.strip()])[0][-200:]})"
        content = (scratch / "built").read_bytes()
        (scratch / "built").write_bytes(content + hashlib.sha256(content).digest())
        (scratch / "built").replace(library)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return None


def main() -> str | None:
    library = Path(sys.argv[1])

    def version() -> int | None:
        return library.stat().st_ino if library.exists() else None

    try:
        library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        before = version()
        with library.with_name("lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            return _build(library, sys.argv[2:]) if version() == before else None
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
