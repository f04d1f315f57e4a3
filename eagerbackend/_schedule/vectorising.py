"""Chooses the dimension along which a CPU kernel uses vectors, and lays small operands out for it.

In ``((x[:, None] - centres) ** 2).sum(-1)`` the rows are too short to fill vectors. Run across the
centres instead, the kernel needs them transposed, which is cheap since it reads each many times.
"""

import math
from collections.abc import Callable

from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.sizes import hint
from eagerbackend._ir.step import IndexMap, Step, contiguous_strides, copy_step, is_memory

SHORT_ROW = 4
_SHORT_REDUCTION = 32  # up to this, combining a vector's lanes costs more than filling them
_VECTOR = 16
_LONG = 256
_FEWEST_POINTS = 1 << 15
_FEWEST_USES = 4


def vector_order(step: Step) -> list[int]:
    """The last dimension is vectorised, and the last two are tiled."""
    order = list(range(len(step.sizes)))
    is_cut_scan = sum(step.reduced) > 1 and any(node.op == "scan" for node in step.nodes)
    if step.is_irregular or is_cut_scan:  # writes that collide, and terms, have to keep their order
        return order
    order.append(order.pop(_vector_dimension(step)))
    for load in step.loads():
        if 1 in load.strides and load.strides[order[-1]] not in (0, 1) and not any(step.reduced):
            order.remove(across := load.strides.index(1))
            order.insert(-1, across)
            break
    return order


def _vector_dimension(step: Step) -> int:
    sizes, dims = step.sizes, range(len(step.sizes))
    if any(node.op == "scan" and node.attr == "logsum" for node in step.nodes):
        # Along its row, each costly term would wait for the one before.
        return next((d for d in reversed(dims) if not step.reduced[d] and sizes[d] > 3), dims[-1])
    if step.reduced[-1] and sizes[-1] <= _SHORT_REDUCTION and step.parts == 1 and is_large(step):
        wide = (dim for dim in reversed(dims) if not step.reduced[dim] and sizes[dim] >= _VECTOR)
        costs = {dim: _cost_along(step, dim) for dim in wide}
        # A row that fills a vector is only worth leaving if little has to be read with a stride.
        if costs and (sizes[-1] < _VECTOR or min(costs.values()) < 0.5):
            return min(costs, key=costs.__getitem__)
    if len(sizes) == 1 or sizes[-1] > SHORT_ROW:
        return dims[-1]
    longest = max(dims, key=sizes.__getitem__)
    return longest if sizes[longest] >= _LONG else dims[-1]


def is_large(step: Step) -> bool:
    return math.prod(step.sizes) >= _FEWEST_POINTS


def _cost_along(step: Step, dim: int) -> float:
    """For each point: elements that are moved one at a time, and lanes that stay idle."""
    strided = (w for w in step.index_maps() if is_memory(w) and w.strides[dim] not in (0, 1))
    size = hint(step.sizes[dim])
    # Rows that data picks are contiguous, but lie apart.
    rows = sum(n.op == "load" and bool(n.args) and n.attr.strides[-1] == 1 for n in step.nodes)
    return rows + -size % _VECTOR / size + sum(1 / hint(_uses(step, access)) for access in strided)


def _uses(step: Step, access: IndexMap) -> int:
    return math.prod(n for n, stride in zip(step.sizes, access.strides, strict=True) if not stride)


def with_operands_in_rows(step: Step, temporary: Callable[[int], int]) -> list[Step]:
    """The step, after a copy of each operand that it would read many times with a stride."""
    if all(all(load.strides) for load in step.loads()) or math.prod(step.sizes) == 1:
        return [step]
    given, step = step, step.reordered(range(len(step.sizes)))
    order, written = vector_order(step), {write.operand for write in step.writes}
    copies, moved = [], {}
    for access in step.loads():
        is_strided = access.strides[order[-1]] not in (0, 1)
        is_reused = is_strided and _uses(step, access) >= _FEWEST_USES
        if is_reused and access.operand not in written | step.gathered and is_large(step):
            dims = [dim for dim in order if access.strides[dim]]
            sizes = tuple(step.sizes[dim] for dim in dims)
            operand = temporary(math.prod(sizes) * ITEMSIZE[access.dtype])
            target = IndexMap(operand, access.dtype, 0, contiguous_strides(sizes))
            source = access._replace(strides=tuple(access.strides[dim] for dim in dims))
            copies.append(copy_step(sizes, source, target))
            along = dict(zip(dims, target.strides, strict=True))
            moved[access] = target._replace(strides=tuple(along.get(d, 0) for d in sorted(order)))
    return [*copies, step.with_maps(lambda access: moved.get(access, access)) if copies else given]
