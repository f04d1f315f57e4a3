"""Makes one copy of two in a row, as a `reshape` of a permuted tensor before an `einsum` makes."""

import itertools
from collections import Counter
from collections.abc import Container, Sequence

from eagerbackend._ir.step import Axis, IndexMap, Step, divide_each_other


def shorten(steps: Sequence[Step], unseen: Container[int]) -> dict[int, Step]:
    """The steps that are left, by position. Nothing else reads the operands in `unseen`."""
    uses = Counter(operand for step in steps for operand in {w.operand for w in step.index_maps()})
    left: dict[int, Step] = {}
    last_write: dict[int, int] = {}
    for position, step in enumerate(steps):
        written = {write.operand for write in step.writes}
        between = step.nodes[0].attr.operand if _is_copy(step) else None
        if between in last_write and between in unseen and uses[between] == 2:
            earlier = left[first := last_write[between]]
            source = earlier.nodes[0].attr.operand if _is_copy(earlier) else None
            is_current = source is not None and last_write.get(source, -1) < first
            is_apart = written.isdisjoint({source, between})
            if is_current and is_apart and (both := _composed(earlier, step)):
                step = both
                del left[first]
        left[position] = step
        last_write |= dict.fromkeys(written, position)
    return left


def _is_copy(step: Step) -> bool:
    """From one operand to one other. That of complex numbers moves two parts side by side."""
    if any(step.reduced) or step.is_irregular or any(n.op != "load" or n.args for n in step.nodes):
        return False
    sides = step.loads(), (write.index_map for write in step.writes)
    return all(len({(w.operand, w.strides) for w in maps}) == 1 for maps in sides)


def _composed(first: Step, second: Step) -> Step | None:
    """If the second reads just what the first wrote, and their dimensions can be cut alike."""
    values = {write.index_map[1:3]: write.value for write in first.writes}  # by dtype and offset
    if any(load[1:3] not in values for load in second.loads()):
        return None
    sides = (first, first.writes[0].index_map), (second, second.nodes[0].attr)
    own, other = (_edges(*side) for side in sides)
    if not (own and other and own[0] == other[0] and own[-1] == other[-1]):
        return None
    if not divide_each_other(cuts := sorted({*own, *other})):
        return None
    first, second = (step.on_axes(_axes(step, access, cuts)) for step, access in sides)
    nodes = tuple(first.nodes[values[load[1:3]]] for load in second.loads())
    return second._replace(nodes=nodes).reordered(second.writes[0].index_map.memory_order)


def _edges(step: Step, access: IndexMap) -> list[int]:
    """The strides in ascending order, and the end of the last. None are given if there are gaps."""
    dims = sorted((s, n) for s, n in zip(access.strides, step.sizes, strict=True) if n != 1)
    edges = [stride for stride, _ in dims[:1]] + [stride * size for stride, size in dims]
    is_dense = all(stride == edge > 0 for (stride, _), edge in zip(dims, edges, strict=False))
    return edges if is_dense else []


def _axes(step: Step, access: IndexMap, cuts: list[int]) -> list[Axis]:
    return [
        Axis(high // low, False, dim, low // stride)
        for low, high in itertools.pairwise(cuts)
        for dim, stride in enumerate(access.strides)
        if stride <= low < stride * step.sizes[dim]
    ]
