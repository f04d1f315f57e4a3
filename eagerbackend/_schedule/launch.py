"""Turns a fused group into a kernel description and the values that one launch of it needs."""

from collections.abc import Callable
from typing import NamedTuple

from eagerbackend._core.contraction import Convolution
from eagerbackend._core.kernel import DYNAMIC, NO_BUFFER, Access, Geometry, Kernel, Node, Store
from eagerbackend._core.target import Target
from eagerbackend._ir.step import Axis, IndexMap, NodeList, Step, Write, is_memory, renumbered
from eagerbackend._schedule import convolutions
from eagerbackend._schedule.fusion import Group
from eagerbackend._schedule.vectorising import vector_order


class Launch(NamedTuple):
    """`operands` and `scalars` say where each buffer and scalar of the kernel comes from."""

    kernel: Kernel
    geometry: Geometry
    operands: tuple[int, ...]
    scalars: tuple[int, ...]
    label: str

    @property
    def written(self) -> set[int]:
        accesses = self.kernel.accesses
        return {self.operands[accesses[store.access].buffer] for store in self.kernel.stores}


def combine(group: Group, is_needed: Callable[[int], bool]) -> Step:
    """The group as one step, in which values pass in registers and only needed ones are stored."""
    nodes = NodeList()
    latest: dict[IndexMap, Write] = {}

    def forwarded(node: Node) -> int | None:
        return latest[node.attr].value if node.op == "load" and node.attr in latest else None

    for _, step in sorted(group.steps.items()):
        moved = nodes.extend(step.nodes, forwarded)
        latest |= {write.index_map: renumbered(write, moved.__getitem__) for write in step.writes}
    writes = [write for write in latest.values() if is_needed(write.operand)]
    if writes and group.stands_alone:  # its kernel writes all of them
        writes = list(latest.values())
    return Step(group.sizes, group.reduced, group.parts, *nodes.finish(writes))


def describe(step: Step, label: str, target: Target) -> Launch:
    if step.contractions and isinstance(step.contractions[0].attr, Convolution):
        step, kinds = convolutions.arranged(step)
        return _numbered(step, label, kinds)
    if step.contractions:
        return (_contraction_on_gpu if target.is_gpu else _contraction_on_cpu)(step, label)
    if not any(node.op in ("reduce", "scan") for node in step.nodes) and not step.is_irregular:
        step = _without_idle_dimensions(step)
    step = step.reordered(range(len(step.sizes)))
    if not step.sizes:  # one point, which the kernel of a contiguous vector can do
        step = step.with_maps(lambda access: access._replace(strides=(1,)))
        step = step._replace(sizes=(1,), reduced=(False,))
    if target.is_host:
        step = step.reordered(vector_order(step))
    return _as_it_stands(step, label, target)


def _contraction_on_gpu(step: Step, label: str) -> Launch:
    """A product's zero strides tell its rows from its columns, and its unit ones how to read it."""
    is_product = step.contractions[0].op == "product"

    def kinds(access: IndexMap) -> list[int]:
        return [int(s) if is_product and s in (0, 1) else DYNAMIC for s in access.strides]

    return _numbered(step.reordered(range(len(step.sizes))) if is_product else step, label, kinds)


def _contraction_on_cpu(step: Step, label: str) -> Launch:
    """A product's iteration space becomes (depth, *outer, rows, columns). Attention's stays."""
    products = [node for node in step.contractions if node.op == "product"]
    if products:
        step = step.reordered(sorted(range(len(step.sizes)), key=lambda d: not step.reduced[d]))
        axes = list(map(Axis, step.sizes, step.reduced, range(len(step.sizes))))
        depth, rights = sum(step.reduced), step.maps_under(*(node.args[1] for node in products))
        is_batch = any(w.strides[-2] for w in rights)
        if is_batch and any(step.nodes[node.args[1]].op != "load" for node in products):
            # Packed elements have cut the columns, whose outer part becomes a batch.
            kept = range(depth, len(axes) - 1)
            if rows := [dim for dim in kept if not any(w.strides[dim] for w in rights)]:
                axes.insert(-1, axes.pop(rows[-1]))
                is_batch = False
        if len(axes) == depth + 1 or is_batch:
            axes.insert(-1, Axis(1, False, None))
        if len(axes) == depth + 2:
            axes.insert(depth, Axis(1, False, None))
        step = step.on_axes(axes)
    rank = len(step.sizes)
    inner = (*range(sum(step.reduced)), rank - 2, rank - 1) if products else (4, 5)
    arguments = [arg for node in step.contractions for arg in node.args]
    operands = step.maps_under(*arguments)
    decoded = step.maps_under(*(arg for arg in arguments if step.nodes[arg].args))

    def kinds(access: IndexMap) -> list[int]:
        known = inner if access in operands else (*inner[:-2], rank - 1)
        strides, fixed = enumerate(access.strides), (0, 1, 2) if access in decoded else (0, 1)
        return [int(s) if dim in known and s in fixed else DYNAMIC for dim, s in strides]

    return _numbered(step, label, kinds)


