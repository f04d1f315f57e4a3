"""How many workgroups a GPU kernel takes, and how much work each of them is."""

import math

from eagerbackend._core.kernel import (
    GPU_BUSY_THREADS,
    GPU_WORKGROUP,
    Geometry,
    Kernel,
    attention_rows,
    cost_of,
    sides_of,
)
from eagerbackend._core.sizes import larger, smaller

_LEAST_STEPS = 4  # of a thread that shares a row, if there is work enough to fill a GPU
_LONG_ROW = 64  # a shorter one keeps its steps, since only a thread's own sum is compensated
_SEGMENT = 8  # so many neighbouring threads should read neighbours


def _threads_per_row(kernel: Kernel, rows: int, steps: int) -> int:
    """Powers of four, since each choice is a plan of its own."""
    if kernel.reduced[-1]:
        is_idle = steps >= _LONG_ROW and rows * steps < 2 * GPU_BUSY_THREADS
        wanted = steps if is_idle else steps // _LEAST_STEPS
    else:
        most = GPU_WORKGROUP // smaller(rows, _SEGMENT)
        wanted = smaller(smaller(steps // _LEAST_STEPS, GPU_BUSY_THREADS // rows), most)
    return next(size for size in (GPU_WORKGROUP, 64, 16, 4, 1) if size == 1 or wanted >= size)


def points_visited(kernel: Kernel, geometry: Geometry) -> int:
    """Bounded loops make one turn each, on average."""
    is_bounded, sides = kernel.first("bounded"), zip(geometry.sizes, kernel.reduced, strict=True)
    return math.prod(size for size, is_reduced in sides if not (is_bounded and is_reduced))


def workgroups(kernel: Kernel, geometry: Geometry) -> tuple[int, int, int]:
    """Their number, the threads of a row, and roughly the instructions of a workgroup."""
    sizes, node, per_row = geometry.sizes, kernel.contraction, 1
    if node is None:
        block = exchange.attr if (exchange := kernel.first("exchange")) else 1
        vectors = [1 if dim in kernel.few_rows else n for dim, n in enumerate(sizes)]
        vectors[-1] = (vectors[-1] // kernel.lanes + block - 1) // block * block
        rows = math.prod(n for n, flag in zip(vectors, kernel.reduced, strict=True) if not flag)
        rows *= geometry.parts
        if kernel.shares_rows:
            per_row = _threads_per_row(kernel, rows, math.prod(vectors) // rows)
        groups, cost = -(-rows * per_row // GPU_WORKGROUP), 8 + sum(map(cost_of, kernel.nodes))
    elif node.op == "product":
        batch, rows, columns = (math.prod(sizes[d] for d in dims) for dims in sides_of(kernel))
        side = node.attr.side
        groups, cost = geometry.parts * batch * -(-rows // side) * -(-columns // side), 2
    else:
        batch, heads, members, queries, keys, _ = sizes
        rows, repeats = (keys, 1) if node.attr.form == "keys" else (queries, members)
        groups, cost = batch * heads * repeats * -(-rows // attention_rows(kernel)), 8
        groups, cost = groups * geometry.parts * node.attr.slices, cost * node.attr.slices
    return groups, per_row, larger(points_visited(kernel, geometry) * cost // groups, 1)
