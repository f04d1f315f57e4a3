"""How many workgroups a GPU kernel takes, and how much work each of them is."""

import math

from eagerbackend._core.kernel import (
    GPU_ATTENTION_TILE,
    GPU_SMALL_TEAM,
    GPU_WORKGROUP,
    Geometry,
    Kernel,
    cost_of,
    sides_of,
)
from eagerbackend._core.sizes import larger


def schedule(kernel: Kernel, geometry: Geometry) -> list[int]:
    """The first workgroup, the end of them, roughly the instructions of each, and the threads of
    a team."""
    sizes, node, team = geometry.sizes, kernel.contraction, 1
    if node is None:
        rows = math.prod(n for n, reduced in zip(sizes, kernel.reduced, strict=True) if not reduced)
        if kernel.has_teams and math.prod(sizes) >= 2 * GPU_WORKGROUP * rows:
            team = GPU_WORKGROUP
        elif kernel.has_teams and sizes[-1] >= 2 * GPU_SMALL_TEAM:
            team = GPU_SMALL_TEAM
        groups = -(-rows * geometry.parts * team // GPU_WORKGROUP)
        cost = 8 + sum(map(cost_of, kernel.nodes))
    elif node.op == "product":
        batch, rows, columns = (math.prod(sizes[d] for d in dims) for dims in sides_of(kernel))
        groups, cost = geometry.parts * batch * -(-rows // node.attr) * -(-columns // node.attr), 2
    else:
        batch, heads, members, queries, keys, _ = sizes
        rows, repeats = (keys, 1) if node.attr[0] == "keys" else (queries, members)
        groups, cost = batch * heads * repeats * -(-rows // GPU_ATTENTION_TILE), 8
    return [0, groups, larger(math.prod(sizes) * cost // groups, 1), team]