def describe_part(step: Step, label: str, target: Target) -> Launch:
    """For a CPU. The parts of a step share a kernel, whatever their sizes and their sources."""
    first = 1 + max(access.operand for access in step.index_maps())
    nodes, operands = list(step.nodes), {}
    for position, node in enumerate(nodes):
        if node.op == "load":
            operands[first + position] = node.attr.operand
            nodes[position] = node._replace(attr=node.attr._replace(operand=first + position))
    launch = _as_it_stands(step._replace(nodes=tuple(nodes)), label, target)
    return launch._replace(operands=tuple(operands.get(one, one) for one in launch.operands))


def _as_it_stands(step: Step, label: str, target: Target) -> Launch:
    step = _padded(step, target)
    transposed = [] if target.is_gpu else _transposed_loads(step)

    def kinds(access: IndexMap) -> list[int]:
        pairs = zip(access.strides, step.reduced, strict=True)
        found = [0 if reduced and not stride else DYNAMIC for stride, reduced in pairs]
        if target.is_host and access.strides[-1] in ((0, 1) if access in transposed else (0, 1, 2)):
            found[-1] = int(access.strides[-1])
        if access in transposed:
            found[-2] = 1
        return found

    return _numbered(step, label, kinds)


def _numbered(step: Step, label: str, kinds: Callable[[IndexMap], list[int]]) -> Launch:
    """`kinds` says which strides of an index map are part of the kernel's code."""
    maps = {access: position for position, access in enumerate(dict.fromkeys(step.index_maps()))}
    buffers = list(dict.fromkeys(access[:2] for access in maps if is_memory(access)))
    scalars = [node for node in step.nodes if node.op == "scalar"]

    def numbered(node: Node) -> Node:
        if node.op == "scalar":
            return node._replace(attr=scalars.index(node))
        return node._replace(attr=maps[node.attr]) if isinstance(node.attr, IndexMap) else node

    def in_code(access: IndexMap) -> Access:
        buffer = buffers.index(access[:2]) if is_memory(access) else NO_BUFFER
        return Access(buffer, tuple(kinds(access)))

    kernel = Kernel(
        reduced=step.reduced,
        split=step.parts > 1,
        buffers=tuple(dtype for _, dtype in buffers),
        scalars=tuple(node.dtype for node in scalars),
        accesses=tuple(map(in_code, maps)),
        nodes=tuple(map(numbered, step.nodes)),
        stores=tuple(Store(maps[write.index_map], *write[1:]) for write in step.writes),
    )
    offsets, strides = tuple(w.offset for w in maps), tuple(w.strides for w in maps)
    return Launch(
        kernel,
        Geometry(step.parts, step.sizes, offsets, strides),
        tuple(operand for operand, _ in buffers),
        tuple(node.attr for node in scalars),
        label,
    )


def _without_idle_dimensions(step: Step) -> Step:
    """What is left of a group whose reduction nobody needs."""
    if any(step.reduced) and not any(
        stride and reduced
        for write in step.writes
        for stride, reduced in zip(write.index_map.strides, step.reduced, strict=True)
    ):
        sizes = (1 if reduced else n for n, reduced in zip(step.sizes, step.reduced, strict=True))
        return step._replace(sizes=tuple(sizes), parts=1)
    return step


def _transposed_loads(step: Step) -> list[IndexMap]:
    """Loads worth turning round tile by tile; each takes room on the kernel's stack."""
    if any(step.reduced) or step.is_irregular or len(step.sizes) < 2:
        return []
    stored = [write.index_map for write in step.writes]
    across = (w for w in step.loads() if w.strides[-2] == 1 and w.strides[-1] not in (0, 1))
    gathered = step.gathered
    found = [load for load in across if load not in stored and load.operand not in gathered][:3]
    rows, columns = step.sizes[-2:]
    return found if found and rows >= 8 and columns >= 8 and rows * columns >= 1024 else []


def _padded(step: Step, target: Target) -> Step:
    """Leading dimensions of size 1 let shapes of several ranks share a kernel."""
    rank, kept = len(step.sizes), step.reduced.count(False)
    if any(step.reduced):
        extra = max(2 - kept, 0)
    else:  # a GPU pays for each dimension in every thread, a CPU once a tile
        extra = 0 if target.is_gpu and rank <= 2 else max(4 - rank, 0)
    own = map(Axis, step.sizes, step.reduced, range(rank))
    return step.on_axes([Axis(1, False, None)] * extra + list(own))
