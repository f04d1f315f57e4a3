"""Waiting for pending work, and looking at it."""

import itertools

import torch

from eagerbackend._compiler import workers
from eagerbackend._core.kernel import Kernel
from eagerbackend._core.sizes import substitution
from eagerbackend._devices import registry
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._ir.recipe import Op
from eagerbackend._runtime import checks, failures
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.executor import ops_of
from eagerbackend._runtime.flush import prepare, run_all
from eagerbackend._runtime.programs import plan_for


def _if_ours(t: object, caller: str) -> torch.Tensor | None:
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"{caller} takes tensors, not {type(t).__name__}")
    return t if isinstance(t, Tensor) else None


def synchronize(*tensors: torch.Tensor) -> None:
    """Compute these tensors, or all pending work, and wait. Never needed for correctness."""
    if not tensors:
        run_all("synchronize")
        failures.raise_unreported()
    for t in [_if_ours(t, "synchronize") for t in tensors]:
        if t is not None:
            storages.compute(t, "synchronize")
    checks.raise_deferred()
    for device in registry.opened():
        device.wait()


def explain(t: torch.Tensor) -> str:
    """The pending ops behind `t`, and the torch dialect and linalg of the kernels they will be."""
    ours = _if_ours(t, "explain")
    cell = None if ours is None else storages.cell_of(ours)
    run = prepare(segment) if cell and (segment := cell.writer) else None
    if run is None:
        return "Nothing is pending: " + ("it is computed." if cell else "it is a plain tensor.")
    ops = ops_of(run, range(run.count))
    live = sorted(position for task in run.program for position in task.ops)
    lines = [f"{len(live)} pending ops on {run.device}:", *(_line(ops[p]) for p in live)]
    numbers = itertools.count(1)
    for task in run.program:
        if task.plans is None:
            lines.append(f"\nLibrary call: {task.name}")
            continue
        plan, outputs = plan_for(run.device, ops, task, run.threads)
        for launch in plan.launches:
            space = f"{launch.sizes(outputs)}{_inner_loop(launch.kernel)}"
            lines.append(f"\nKernel {next(numbers)}: {launch.label}, over {space}")
            workers.submit([answer := workers.Job("explain", launch.kernel, run.device.target)])
            lines.append(answer.result().decode())
    return "\n".join(lines)


def _inner_loop(kernel: Kernel) -> str:
    if (node := kernel.contraction) is None:
        return ""
    form = node.attr.form
    return f", by tiles of {node.attr.side}" if form == "tiles" else f", by {form}"


def _line(op: Op) -> str:
    recipe, actual = op.recipe, substitution(op.inputs)
    names = [
        f"t{slot}: {str(layout.dtype).removeprefix('torch.')}{[*map(actual, layout.shape)]}"
        for slot, layout in zip(op.slots, recipe.layouts, strict=True)
    ]
    written = ", ".join(names[operand] for operand in recipe.written)
    read = [*names[: len(names) - len(recipe.created)], *map(repr, op.scalars)]
    return f"  {written} = {recipe.name}({', '.join(read)})"
