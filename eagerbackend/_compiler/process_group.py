"""A helper process with its children, as the program sees them. `lifeline` is the other side."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path
from subprocess import PIPE
from typing import Any

from eagerbackend._core.leaks import never_free

running: set["ProcessGroup"] = set()


class ProcessGroup:
    """Ctrl-C does not reach it. Its files go in `scratch`, which is removed at its end."""

    def __init__(self, command: list[str], scratch: Path, **options: Any) -> None:
        self._scratch = scratch
        self._child = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, process_group=0, **options)
        assert self._child.stdin and self._child.stdout
        self._input, self._output = self._child.stdin, self._child.stdout
        self.niceness = 0
        running.add(self)

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def step_back(self, niceness: int) -> None:
        """For good: a process cannot take back the priority that it gave up."""
        self.niceness = niceness
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PGRP, self._child.pid, niceness)

    def send(self, message: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # its end shows when its output is read
            self._input.write(message)
            self._input.flush()

    def kill(self) -> None:
        """Safe from any thread, since it leaves the pipes alone."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def close(self) -> None:
        self.kill()
        running.discard(self)
        with contextlib.suppress(BrokenPipeError), self._child:
            pass


def _after_fork() -> None:
    """A child's end of a pipe would keep a helper alive. The number stays in use for its owner."""
    while running:
        never_free(group := running.pop())  # it would warn of a process that is still running
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), group._input.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_after_fork)
