"""Channels that interleave in memory: the parts of complex numbers, colours, coordinates.

A CPU's vectors run across the pixels. A kernel that takes all channels of a pixel at once moves
whole vectors and shuffles them, where it would otherwise move one element at a time.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator

from eagerbackend._core.dtypes import FLOATS
from eagerbackend._core.kernel import NO_BUFFER, Geometry, Kernel, Node, cost_of
from eagerbackend._core.sizes import hint, hints
from eagerbackend._ir.step import IndexMap, NodeList, Step, Write, is_memory
from eagerbackend._schedule.vectorising import SHORT_ROW, is_large, vector_order

_MOST_CHANNELS = 8
_MOST_UNROLLED_COST = 800
_MOST_UNROLLED_MAPS = 64
_FEWEST_POINTS = 1 << 10  # smaller launches share the kernel that takes any layout


def unrolled(step: Step) -> Step:
    """With the work for each place along a short last dimension written out."""
    if step.parts > 1 or step.is_irregular or step.contractions or not is_large(step):
        return step
    given, step = step, step.reordered(range(len(step.sizes)))
    if step.sizes[-1] > SHORT_ROW or any(node.op == "scan" for node in step.nodes):
        return given
    if step.reduced[-1] and sum(step.reduced) > 1:
        return given
    along = vector_order(step)[-1]
    is_strided = (is_memory(w) and w.strides[along] not in (0, 1) for w in step.index_maps())
    if along == len(step.sizes) - 1 or not (step.gathered or any(is_strided)):
        return given
    step = _written_out(step)
    is_small = sum(map(cost_of, step.nodes)) <= _MOST_UNROLLED_COST
    return unrolled(step) if is_small and len(step.index_maps()) <= _MOST_UNROLLED_MAPS else given


def _written_out(step: Step) -> Step:
    nodes, places = NodeList(), range(step.sizes[-1])
    copies: list[list[int]] = []  # of each node, for each place

    def at(place: int, access: IndexMap) -> IndexMap:
        *outer, stride = access.strides
        return access._replace(offset=access.offset + place * stride, strides=tuple(outer))

    def copy(place: int, node: Node) -> int:
        attr = at(place, node.attr) if isinstance(node.attr, IndexMap) else node.attr
        return nodes.add(
            Node(node.op, node.dtype, tuple(copies[a][place] for a in node.args), attr)
        )

    for node in step.nodes:
        if node.op == "reduce" and step.reduced[-1]:
            copies.append([_reduced(nodes, node, copies[node.args[0]])] * len(places))
        else:
            copies.append([copy(place, node) for place in places])
    writes = {
        at(place, write.index_map): copies[write.value][place]
        for write in step.writes
        for place in places
    }
    finished = nodes.finish([Write(*write) for write in writes.items()])
    return Step(step.sizes[:-1], step.reduced[:-1], 1, *finished)


def _reduced(nodes: NodeList, reduction: Node, terms: list[int]) -> int:
    """As a loop would join the terms."""
    kind, dtype = reduction.attr, reduction.dtype

    def joined(total: int, term: int) -> int:
        if kind in ("sum", "prod"):
            return nodes.add(Node("add" if kind == "sum" else "mul", dtype, (total, term)))
        wins = nodes.add(Node("lt", "bool", (total, term) if kind == "max" else (term, total)))
        if dtype in FLOATS:
            wins = nodes.add(
                Node("or", "bool", (wins, nodes.add(Node("ne", "bool", (term, term)))))
            )
        return nodes.add(Node("where", dtype, (wins, term, total)))

    if kind == "sum" and dtype in FLOATS:  # no sum is -0
        terms = [nodes.add(Node("const", dtype, attr="0.0")), *terms]
    return functools.reduce(joined, terms)


def with_channels(kernel: Kernel, geometry: Geometry) -> Kernel:
    """It is told which of its accesses are channels, and the strides that shuffles can bridge."""
    if kernel.contraction or kernel.has_tiles:
        return kernel
    gathered = {node.attr for node in kernel.nodes if node.op == "load" and node.args}
    scattered = {store.access for store in kernel.stores if store.shift is not None}
    strided = [
        number
        for number, access in enumerate(kernel.accesses)
        if access.buffer != NO_BUFFER and number not in scattered
        if access.strides[-1] not in (0, 1) or number in gathered
    ]
    if not strided or math.prod(geometry.sizes) < _FEWEST_POINTS:
        return kernel
    accesses, runs = list(kernel.accesses), list(_runs(kernel, geometry, strided))
    for run in runs:
        stride = geometry.strides[run[0]][-1]
        if 2 < hint(stride) <= min(max(SHORT_ROW, 2 * len(run)), _MOST_CHANNELS):
            for number in run:
                kinds = accesses[number].strides
                accesses[number] = accesses[number]._replace(strides=(*kinds[:-1], int(stride)))
    channels = tuple(tuple(run) for run in runs if len(run) > 1)
    return kernel._replace(accesses=tuple(accesses), channels=channels)


def _runs(kernel: Kernel, geometry: Geometry, numbers: list[int]) -> Iterator[list[int]]:
    """Accesses that move together, each one element after the one before."""
    alike = defaultdict(list)
    for number in sorted(numbers, key=lambda number: hint(geometry.offsets[number])):
        alike[kernel.accesses[number], hints(geometry.strides[number])].append(number)
    for (_, strides), (first, *others) in alike.items():
        run, most = [first], min(abs(strides[-1]) or _MOST_CHANNELS, _MOST_CHANNELS)
        for number in others:
            gap = geometry.offsets[number] - geometry.offsets[run[-1]]
            is_next = len(run) < most and hint(gap) == 1
            # Only a run needs guards: accesses that are taken apart are right in any layout.
            if is_next and gap == 1 and geometry.strides[number] == geometry.strides[run[0]]:
                run.append(number)
            else:
                yield run
                run = [number]
        yield run
