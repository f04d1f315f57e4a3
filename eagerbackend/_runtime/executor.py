"""Runs a program in Python: on Vulkan, without the C++ module, and round any obstacle."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from eagerbackend._core import timeline
from eagerbackend._core.lock import lock
from eagerbackend._core.stats import count_fallback, count_library_call, counters
from eagerbackend._core.torch_internals import profiled
from eagerbackend._devices.device import Device
from eagerbackend._ir.recipe import Op
from eagerbackend._runtime import failures, replay
from eagerbackend._runtime.programs import Program, SizedPlan, Task
from eagerbackend._runtime.queue import Cell


class Run(NamedTuple):
    """Some ops and all that is needed to run them. `plans` has an entry for each task."""

    device: Device
    ops: Sequence[Op]
    cells: Sequence[Cell]
    alive: tuple[bool, ...]
    program: Program
    plans: Sequence[tuple[SizedPlan, list[int]] | None]

    def cold_plans(self) -> dict[SizedPlan, str]:
        """Those whose kernels are not loaded, each with the name of its last op."""
        pairs = zip(self.program, self.plans, strict=True)
        return {
            planned[0]: self.ops[task.ops[-1]].recipe.name
            for task, planned in pairs
            if planned and planned[0].launchers is None
        }


def execute(run: Run, without_kernels: Mapping[SizedPlan, str]) -> None:
    """Never raises: `failures` is told of an op that fails."""
    for task, planned in zip(run.program, run.plans, strict=True):
        if planned is None:
            _natively(run, task, None)
        elif obstacle := without_kernels.get(planned[0]) or _launch(run, task, *planned):
            started = time.perf_counter()
            _natively(run, task, obstacle)
            planned[0].native_seconds += time.perf_counter() - started
        _release(run, task.released)


def _launch(run: Run, task: Task, plan: SizedPlan, outputs: list[int]) -> str | None:
    """What stood in the way, if anything. Then nothing has been written."""
    allocate = run.device.allocate
    buffers: list[Any] = [None] * len(task.slots)
    stored = {number: run.cells[task.slots[number]] for number in plan.stored_cells}
    if any(cell.error is not None for cell in stored.values()):
        return "an earlier op failed"
    try:
        run.device._prepare_launches()
        with lock:
            for number, cell in stored.items():
                buffers[number] = cell.buffer = cell.buffer or allocate(cell.nbytes)
            buffers += map(allocate, outputs[: plan.scratch_count])
    except torch.OutOfMemoryError:
        return "memory ran short"
    assert plan.launchers is not None
    numbers = [x for p in task.ops for x in run.ops[p].scalars] + plan.constants + outputs
    try:
        for launch, launcher in zip(plan.launches, plan.launchers, strict=True):
            operands = [buffers[operand] for operand in launch.operands]
            scalars = [numbers[scalar] for scalar in launch.scalars]
            words = outputs[slice(*launch.words)]
            span = timeline.span(
                timeline.KERNELS, launch.label, launch=(run.device, launch.kernel, words)
            )
            with profiled(f"iree::{launch.label}"), span:
                launcher.start(words, operands, scalars)
                if timeline.listeners:  # or its time on a GPU would not be known
                    run.device.wait()
    except Exception as error:  # a GPU's driver may fail
        for op in map(run.ops.__getitem__, task.ops):
            failures.note(op.recipe, [run.cells[slot] for slot in op.slots], error, has_begun=True)
    counters.launches += len(plan.launches)
    counters.cache_hits += len(plan.launches)
    counters.compiled_ops += task.aten_calls
    return None


def _natively(run: Run, task: Task, reason: str | None) -> None:
    """With no `reason`, it is a library call."""
    ops = [run.ops[position] for position in task.ops]
    activity = timeline.FALLBACKS if reason else timeline.LIBRARY_CALLS
    last_use = {slot: position for position, op in enumerate(ops) for slot in op.slots}
    for position, op in enumerate(ops):
        cells = [run.cells[slot] for slot in op.slots]
        try:
            with timeline.span(activity, op.recipe.name, reason):
                replay.run(run.device, op, cells)
        except Exception as error:
            failures.note(op.recipe, cells, error, has_begun=False)
        else:
            if reason is None:
                count_library_call(op.recipe.name)
            elif op.recipe.is_aten_call:
                count_fallback(op.recipe.name, reason)
        _release(run, [s for s in op.slots if last_use[s] == position and s in task.released])


def _release(run: Run, slots: Sequence[int]) -> None:
    with lock:
        for slot in slots:
            if not run.alive[slot] and len(run.cells[slot].readers) <= 1:  # no other segment's
                run.cells[slot].buffer = None
