"""Runs pending segments. A segment is planned and compiled first, and only then claimed, so that
Ctrl-C leaves it pending, and another thread or a signal handler can run it meanwhile."""

import threading
import time
from collections.abc import Callable, Iterable

from eagerbackend._core import options, runtime, timeline
from eagerbackend._core.errors import UnsupportedOpError
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.lock import lock
from eagerbackend._runtime import executor, failures, loading, queue
from eagerbackend._runtime.executor import Run
from eagerbackend._runtime.programs import plan_for, program_for
from eagerbackend._runtime.queue import Segment
from eagerbackend._schedule.sizing import SizedPlan

ALL_OPS = 1 << 30
_POLL_SECONDS = 2e-4


def flush(segment: Segment, reason: str, count: int = ALL_OPS, *, wait: bool = True) -> None:
    """Run the segment, or its first `count` ops, or wait a little for the thread that runs it.

    Its ops may also have moved to another segment, so callers look again. Without `wait`, ops whose
    kernels are not at hand run natively.
    """
    if not runtime.run_known(segment, count, reason) and (run := prepare(segment, count)):
        _finish(run, reason, wait)


def flush_until(obstacle: Callable[[], Segment | None], reason: str, *, wait: bool = True) -> None:
    while segment := obstacle():
        flush(segment, reason, wait=wait)


def prepare(segment: Segment, count: int = ALL_OPS) -> Run | None:
    """None if the segment is gone, or is running."""
    with lock:
        run = runtime.Run(segment, count) if segment.is_free else None
        ops = [] if run is None or run.is_planned else executor.ops_of(run, range(run.count))
    if run is None:
        time.sleep(_POLL_SECONDS if segment.is_running else 0)
    elif ops:
        with timeline.span(timeline.RECORDING):
            device, threads = run.device, run.threads
            program = run.program or program_for(device, ops, run.alive())
            plans = [task.plans and plan_for(device, ops, task, threads) for task in program]
        with lock:
            run.follow(program, plans)
    return run


def _cold(plans: Iterable[SizedPlan | None]) -> list[SizedPlan]:
    return [*dict.fromkeys(plan for plan in plans if plan and plan.launchers is None)]


def _finish(run: Run, reason: str, wait: bool) -> None:
    plans, missing = run.plans(), {}
    with timeline.span(timeline.RECORDING, reason=reason):
        if cold := _cold(plans):
            with timeline.span(timeline.COMPILING):
                missing = loading.load(run.device, cold, wait=wait)
        if missing and wait and options.current.strict and run.device.collected is None:
            plan, why = missing.popitem()
            raise UnsupportedOpError._for_op(run.program[plans.index(plan)].name, why)
        with uninterrupted:
            with lock:
                if not run.claim():
                    return
            try:
                failed = executor.execute(run, plans, missing)
            finally:
                with lock:
                    run.finish(reason)
    # Once a failure is reported, no pending op could tell that it came after a lost write.
    for cell in [cell for cell in failed if cell.error is not None]:
        while user := cell.writer or next(iter(cell.readers), None):
            flush(user, reason, wait=wait)


def run_all(reason: str, is_chosen: Callable[[Segment], bool] = bool) -> None:
    """Until nothing that was pending is. All are planned first, to be compiled together."""
    chosen = filter(is_chosen, queue.segments())
    unknown = [one for one in chosen if not runtime.run_known(one, ALL_OPS, reason)]
    runs = [*filter(None, map(prepare, unknown))]
    for device in {run.device for run in runs} if len(runs) > 1 else ():
        own = (plan for run in runs if run.device is device for plan in run.plans())
        loading.request(device, _cold(own))
    for run in runs:
        _finish(run, reason, True)
    for segment in filter(is_chosen, queue.segments()):
        while segment.is_queued:
            flush(segment, reason)


def run_own(reason: str) -> None:
    """Run what this thread has recorded, and raise if any of that has failed."""
    thread = threading.get_ident()
    run_all(reason, lambda segment: segment.thread == thread)
    failures.raise_unreported()
