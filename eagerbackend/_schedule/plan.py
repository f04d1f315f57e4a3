"""From a cluster of ops to the launches that compute it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from eagerbackend._core.kernel import Node
from eagerbackend._core.sizes import hint, larger
from eagerbackend._core.target import Target
from eagerbackend._ir.recipe import Op
from eagerbackend._ir.step import NodeList, Step, renumbered
from eagerbackend._schedule import fusion, launch, tasks
from eagerbackend._schedule.decoding import decode_in_products
from eagerbackend._schedule.double_buffering import alternate
from eagerbackend._schedule.flattening import Flattened
from eagerbackend._schedule.forwarding import Piece, forward_copies
from eagerbackend._schedule.interleaving import unrolled
from eagerbackend._schedule.kept_panels import with_kept_panels
from eagerbackend._schedule.launch import Launch
from eagerbackend._schedule.layouts import Image
from eagerbackend._schedule.vectorising import with_operands_in_rows


class Plan(NamedTuple):
    """A launch's operands number the cluster's cells and then `scratch`, which are byte counts. Its
    scalars number those of the ops and then `numbers`. The last scratch buffers are `prepared`:
    each is made of one cell, by some of the launches, and may be optional."""

    launches: list[Launch]
    stored_cells: list[int]
    scratch: list[int]
    numbers: list[Any]
    prepared: list[tuple[int, list[int], bool]]


def make_plan(
    ops: Sequence[Op], wanted: Sequence[bool], images: dict[int, Image], target: Target
) -> Plan:
    """`wanted` says for each cell whether its values are needed afterwards. `images` are the cells
    that are turned."""
    flat = Flattened(ops, len(wanted), images)
    outputs = {slot for slot, is_wanted in enumerate(wanted) if is_wanted}
    steps = list(_with_constants_inlined(flat.steps, flat.filled, outputs))
    decoded = list(decode_in_products(steps, outputs, target, flat.add_temporary))
    live = tasks.live_positions(*fusion.operands_of([step for _, step in decoded]), outputs)
    steps, names = [decoded[p][1] for p in live], [flat.names[decoded[p][0]] for p in live]
    if target.is_host:  # a GPU's extra launches would cost more than the passes that they save
        turned = list(alternate(steps, flat.add_temporary))
        steps, names = [step for _, step in turned], [names[position] for position, _ in turned]
    steps, labels = _fused(steps, names, outputs, target)

    if target.is_gpu:
        launches = [launch.describe(*one, target) for one in zip(steps, labels, strict=True)]
    else:
        pieces = forward_copies(steps, flat.fresh.keys() - outputs)
        launches = [one for p in pieces for one in _on_cpu(p, labels[p.origin], flat, target)]
    unseen = {operand: n for operand, n in flat.fresh.items() if operand not in outputs}
    stored = sorted({operand for one in launches for operand in one.operands} - unseen.keys())
    prepared = _prepared(launches, flat.prepared, len(wanted))
    launches, scratch = _share_scratch(launches, unseen, [*prepared], len(wanted))
    copies = [(*made, operand in flat.optional) for operand, made in prepared.items()]
    return Plan(launches, stored, scratch, flat.numbers, copies)


def _prepared(
    launches: list[Launch], sources: dict[int, int], cell_count: int
) -> dict[int, tuple[int, list[int]]]:
    """Those of the temporaries whose launches do nothing else, with their source and launches."""
    found = {}
    for operand, source in sources.items():
        makers = [number for number, one in enumerate(launches) if operand in one.written]
        own = [launches[number] for number in makers]
        is_alone = all({*one.operands} <= {operand, source} and not one.scalars for one in own)
        if is_alone and source < cell_count and any(source in one.operands for one in own):
            found[operand] = source, makers
    return found


def _fused(
    steps: list[Step], names: list[str], outputs: set[int], target: Target
) -> tuple[list[Step], list[str]]:
    """One step for each kernel, and its label."""
    fused, labels, needed = [], [], set(outputs)
    for group in reversed(fusion.fuse(steps, outputs, target)):
        step = launch.combine(group, needed.__contains__)
        if step.writes:
            needed.update(load.operand for load in step.loads())
            words = (names[position].split(".")[1].strip("_") for position in sorted(group.steps))
            fused.append(step)
            labels.append("_".join(dict.fromkeys(words)))
    return fused[::-1], labels[::-1]


def _on_cpu(piece: Piece, label: str, flat: Flattened, target: Target) -> list[Launch]:
    if piece.is_part:
        return [launch.describe_part(piece.step, label, target)]
    if piece.step.contractions:
        steps = with_kept_panels(piece.step, flat, target)
    else:
        steps = with_operands_in_rows(piece.step, flat.add_temporary)
    return [launch.describe(unrolled(step), label, target) for step in steps]


def _with_constants_inlined(
    steps: list[Step], filled: set[int], outputs: set[int]
) -> Iterator[Step]:
    """A tensor that holds one value everywhere is read as that value, through any view."""
    uniform: dict[int, Step] = {}
    for position, step in enumerate(steps):
        sources = {
            operand: uniform[operand]
            for operand in uniform.keys() & {load.operand for load in step.loads()}
            # One that is stored anyway had better share this step's kernel.
            if operand not in outputs or math.prod(uniform[operand].sizes) != math.prod(step.sizes)
        }
        if sources and not step.contractions:
            step = _inline(step, sources)
        for write in step.writes:
            uniform.pop(write.operand, None)
        if position in filled and len(step.index_maps()) == 1 and len(step.nodes) <= 8:
            uniform[step.writes[0].operand] = step
        yield step


def _inline(step: Step, uniform: dict[int, Step]) -> Step:
    nodes = NodeList()

    def known(node: Node) -> int | None:
        source = uniform.get(node.attr.operand) if node.op == "load" else None
        if source is None or source.writes[0].index_map.dtype != node.dtype:
            return None
        return nodes.extend(source.nodes)[source.writes[0].value]

    moved = nodes.extend(step.nodes, known)
    kept, writes = nodes.finish([renumbered(write, moved.__getitem__) for write in step.writes])
    return step._replace(nodes=kept, writes=writes)


def _share_scratch(
    launches: list[Launch], sizes: dict[int, int], apart: list[int], first: int
) -> tuple[list[Launch], list[int]]:
    """Put values that no tensor will see in scratch buffers, shared where their lives allow. Those
    that stay `apart` come last."""
    last_use = {operand: i for i, one in enumerate(launches) for operand in one.operands}
    scratch: list[int] = []
    free: list[int] = []
    placed: dict[int, int] = {}
    for position, one in enumerate(launches):
        own = [o for o in dict.fromkeys(one.operands) if o in sizes and o not in apart]
        for operand in (operand for operand in own if operand not in placed):
            if not free:
                free.append(len(scratch))
                scratch.append(0)
            placed[operand] = min(free, key=lambda i: abs(hint(scratch[i]) - hint(sizes[operand])))
            free.remove(placed[operand])
            scratch[placed[operand]] = larger(scratch[placed[operand]], sizes[operand])
        free += [placed[operand] for operand in own if last_use[operand] == position]
    placed |= {operand: number for number, operand in enumerate(apart, len(scratch))}
    moved = [
        one._replace(operands=tuple(first + placed[o] if o in placed else o for o in one.operands))
        for one in launches
    ]
    return moved, scratch + [sizes[operand] for operand in apart]
