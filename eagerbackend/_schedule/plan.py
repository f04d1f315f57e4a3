"""From a run of pending ops to the launches that compute it."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import Node
from eagerbackend._ir.pending import Cell, PendingOp
from eagerbackend._ir.step import NodeList, Step, Walk, is_memory, renumbered
from eagerbackend._schedule import fusion, launch
from eagerbackend._schedule.double_buffering import alternate
from eagerbackend._schedule.forwarding import Piece, forward_copies
from eagerbackend._schedule.launch import Launch
from eagerbackend._schedule.vectorising import with_operands_in_rows


class Binding(NamedTuple):
    """What varies between runs of one plan. Runs with equal `key` can share the plan."""

    key: tuple[Any, ...]
    cells: dict[Cell, int]
    bases: list[int]
    scalars: list[Any]
    alive: list[bool]


class Plan(NamedTuple):
    """Launch operands number the binding's cells and then `scratch`; scalars end in `sizes`."""

    launches: list[Launch]
    cell_count: int
    stored_cells: list[int]
    scratch: list[int]
    sizes: list[Any]
    live_ops: list[int]
    mutates: bool


def bind(ops: Sequence[PendingOp], keep: Collection[Cell] = ()) -> Binding:
    """Number the cells in order of use. Offsets count from each cell's first, so that a window
    sliding over a tensor keeps its plan."""
    key: list[Any] = []
    cells: dict[Cell, int] = {}
    scalars: list[Any] = []
    shifted = False
    for recipe, operands, offsets, arguments in ops:
        key.append(recipe)
        scalars += arguments
        for cell in operands:
            key.append(cells.setdefault(cell, len(cells)))
        if offsets is not None:
            shifted = True
    alive = [cell.owner() is not None or cell in keep for cell in cells]
    bases = _rebase(ops, key) if shifted else [0] * len(cells)
    return Binding((*key, *alive), cells, bases, scalars, alive)


def _rebase(ops: Sequence[PendingOp], key: list[Any]) -> list[int]:
    bases: dict[Cell, int] = {}
    for _, operands, offsets, _ in ops:
        for cell, offset in zip(operands, offsets or itertools.repeat(0), strict=False):
            key.append(offset - bases.setdefault(cell, offset & -8))
    return list(bases.values())


def make_plan(
    ops: Sequence[PendingOp], binding: Binding, *, on_gpu: bool, most_buffers: int
) -> Plan:
    flat = _Flattened(ops, binding)
    outputs = {number for number, alive in enumerate(binding.alive) if alive}
    live_ops = sorted({flat.origins[position] for position in _live(flat.steps, outputs)})
    steps = list(_with_constants_inlined(flat.steps, flat.filled, outputs))
    live = _live(steps, outputs)
    steps = [steps[position] for position in live]
    names = [ops[flat.origins[position]][0].name for position in live]
    if not on_gpu:  # there, the extra launches would cost more than the passes that they save
        turned = list(alternate(steps, flat.add_temporary))
        steps, names = [step for _, step in turned], [names[position] for position, _ in turned]
    steps, labels = _fused(steps, names, outputs, most_buffers)

    if on_gpu:
        launches = [launch.describe(*one, on_gpu=True) for one in zip(steps, labels, strict=True)]
    else:
        pieces = forward_copies(steps, flat.fresh.keys() - outputs)
        launches = [one for p in pieces for one in _on_cpu(p, labels[p.origin], flat.add_temporary)]
    unseen = {operand: n for operand, n in flat.fresh.items() if operand not in outputs}
    stored = sorted({operand for one in launches for operand in one.operands} - unseen.keys())
    launches, scratch = _share_scratch(launches, unseen, len(binding.cells))
    mutates = any(ops[position][0].mutated for position in live_ops)
    return Plan(launches, len(binding.cells), stored, scratch, flat.sizes, live_ops, mutates)


def _fused(
    steps: list[Step], names: list[str], outputs: set[int], most_buffers: int
) -> tuple[list[Step], list[str]]:
    """One step for each kernel, and its label."""
    fused, labels, needed = [], [], set(outputs)
    for group in reversed(fusion.fuse(steps, outputs, most_buffers)):
        step = launch.combine(group, needed.__contains__)
        if step.writes:
            needed.update(walk.operand for walk in step.loads())
            words = (names[position].split(".")[1].strip("_") for position in sorted(group.steps))
            fused.append(step)
            labels.append("_".join(dict.fromkeys(words)))
    return fused[::-1], labels[::-1]


def _on_cpu(piece: Piece, label: str, temporary: Callable[[int], int]) -> list[Launch]:
    if piece.is_part:
        return [launch.describe_part(piece.step, label)]
    steps = with_operands_in_rows(piece.step, temporary)
    return [launch.describe(step, label, on_gpu=False) for step in steps]


