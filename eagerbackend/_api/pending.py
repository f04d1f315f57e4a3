"""Waiting for pending work, and looking at it."""

import torch

from eagerbackend._compiler import workers
from eagerbackend._frontend.tensor import Tensor, unnamed
from eagerbackend._ir.pending import Cell
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.flush import flush_all
from eagerbackend._runtime.programs import plan_for
from eagerbackend._runtime.state import lock
from eagerbackend._schedule.plan import bind


def _cell(t: object, caller: str) -> Cell | None:
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"{caller} takes tensors, not {type(t).__name__}")
    return storages.cell_of(unnamed(t)) if isinstance(t, Tensor) else None


def synchronize(*tensors: torch.Tensor) -> None:
    """Compute these tensors, or all pending work, and wait. Never needed for correctness."""
    if not tensors:
        flush_all("synchronize")
    with lock:
        for cell in filter(None, [_cell(t, "synchronize") for t in tensors]):
            storages.compute(cell, "synchronize")


def explain(t: torch.Tensor) -> str:
    """The pending ops behind `t`, and the torch dialect and linalg of the kernels they will be."""
    with lock:
        cell = _cell(t, "explain")
        if cell is None or cell.writer is None:
            return "Nothing is pending: " + ("it is computed." if cell else "it is a plain tensor.")
        ops, device = list(cell.writer.ops), cell.device
        binding = bind(ops)
        plan = plan_for(device, ops, binding)
    lines = [f"{len(plan.live_ops)} pending ops on {device}:"]
    for recipe, cells, _, scalars in (ops[position] for position in plan.live_ops):
        names = [
            f"t{binding.cells[one]}: {str(layout.dtype).removeprefix('torch.')}{list(layout.shape)}"
            for one, layout in zip(cells, recipe.layouts, strict=True)
        ]
        written = ", ".join(names[operand] for operand in (*recipe.mutated, *recipe.created))
        read = [*names[: len(names) - len(recipe.created)], *map(repr, scalars)]
        lines.append(f"  {written} = {recipe.name}({', '.join(read)})")
    for number, launch in enumerate(plan.launches, 1):
        lines.append(f"\nKernel {number}: {launch.label}, over {list(launch.geometry.sizes)}")
        (answer,) = workers.submit("explain", [launch.kernel], device._target)
        lines.append(answer.result().decode())
    return "\n".join(lines)
