"""Takes a run of the runtime past what needs Python: ops for native torch, failures, observers."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eagerbackend._core import runtime, timeline
from eagerbackend._core.lock import lock
from eagerbackend._core.stats import count_fallback, count_library_call
from eagerbackend._core.torch_internals import profiled
from eagerbackend._devices.device import Device
from eagerbackend._ir.recipe import Op
from eagerbackend._runtime import failures, natively, turning
from eagerbackend._runtime.cross_check import CrossCheck
from eagerbackend._runtime.programs import Task
from eagerbackend._runtime.queue import Cell
from eagerbackend._schedule.sizing import SizedPlan

Run = Any


def ops_of(run: Run, positions: Sequence[int]) -> list[Op]:
    return [*map(Op._make, map(run.segment.op, positions))]


def execute(
    run: Run, plans: Sequence[SizedPlan | None], missing: Mapping[SizedPlan, str]
) -> set[Cell]:
    """Never raises: `failures` is told of an op that fails. Returns the cells of those."""
    failed: set[Cell] = set()
    launchers = (one for plan in filter(None, plans) for one in plan.launchers or ())
    is_supervised = runtime.is_observed() or any(isinstance(one, CrossCheck) for one in launchers)
    supervisor = functools.partial(_launch, run.device) if is_supervised else None
    while run.position < len(plans):
        try:
            obstacle = run.advance(supervisor)
        except Exception as error:  # a GPU's driver may fail
            for op in ops_of(run, run.program[run.position].ops):
                failed.update(cells := [*map(run.segment.cell, op.slots)])
                failures.note(op.recipe, cells, error, has_begun=True)
        else:
            if obstacle is None:
                break
            task, plan = run.program[run.position], plans[run.position]
            started = time.perf_counter()
            turning.turn(run.segment, task.turned, back=True)
            failed.update(_natively(run, task, plan and (missing.get(plan) or obstacle)))
            turning.turn(run.segment, task.turned, back=False)
            if plan:
                plan.native_seconds += time.perf_counter() - started
        run.skip()
    return failed


def _launch(
    device: Device, plan: SizedPlan, number: int, block: Sequence[int], start: Callable[..., None]
) -> None:
    assert plan.launchers is not None
    kernel, label = plan.launches[number][:2]
    span = timeline.span(timeline.KERNELS, label, launch=(device, kernel, block))
    with profiled(f"iree::{label}"), span:
        if isinstance(launcher := plan.launchers[number], CrossCheck):
            launcher.start(block, start)
        else:
            start(launcher, ())
        if timeline.listeners:  # or its time on a GPU would not be known
            device.wait()


def _natively(run: Run, task: Task, reason: str | None) -> list[Cell]:
    """With no `reason`, it is a library call."""
    ops, failed = ops_of(run, task.ops), []
    activity = timeline.FALLBACKS if reason else timeline.LIBRARY_CALLS
    last_use = {slot: position for position, op in enumerate(ops) for slot in op.slots}
    for position, op in enumerate(ops):
        cells = [*map(run.segment.cell, op.slots)]
        try:
            with timeline.span(activity, op.recipe.name, reason):
                if reason or not run.call(task.ops[0]):
                    natively.run(run.device, op, cells)
        except Exception as error:
            failures.note(op.recipe, cells, error, has_begun=False)
            failed += cells
        else:
            if reason is None:
                count_library_call(op.recipe.name)
            elif op.recipe.is_aten_call:
                count_fallback(op.recipe.name, reason)
        with lock:
            for slot in op.slots:
                if last_use[slot] == position and slot in task.released:
                    run.release(slot)
    return failed
