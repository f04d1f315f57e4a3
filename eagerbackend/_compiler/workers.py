"""A pool of compiler processes, so that a compiler crash cannot take the program with it."""

import contextlib
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from eagerbackend._compiler import lifeline
from eagerbackend._core.exiting import at_last
from eagerbackend._core.kernel import Kernel, optional_types
from eagerbackend._core.leaks import never_free
from eagerbackend._core.stats import log
from eagerbackend._core.target import Target

CANNOT_RUN = "the compiler could not run"
_EXITING = "the program is exiting"
TIME_LIMIT_SECONDS = 120.0
_IDLE_SECONDS = 60.0
_MOST_WORKERS = min(os.cpu_count() or 1, 4)
_MOST_KERNELS_A_MODULE = 12
_BACKGROUND_NICENESS = 10
_LEAST_SCRATCH_BYTES = 1 << 20
_COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("worker_main.py"))]

_Request = tuple[str, list[Kernel], Target]


class Job(Future[bytes]):
    """The `task` is to "compile" or "explain" the kernel. The hottest jobs are taken first."""

    def __init__(self, task: str, kernel: Kernel, target: Target) -> None:
        super().__init__()
        self.task, self.kernel, self.target, self.heat = task, kernel, target.for_compiler(), 0.0
        # Most of the time for one kernel is fixed cost, so those of a kind share a module. A Vulkan
        # device loads all of a module, so its kernels must need the same optional types.
        types = target.backend == "vulkan" and optional_types(kernel.nodes, kernel.buffers)
        self.kind: object = task, self.target, types


class CompileError(Exception):
    """The compiler gave no kernel. The message says why."""


def _cannot_run(error: Exception, place: str = "") -> str:
    return f"{CANNOT_RUN} ({getattr(error, 'strerror', None) or error}{place})"


