"""The tables that say how to run recorded ops. The runtime only reads them.

A program follows from the structure of a run of ops, whatever their sizes. Each of its clusters
has a `SizedPlan` for each range of sizes that has come up.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from eagerbackend._core.caches import Cache, Variants
from eagerbackend._core.lock import lock
from eagerbackend._core.sizes import Guards
from eagerbackend._devices.device import Device
from eagerbackend._ir.recipe import Op
from eagerbackend._schedule import layouts, sizing, tasks
from eagerbackend._schedule.layouts import Image, Turned
from eagerbackend._schedule.sizing import SizedPlan

MOST_CLUSTERED_OPS = 1 << 15
_LEAST_WEIGHT = 16


class Task(NamedTuple):
    """A `tasks.Task`, with its last op's name and its cluster's plans. A library call has none.
    Those plans are for the inputs of its own ops, and then of the makers of its `turned` cells."""

    ops: tuple[int, ...]
    slots: tuple[int, ...]
    wanted: tuple[bool, ...]
    released: tuple[int, ...]
    name: str
    aten_calls: int
    plans: Variants[SizedPlan] | None
    turned: tuple[Turned, ...] = ()

    @property
    def sized_ops(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys([*self.ops, *(cell.creator for cell in self.turned)]))


_clusters = Cache[Variants[SizedPlan]](MOST_CLUSTERED_OPS)


def program_for(device: Device, ops: Sequence[Op], alive: Sequence[bool]) -> list[Task]:
    divided = tasks.divide(ops, alive)
    turned = layouts.chosen(ops, sorted(p for task in divided for p in task.ops), alive)
    with lock:
        return [_with_plans(device, ops, task, turned) for task in divided]


def _with_plans(
    device: Device, ops: Sequence[Op], task: tasks.Task, all_turned: dict[int, Turned]
) -> Task:
    last = ops[task.ops[-1]].recipe
    if last.is_library_call:
        return Task(*task, last.name, 1, None)
    own = _renumbered(ops, task)
    turned = tuple(all_turned[slot] for slot in task.slots if slot in all_turned)
    found = Task(*task, last.name, sum(op.recipe.is_aten_call for op in own), None, turned)
    makers = [(ops[cell.creator].recipe, *local) for cell, local in _local(found).items()]
    key = device, task.wanted, *[op[:2] for op in own], *makers
    plans = _clusters.get(key) or _clusters.add(key, Variants(), max(len(own), _LEAST_WEIGHT))
    return found._replace(plans=plans)


def _local(task: Task) -> dict[Turned, Turned]:
    """Its turned cells, and each by the task's own numbers of cells and ops."""
    sized = task.sized_ops if task.turned else ()
    return {
        cell: Turned(task.slots.index(cell.slot), sized.index(cell.creator), cell.operand)
        for cell in task.turned
    }


def _renumbered(ops: Sequence[Op], task: tasks.Task | Task) -> list[Op]:
    local = {slot: number for number, slot in enumerate(task.slots)}
    chosen = map(ops.__getitem__, task.ops)
    return [Op(op[0], tuple([local[slot] for slot in op[1]]), op[2], op[3]) for op in chosen]


def plan_for(
    device: Device, ops: Sequence[Op], task: Task, threads: int
) -> tuple[SizedPlan, list[int]]:
    """The plan for a cluster at the sizes of `ops`, and the outputs of its formula."""
    assert task.plans is not None
    inputs = threads, *itertools.chain.from_iterable([ops[p].inputs for p in task.sized_ops])
    while True:
        with lock:
            if found := task.plans.find(inputs):
                return found
        guards = Guards()
        traced_threads = guards.free(threads)
        makers = [ops[position] for position in task.sized_ops[len(task.ops) :]]
        traced = [_traced(guards, op) for op in (*_renumbered(ops, task), *makers)]
        images = {slot: Image.of(traced[maker], o) for slot, maker, o in _local(task).values()}
        plan, outputs = sizing.sized_plan(
            device.planning_target, traced[: len(task.ops)], task.wanted, images, traced_threads
        )
        formula = guards.formula(outputs)
        assert formula.evaluate(inputs) is not None
        with lock:
            task.plans.add(formula, plan)


def _traced(guards: Guards, op: Op) -> Op:
    first_offset = len(op.inputs) - len(op.slots) + len(op.recipe.created)
    sizes = [guards.input(value) for value in op.inputs[:first_offset]]
    offsets = [guards.input(value, "offset") for value in op.inputs[first_offset:]]
    return op._replace(inputs=(*sizes, *offsets))
