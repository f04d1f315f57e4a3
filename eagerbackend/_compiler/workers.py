"""A pool of compiler processes, so that a compiler crash cannot take the program with it."""

import contextlib
import itertools
import os
import pickle
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from eagerbackend._compiler.process_group import ProcessGroup
from eagerbackend._compiler.worker_main import DIAGNOSTICS
from eagerbackend._core import system
from eagerbackend._core.exiting import at_last
from eagerbackend._core.kernel import Kernel, cost_of, optional_types
from eagerbackend._core.leaks import never_free
from eagerbackend._core.stats import log
from eagerbackend._core.target import Target

CANNOT_RUN = "the compiler could not run"
_EXITING = "the program is exiting"
TIME_LIMIT_SECONDS = 120.0
_IDLE_SECONDS = 60.0
_MOST_WORKERS = min(os.cpu_count() or 1, 4)
_MOST_KERNELS_A_MODULE = 24
_BACKGROUND_NICENESS = 10
_LEAST_SCRATCH_BYTES = 1 << 20

_Request = tuple[str, list[Kernel], Target]


class Job(Future[bytes]):
    """The `task` is to "compile" or "explain" the kernel. The hottest jobs are taken first."""

    def __init__(self, task: str, kernel: Kernel, target: Target) -> None:
        super().__init__()
        self.task, self.kernel, self.target, self.heat = task, kernel, target.for_compiler(), 0.0
        self.effort = 10 + sum(map(cost_of, kernel.nodes)) + 60 * bool(kernel.contraction)  # in ms
        # Most of the time for one kernel is fixed cost, so those of a kind share a module. A Vulkan
        # device loads all of a module, so its kernels must need the same optional types.
        types = target.backend == "vulkan" and optional_types(kernel.nodes, kernel.buffers)
        self.kind: object = task, self.target, types


class CompileError(Exception):
    """The compiler gave no kernel. The message says why."""


def _cannot_run(error: Exception, place: str = "") -> str:
    return f"{CANNOT_RUN} ({getattr(error, 'strerror', None) or error}{place})"


class _Process(ProcessGroup):
    def __init__(self) -> None:
        scratch, word = system.new_scratch("eagerbackend-")  # IREE gives it to a shell, unquoted
        own = {"TMPDIR": word, "TMP": word, "OPENBLAS_NUM_THREADS": "1"}
        self._diagnostics, limit = scratch / DIAGNOSTICS, [str(TIME_LIMIT_SECONDS)]
        super().__init__("worker_main", scratch, limit, subprocess.DEVNULL, **own)

    def ask(self, request: _Request) -> list[bytes]:
        self._diagnostics.write_bytes(b"")
        self.send(request)
        try:
            reply = pickle.load(self._output)
        except (EOFError, pickle.UnpicklingError):
            reason = f"the compiler crashed (exit status {self._child.wait()})"
            if b"Timeout (" in self._diagnostics.read_bytes():  # as its watchdog writes
                reason = f"the compiler took more than {TIME_LIMIT_SECONDS:g} s"
            reason = self._lack_of_space() or reason
            self.close()
            raise CompileError(reason) from None
        if isinstance(reply, str):
            raise CompileError(self._lack_of_space() or self._describe(reply))
        return list(reply)

    def _lack_of_space(self) -> str | None:
        """The compiler cannot say so itself, since its messages go to the same disk."""
        try:
            with tempfile.TemporaryFile(dir=self._scratch) as file:
                file.write(bytes(_LEAST_SCRATCH_BYTES))
        except OSError as error:
            return _cannot_run(error, f" in {self._scratch.parent}")
        return None

    def _describe(self, reply: str) -> str:
        printed = self._diagnostics.read_text(errors="replace")
        log.debug("compiler diagnostics:\n%s", printed)
        errors = [line.split("error: ", 1)[1] for line in printed.splitlines() if "error: " in line]
        return f"the compiler failed ({(errors or reply.splitlines())[0][:200]})"


class _Pool:
    """One thread for each process. Both start on demand, and end after a minute without work."""

    def __init__(self) -> None:
        self._waiting: list[Job] = []
        self._lock = threading.Condition()
        self._threads = self._busy = 0
        self._closed = self.is_polite = False
        self._processes: set[_Process] = set()

    def submit(self, jobs: Sequence[Job], spare: int = 0) -> None:
        with self._lock:
            self._waiting += jobs
            self._lock.notify_all()
            try:
                while self._threads < min(self._busy + len(self._waiting) + spare, _MOST_WORKERS):
                    threading.Thread(target=self._serve, name="eagerbackend", daemon=True).start()
                    self._threads += 1
            except RuntimeError as error:  # as under a tight limit on memory
                while self._waiting and not self._threads:
                    self._waiting.pop().set_exception(CompileError(_cannot_run(error)))

    def set_politeness(self, is_polite: bool) -> None:
        with self._lock:
            if is_polite and not self.is_polite:
                for process in list(self._processes):
                    process.step_back(_BACKGROUND_NICENESS)
            self.is_polite = is_polite

    def _serve(self) -> None:
        process = None
        with contextlib.suppress(CompileError, OSError, ValueError):  # a job will meet it again
            process = self._replace(None)
        while jobs := self._next():
            outcome: list[bytes] | CompileError
            try:
                if not (process and process.alive and (self.is_polite or not process.niceness)):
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
            # Contractions go together, since those of one module share their inner loops.
            self._waiting.sort(key=lambda job: (-job.heat, not job.kernel.contraction))
            share = sum(job.effort for job in self._waiting) / (self._threads - self._busy)
            alike = [job for job in self._waiting if job.kind == self._waiting[0].kind]
            totals = itertools.accumulate(job.effort for job in alike[:_MOST_KERNELS_A_MODULE])
            taken = alike[: max(sum(total <= share for total in totals), 1)]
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
                process.step_back(_BACKGROUND_NICENESS)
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


_pool = _Pool()


def submit(jobs: Sequence[Job], spare: int = 0) -> None:
    """So many `spare` processes are started for jobs that are yet to come."""
    _pool.submit(jobs, spare)


def set_politeness(is_polite: bool) -> None:
    """The compilers give way to the program while it goes on without them."""
    _pool.set_politeness(is_polite)


def _after_fork() -> None:
    global _pool
    never_free(_pool)
    _pool = _Pool()


system.at_fork(after_in_child=_after_fork)
at_last(lambda: _pool.close())
