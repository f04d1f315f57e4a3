"""A helper process with its children, as the program sees them. `lifeline` is the other side."""

import contextlib
import json
import os
import pickle
import shutil
import sys
from pathlib import Path
from subprocess import PIPE

from eagerbackend._core import system
from eagerbackend._core.leaks import never_free

_COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("helper_main.py"))]
running: set["ProcessGroup"] = set()


class ProcessGroup:
    """Ctrl-C does not reach it. Its files go in `scratch`, which is removed at its end."""

    def __init__(
        self, module: str, scratch: Path, arguments: list[str], stderr: int, **variables: str
    ) -> None:
        self._scratch, command = scratch, [*_COMMAND, module, str(scratch), *arguments]
        folders = (os.path.abspath(f) for f in sys.path if os.path.isabs(f) or os.path.exists(f))
        variables["_EAGERBACKEND_PATH"] = json.dumps([*folders])
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": stderr}
        self._child = system.start_group(command, env=os.environ | variables, **pipes)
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
        system.lower_priority(self._child.pid, niceness)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # its end shows when its output is read
            self._input.write(pickle.dumps(message))
            self._input.flush()

    def kill(self) -> None:
        """Safe from any thread, since it leaves the pipes alone."""
        if self.alive:
            system.kill_group(self._child.pid)
        self._child.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def close(self) -> None:
        self.kill()
        running.discard(self)
        with contextlib.suppress(OSError), self._child:
            pass


def _after_fork() -> None:
    """A child's end of a pipe would keep a helper alive. The number stays in use for its owner."""
    while running:
        never_free(group := running.pop())  # it would warn of a process that is still running
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), group._input.fileno(), inheritable=False)


system.at_fork(after_in_child=_after_fork)