class _Process:
    def __init__(self) -> None:
        self._scratch = tempfile.mkdtemp(prefix="eagerbackend-")
        self._diagnostics = Path(self._scratch, "diagnostics")
        with self._diagnostics.open("ab") as stderr:
            self._child = subprocess.Popen(
                [*_COMMAND, self._scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=os.environ | {"TMPDIR": self._scratch, "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is for the program; the linker dies with the group
            )
        self.is_polite = False
        self._send(sys.path)

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def step_back(self) -> None:
        """For good: a process cannot take back the priority that it gave up."""
        self.is_polite = True
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PGRP, self._child.pid, _BACKGROUND_NICENESS)

    def ask(self, request: _Request) -> list[bytes]:
        assert self._child.stdout
        self._diagnostics.write_bytes(b"")
        self._send(request)
        poller = select.poll()
        poller.register(self._child.stdout, select.POLLIN)
        if not poller.poll(TIME_LIMIT_SECONDS * 1000):
            self.close()
            raise CompileError(f"the compiler took more than {TIME_LIMIT_SECONDS:g} s")
        try:
            reply = pickle.load(self._child.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self._child.wait()
            reason = self._lack_of_space() or f"the compiler crashed (exit status {status})"
            self.close()
            raise CompileError(reason) from None
        if isinstance(reply, str):
            raise CompileError(self._lack_of_space() or self._describe(reply))
        return list(reply)

    def _send(self, message: object) -> None:
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):  # reported when the reply does not come
            pickle.dump(message, self._child.stdin)
            self._child.stdin.flush()

    def _lack_of_space(self) -> str | None:
        """The compiler cannot say so itself, since its messages go to the same disk."""
        try:
            with tempfile.TemporaryFile(dir=self._scratch) as file:
                file.write(bytes(_LEAST_SCRATCH_BYTES))
        except OSError as error:
            return _cannot_run(error, f" in {Path(self._scratch).parent}")
        return None

    def _describe(self, reply: str) -> str:
        printed = self._diagnostics.read_text(errors="replace")
        log.debug("compiler diagnostics:\n%s", printed)
        errors = [line.split("error: ", 1)[1] for line in printed.splitlines() if "error: " in line]
        return f"the compiler failed ({(errors or reply.splitlines())[0][:200]})"

    def kill(self) -> None:
        """Safe from any thread, since it leaves the pipes alone."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def disown(self) -> None:
        """In a forked child, whose end of the pipe would keep the process alive."""
        assert self._child.stdin
        if not self._child.stdin.closed:
            lifeline.let_go(self._child.stdin.fileno())

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(BrokenPipeError), self._child:
            pass


class _Pool:
    """One thread for each process. Both start on demand, and end after a minute without work."""

    def __init__(self) -> None:
        self._waiting: list[Job] = []
        self._lock = threading.Condition()
        self._threads = self._busy = 0
        self._closed = self.is_polite = False
        self._processes: set[_Process] = set()

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            self._waiting += jobs
            self._lock.notify_all()
            try:
                while self._threads < min(self._busy + len(self._waiting), _MOST_WORKERS):
                    threading.Thread(target=self._serve, name="eagerbackend", daemon=True).start()
                    self._threads += 1
            except RuntimeError as error:  # as under a tight limit on memory
                while self._waiting and not self._threads:
                    self._waiting.pop().set_exception(CompileError(_cannot_run(error)))

    def set_politeness(self, is_polite: bool) -> None:
        with self._lock:
            if is_polite and not self.is_polite:
                for process in list(self._processes):
                    process.step_back()
            self.is_polite = is_polite

    def _serve(self) -> None:
        process = None
        while jobs := self._next():
            outcome: list[bytes] | CompileError
            try:
                if not (process and process.alive and process.is_polite <= self.is_polite):
                    process = self._replace(process)
                outcome = process.ask((jobs[0].task, [job.kernel for job in jobs], jobs[0].target))
            except CompileError as error:
                outcome = error
            except (OSError, ValueError) as error:
                outcome = CompileError(_cannot_run(error))
            with self._lock:
                self._busy -= 1
                if self._closed and isinstance(outcome, CompileError):
                    outcome = CompileError(_EXITING)
            self._deliver(jobs, outcome)
        self._retire(process)

    def _deliver(self, jobs: list[Job], outcome: list[bytes] | CompileError) -> None:
        if isinstance(outcome, list):
            for job, answer in zip(jobs, outcome, strict=True):
                job.set_result(answer)
        elif len(jobs) == 1 or self._closed:
            for job in jobs:
                job.set_exception(outcome)
        else:  # find out which of them is to blame
            for job in jobs:
                job.kind = object()
            self.submit(jobs)

    def _next(self) -> list[Job]:
        with self._lock:
            if not self._lock.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                self._threads -= 1
                return []
            self._waiting.sort(key=lambda job: -job.heat)
            share = -(-len(self._waiting) // (self._threads - self._busy))
            alike = [job for job in self._waiting if job.kind == self._waiting[0].kind]
            taken = alike[: min(share, _MOST_KERNELS_A_MODULE)]
            self._waiting = [job for job in self._waiting if job not in taken]
            self._busy += 1
            return taken

    def _replace(self, old: _Process | None) -> _Process:
        self._retire(old)
        with self._lock:
            if self._closed:
                raise CompileError(_EXITING)
            process = _Process()
            self._processes.add(process)
            if self.is_polite:
                process.step_back()
        return process

    def _retire(self, process: _Process | None) -> None:
        if process is not None:
            self._processes.discard(process)
            process.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in list(self._processes):
            process.kill()

    def disown(self) -> None:
        never_free(self)
        for process in self._processes:
            process.disown()


_pool = _Pool()


def submit(jobs: Sequence[Job]) -> None:
    _pool.submit(jobs)


def set_politeness(is_polite: bool) -> None:
    """The compilers give way to the program while it goes on without them."""
    _pool.set_politeness(is_polite)


def _after_fork() -> None:
    global _pool
    _pool.disown()
    _pool = _Pool()


os.register_at_fork(after_in_child=_after_fork)
at_last(lambda: _pool.close())