class _Flattened:
    """All steps of the ops, with operands and scalars numbered across them."""

    def __init__(self, ops: Sequence[PendingOp], binding: Binding) -> None:
        self.steps: list[Step] = []
        self.origins: list[int] = []
        self.sizes: list[Any] = []
        self.fresh: dict[int, int] = {}
        self.filled: set[int] = set()  # steps that write the whole of a new result
        self._binding = binding
        self._temporaries = itertools.count(len(binding.cells))
        self._first_scalar = 0
        for position, op in enumerate(ops):
            self._add(op)
            self.origins += [position] * (len(self.steps) - len(self.origins))

    def add_temporary(self, nbytes: int) -> int:
        operand = next(self._temporaries)
        self.fresh[operand] = nbytes
        return operand

    def _add(self, op: PendingOp) -> None:
        recipe, cells, offsets, scalars = op
        numbers = dict(enumerate(self._binding.cells[cell] for cell in cells))
        shifts = {
            i: (offsets[i] if offsets else 0) - self._binding.bases[numbers[i]] for i in numbers
        }
        numbers |= {operand: self.add_temporary(n) for operand, n in recipe.temporaries.items()}
        self.fresh |= {numbers[operand]: n for operand, n in recipe.created.items()}
        first_size = len(self._binding.scalars) + len(self.sizes)

        def place(walk: Walk) -> Walk:
            if not is_memory(walk):
                return walk
            shift = shifts.get(walk.operand, 0) // ITEMSIZE[walk.dtype]
            return Walk(numbers[walk.operand], walk.dtype, walk.offset + shift, walk.strides)

        def slot(node: Node) -> Node:
            if node.op != "scalar":
                return node
            given = node.attr >= 0
            return node._replace(
                attr=self._first_scalar + node.attr if given else first_size - node.attr - 1
            )

        if len(recipe.steps) == 1 and recipe.created:
            self.filled.add(len(self.steps))
        for step in recipe.steps:
            self.steps.append(step._replace(nodes=tuple(map(slot, step.nodes))).with_walks(place))
        self._first_scalar += len(scalars)
        self.sizes += recipe.sizes


def _with_constants_inlined(
    steps: list[Step], filled: set[int], outputs: set[int]
) -> Iterator[Step]:
    """A tensor that holds one value everywhere is read as that value, through any view."""
    uniform: dict[int, Step] = {}
    for position, step in enumerate(steps):
        sources = {
            operand: uniform[operand]
            for operand in uniform.keys() & {walk.operand for walk in step.loads()}
            # One that is stored anyway had better share this step's kernel.
            if operand not in outputs or math.prod(uniform[operand].sizes) != math.prod(step.sizes)
        }
        if sources:
            step = _inline(step, sources)
        for write in step.writes:
            uniform.pop(write.walk.operand, None)
        if position in filled and len(step.walks()) == 1 and len(step.nodes) <= 8:
            uniform[step.writes[0].walk.operand] = step
        yield step


def _inline(step: Step, uniform: dict[int, Step]) -> Step:
    nodes = NodeList()

    def known(node: Node) -> int | None:
        source = uniform.get(node.attr.operand) if node.op == "load" else None
        if source is None or source.writes[0].walk.dtype != node.dtype:
            return None
        return nodes.extend(source.nodes)[source.writes[0].value]

    moved = nodes.extend(step.nodes, known)
    kept, writes = nodes.finish([renumbered(write, moved.__getitem__) for write in step.writes])
    return step._replace(nodes=kept, writes=writes)


def _live(steps: Sequence[Step], outputs: set[int]) -> list[int]:
    needed, live = set(outputs), []
    for position in reversed(range(len(steps))):
        if any(write.walk.operand in needed for write in steps[position].writes):
            needed.update(walk.operand for walk in steps[position].loads())
            live.append(position)
    return live[::-1]


def _share_scratch(
    launches: list[Launch], sizes: dict[int, int], first: int
) -> tuple[list[Launch], list[int]]:
    """Put values that no tensor will see in scratch buffers, shared where their lives allow."""
    last_use = {operand: i for i, one in enumerate(launches) for operand in one.operands}
    scratch: list[int] = []
    free: list[int] = []
    placed: dict[int, int] = {}
    result = []
    for position, one in enumerate(launches):
        own = [operand for operand in dict.fromkeys(one.operands) if operand in sizes]
        for operand in (operand for operand in own if operand not in placed):
            if not free:
                free.append(len(scratch))
                scratch.append(0)
            placed[operand] = min(free, key=lambda i: abs(scratch[i] - sizes[operand]))
            free.remove(placed[operand])
            scratch[placed[operand]] = max(scratch[placed[operand]], sizes[operand])
        free += [placed[operand] for operand in own if last_use[operand] == position]
        operands = tuple(first + placed[o] if o in placed else o for o in one.operands)
        result.append(one._replace(operands=operands))
    return result, scratch
