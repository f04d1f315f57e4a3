"""A pool of compiler processes, so that a compiler crash cannot take the program with it."""

import atexit
import collections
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
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from eagerbackend._core import options
from eagerbackend._core.kernel import Kernel, Target, optional_types
from eagerbackend._core.stats import log

TIME_LIMIT_SECONDS = 120.0
_IDLE_SECONDS = 60.0
_MOST_WORKERS = min(os.cpu_count() or 1, 4)
_MOST_KERNELS_A_MODULE = 12
_BACKGROUND_NICENESS = 10
_COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("worker_main.py"))]

_Request = tuple[str, list[Kernel], Target]


class _Job(NamedTuple):
    task: str
    target: Target
    types: frozenset[str]
    kernels: list[Kernel]
    futures: list[Future[bytes]]
    alone: bool = False  # it was in a module that failed


class CompileError(Exception):
    """The compiler gave no kernel. The message says why."""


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
        self._is_polite = not options.current.waits_for_kernels  # the program is running too
        if self._is_polite:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._child.pid, _BACKGROUND_NICENESS)
        self._send(sys.path)

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    @property
    def is_usable(self) -> bool:
        """A process cannot take back the priority that it gave up."""
        return self.alive and not (self._is_polite and options.current.waits_for_kernels)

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
            self.close()
            raise CompileError(f"the compiler crashed (exit status {status})") from None
        if isinstance(reply, str):
            raise CompileError(self._describe(reply))
        return list(reply)

    def _send(self, message: object) -> None:
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):  # reported when the reply does not come
            pickle.dump(message, self._child.stdin)
            self._child.stdin.flush()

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

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(BrokenPipeError), self._child:
            pass


class _Pool:
    """One thread for each process. Both start on demand, and end after a minute without work."""

    def __init__(self) -> None:
        self._waiting = collections.deque[_Job]()
        self._lock = threading.Condition()
        self._threads = 0
        self._unanswered = 0
        self._closed = False
        self._processes: set[_Process] = set()

    def submit(self, job: _Job) -> None:
        with self._lock:
            self._waiting.append(job)
            self._lock.notify()
            self._unanswered += 1
            if self._threads < min(self._unanswered, _MOST_WORKERS):
                self._threads += 1
                threading.Thread(target=self._serve, name="eagerbackend", daemon=True).start()

    def _serve(self) -> None:
        process = None
        while job := self._next():
            outcome: list[bytes] | CompileError
            try:
                process = process if process and process.is_usable else self._replace(process)
                outcome = process.ask((job.task, job.kernels, job.target))
            except CompileError as error:
                outcome = error
            except (OSError, ValueError) as error:
                outcome = CompileError(f"the compiler could not run ({error})")
            with self._lock:
                self._unanswered -= 1
            self._deliver(job, outcome)
        self._retire(process)

    def _deliver(self, job: _Job, outcome: list[bytes] | CompileError) -> None:
        if isinstance(outcome, list):
            for future, answer in zip(job.futures, outcome, strict=True):
                future.set_result(answer)
        elif len(job.kernels) == 1 or self._closed:
            for future in job.futures:
                future.set_exception(outcome)
        else:  # find out which of them is to blame
            for kernel, future in zip(job.kernels, job.futures, strict=True):
                self.submit(_Job(*job[:3], [kernel], [future], alone=True))

    def _next(self) -> _Job | None:
        with self._lock:
            if not self._lock.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                self._threads -= 1
                return None
            job = self._waiting.popleft()
            while self._unanswered > self._threads and self._waiting:
                other = self._waiting[0]
                full = len(job.kernels + other.kernels) > _MOST_KERNELS_A_MODULE
                if full or job.alone or other.alone or job[:3] != other[:3]:
                    break
                self._waiting.popleft()
                self._unanswered -= 1
                job = _Job(*job[:3], job.kernels + other.kernels, job.futures + other.futures)
            return job

    def _replace(self, old: _Process | None) -> _Process:
        self._retire(old)
        with self._lock:
            if self._closed:
                raise CompileError("the program is exiting")
            process = _Process()
            self._processes.add(process)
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
_inherited: list[_Pool] = []


def submit(task: str, kernels: list[Kernel], target: Target) -> list[Future[bytes]]:
    """Ask the compiler processes to "compile" or "explain" some kernels.

    Most of the time for one kernel is fixed cost, so several go into each module. A Vulkan device
    loads all of a module, so its kernels must need the same optional types.
    """
    futures: list[Future[bytes]] = [Future() for _ in kernels]
    alike = collections.defaultdict(list)
    for kernel, future in zip(kernels, futures, strict=True):
        types = optional_types(kernel.nodes, kernel.buffers)
        alike[types if target.backend == "vulkan" else frozenset()].append((kernel, future))
    size = min(-(-len(kernels) // _MOST_WORKERS), _MOST_KERNELS_A_MODULE)
    for types, pairs in alike.items():
        for start in range(0, len(pairs), size):
            own, promised = zip(*pairs[start : start + size], strict=True)
            _pool.submit(_Job(task, target, types, list(own), list(promised)))
    return futures


def _after_fork() -> None:
    global _pool
    _inherited.append(_pool)  # the parent's processes: never closed, never collected
    _pool = _Pool()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(lambda: _pool.close())
