"""Runs pending segments. A segment is planned and compiled first, and only then claimed, so that
Ctrl-C leaves it pending, and another thread or a signal handler can run it meanwhile."""

import threading
import time
from collections.abc import Callable

from eagerbackend._core import options, timeline
from eagerbackend._core.errors import UnsupportedOpError
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.lock import lock
from eagerbackend._core.stats import counters
from eagerbackend._devices import openmp
from eagerbackend._ir.recipe import Op
from eagerbackend._runtime import executor, failures, loading, queue
from eagerbackend._runtime.executor import Run
from eagerbackend._runtime.programs import SizedPlan, plan_for, program_for
from eagerbackend._runtime.queue import Segment

ALL_OPS = 1 << 30
_POLL_SECONDS = 2e-4


def flush(segment: Segment, reason: str, count: int = ALL_OPS, *, wait: bool = True) -> None:
    """Run the segment, or its first `count` ops, or wait a little for the thread that runs it.

    Its ops may also have moved to another segment, so callers look again. Without `wait`, ops whose
    kernels are not at hand run natively.
    """
    if not queue.current.run_known(segment, count, reason) and (run := prepare(segment, count)):
        _finish(segment, run, reason, wait)


def flush_until(obstacle: Callable[[], Segment | None], reason: str, *, wait: bool = True) -> None:
    while segment := obstacle():
        flush(segment, reason, wait=wait)


def prepare(segment: Segment, count: int = ALL_OPS) -> Run | None:
    """None if the segment is gone, or is running."""
    with lock:
        batch = segment.batch(count) if segment.is_queued and not segment.is_running else None
        device = segment.device
    if batch is None:
        time.sleep(_POLL_SECONDS if segment.is_running else 0)
        return None
    ops, cells, alive = [*map(Op._make, batch[0])], *batch[1:]
    with timeline.span(timeline.RECORDING):
        program, threads = program_for(device, ops, alive), openmp.thread_count()
        plans = [plan_for(device, ops, task, threads) if task.plans else None for task in program]
    return Run(device, ops, cells, alive, program, plans)


def _finish(segment: Segment, run: Run, reason: str, wait: bool) -> None:
    with timeline.span(timeline.RECORDING, reason=reason):
        missing = {}
        if cold := run.cold_plans():
            missing = loading.load(run.device, cold, wait=wait)
        if missing and wait and options.current.strict and run.device.collected is None:
            plan, why = missing.popitem()
            raise UnsupportedOpError._for_op(cold[plan], why)
        _claim_and_execute(segment, run, missing, reason)
    # Once a failure is reported, no pending op could tell that it came after a lost write.
    for cell in [cell for cell in run.cells if cell.error is not None]:
        while user := cell.writer or next(iter(cell.readers), None):
            flush(user, reason, wait=wait)


def _claim_and_execute(
    segment: Segment, run: Run, missing: dict[SizedPlan, str], reason: str
) -> None:
    count = len(run.ops)
    with uninterrupted:
        with lock:
            if not segment.is_queued or segment.is_running:
                return
            queue.current.remember(segment, count, run.alive, run.program)
        if not missing and queue.current.run_known(segment, count, reason):
            return
        with lock:
            if not segment.is_queued or segment.is_running:
                return
            segment.is_running = True
            if segment.op_count > count:  # ops that joined since may need its inputs
                run = run._replace(alive=segment.batch(count)[2])
        try:
            executor.execute(run, missing)
        finally:
            with lock:
                queue.current.retire(segment, count)
        if any(task.aten_calls for task in run.program):
            counters.flush_reasons[reason] = counters.flush_reasons.get(reason, 0) + 1


def run_all(reason: str, is_chosen: Callable[[Segment], bool] = bool) -> None:
    """Until nothing that was pending is. All are planned first, to be compiled together."""
    chosen = filter(is_chosen, queue.current.segments())
    unknown = [one for one in chosen if not queue.current.run_known(one, ALL_OPS, reason)]
    runs = {segment: run for segment in unknown if (run := prepare(segment))}
    for device in {run.device for run in runs.values()} if len(runs) > 1 else ():
        own = (run for run in runs.values() if run.device is device)
        loading.request(device, [plan for run in own for plan in run.cold_plans()])
    while runs:  # each is let go at once, since it holds its cells
        segment = next(iter(runs))
        _finish(segment, runs.pop(segment), reason, True)
    for segment in filter(is_chosen, queue.current.segments()):
        while segment.is_queued:
            flush(segment, reason)


def run_own(reason: str) -> None:
    """Run what this thread has recorded, and raise if any of that has failed."""
    thread = threading.get_ident()
    run_all(reason, lambda segment: segment.thread == thread)
    failures.raise_unreported()
