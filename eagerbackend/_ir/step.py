"""A step: one pass over an iteration space of points that reads and writes strided memory."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from eagerbackend._core.kernel import CONTRACTIONS, NO_BUFFER, Accumulation, Node


class IndexMap(NamedTuple):
    """The element at ``offset + sum(coordinate * stride)`` of an operand."""

    operand: int
    dtype: str
    offset: int
    strides: tuple[int, ...]

    @property
    def memory_order(self) -> list[int]:
        """Its dimensions, outermost first."""
        return sorted(range(len(self.strides)), key=lambda dim: -abs(self.strides[dim]))


class Write(NamedTuple):
    """A kernel's `Store`, before its index map is split into code and launch-time numbers."""

    index_map: IndexMap
    value: int
    position_shift: int | None = None
    accumulate: Accumulation = False

    @property
    def operand(self) -> int:
        return self.index_map.operand


class Interval(NamedTuple):
    """A `range` whose ends may be traced sizes."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def holds(self, position: int) -> bool:
        return self.start <= position < self.stop


class Axis(NamedTuple):
    """Of a new iteration space: one move along it is `multiple` along `source` of the old."""

    size: int
    reduced: bool
    source: int | None
    multiple: int = 1


class Step(NamedTuple):
    """Load and index nodes carry an `IndexMap`. With several `parts` it writes partial results."""

    sizes: tuple[int, ...]
    reduced: tuple[bool, ...]
    parts: int
    nodes: tuple[Node, ...]
    writes: tuple[Write, ...]

    @property
    def is_irregular(self) -> bool:
        """Whether data decides where it writes."""
        return any(write.position_shift is not None for write in self.writes)

    @property
    def contractions(self) -> list[Node]:
        return [node for node in self.nodes if node.op in CONTRACTIONS]

    @property
    def is_elementwise(self) -> bool:
        """A convolution with one term has no reduced dimension either."""
        return not (any(self.reduced) or self.contractions or self.exchanges)

    @property
    def exchanges(self) -> bool:
        """Whether its points hand each other values along the last dimension, which must stay."""
        return any(node.op == "exchange" for node in self.nodes)

    @property
    def gathered(self) -> set[int]:
        """The operands that it reads where data decides."""
        return {node.attr.operand for node in self.nodes if node.op == "load" and node.args}

    def loads(self) -> Iterator[IndexMap]:
        return (node.attr for node in self.nodes if node.op == "load")

    def index_maps(self) -> list[IndexMap]:
        read = [node.attr for node in self.nodes if node.op in ("load", "index")]
        return [write.index_map for write in self.writes] + read

    def maps_under(self, *roots: int) -> list[IndexMap]:
        """Those of the loads and indices that these nodes are computed from."""
        under = nodes_under(self.nodes, roots)
        return [node.attr for node in under if type(node.attr) is IndexMap]

    def with_maps(self, change: Callable[[IndexMap], IndexMap]) -> "Step":
        # Planning spends much of its time here, and `_replace` is several times slower.
        nodes = [
            Node(*node[:3], change(node.attr)) if type(node.attr) is IndexMap else node
            for node in self.nodes
        ]
        writes = [Write(change(write.index_map), *write[1:]) for write in self.writes]
        return Step(*self[:3], tuple(nodes), tuple(writes))

    def on_axes(self, axes: Sequence[Axis]) -> "Step":
        def restride(access: IndexMap) -> IndexMap:
            old = access.strides
            strides = [0 if a.source is None else old[a.source] * a.multiple for a in axes]
            return IndexMap(*access[:3], tuple(strides))

        sizes, reduced = tuple([a.size for a in axes]), tuple([a.reduced for a in axes])
        return Step(sizes, reduced, *self.with_maps(restride)[2:])

    def narrowed(self, starts: Sequence[int], sizes: tuple[int, ...]) -> "Step":
        def shifted(access: IndexMap) -> IndexMap:
            offset = access.offset + sum(map(operator.mul, starts, access.strides))
            return IndexMap(*access[:2], offset, access.strides)

        return Step(sizes, *self.with_maps(shifted)[1:])

    def reordered(self, order: Iterable[int]) -> "Step":
        """Put the dimensions in this order, drop those of size 1 and join those that can be."""
        maps, axes = self.index_maps(), list[Axis]()
        for dim in order:
            size, reduced = self.sizes[dim], self.reduced[dim]
            if size == 1:
                continue
            outer = axes[-1].source if axes and axes[-1].reduced == reduced else None
            if outer is not None and all(w.strides[outer] == w.strides[dim] * size for w in maps):
                size *= axes.pop().size
            axes.append(Axis(size, reduced, dim))
        return self.on_axes(axes)


class NodeList:
    """Builds a list of nodes in which no node stands twice."""

    def __init__(self) -> None:
        self._positions: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        return self._positions.setdefault(node, len(self._positions))

    def extend(
        self, nodes: Iterable[Node], replace: Callable[[Node], int | None] = lambda _: None
    ) -> list[int]:
        """Add another list's nodes, but for those that `replace` knows; return where each went."""
        moved: list[int] = []
        for node in nodes:
            known = replace(node)
            if known is None:
                args = tuple([moved[arg] for arg in node.args])
                known = self.add(Node(node.op, node.dtype, args, node.attr))
            moved.append(known)
        return moved

    def finish(self, writes: Sequence[Write]) -> tuple[tuple[Node, ...], tuple[Write, ...]]:
        """The nodes that `writes` need, and the writes renumbered."""
        nodes = list(self._positions)
        needed = {n for w in writes for n in (w.value, w.position_shift) if n is not None}
        for position in reversed(range(len(nodes))):
            if position in needed:
                needed.update(nodes[position].args)
        moved = {old: new for new, old in enumerate(sorted(needed))}
        kept = (nodes[i]._replace(args=tuple(moved[a] for a in nodes[i].args)) for i in moved)
        return tuple(kept), tuple(renumbered(write, moved.__getitem__) for write in writes)


def nodes_under(nodes: Sequence[Node], roots: Iterable[int], but: str = "") -> list[Node]:
    """The roots and all that they are computed from, in order. It does not look inside `but`."""
    needed = set(roots)
    for position in reversed(range(len(nodes))):
        if position in needed and nodes[position].op != but:
            needed.update(nodes[position].args)
    return [nodes[position] for position in sorted(needed)]


def copy_step(sizes: tuple[int, ...], source: IndexMap, target: IndexMap) -> Step:
    load = Node("load", source.dtype, attr=source)
    step = Step(sizes, (False,) * len(sizes), 1, (load,), (Write(target, 0),))
    return step.reordered(range(len(sizes)))


def renumbered(write: Write, moved: Callable[[int], int]) -> Write:
    shift = None if write.position_shift is None else moved(write.position_shift)
    return Write(write.index_map, moved(write.value), shift, write.accumulate)


def cut_axes(
    sizes: Sequence[int], reduced: Sequence[bool], cuts: list[int], *, kept_only: bool = False
) -> list[Axis]:
    """The iteration space with a new dimension starting at each flat position in `cuts`."""
    axes, inner = [], 1
    for dim in reversed(range(len(sizes))):
        if kept_only and reduced[dim]:
            axes.append(Axis(sizes[dim], True, dim))
            continue
        own = [cut for cut in cuts if inner <= cut <= inner * sizes[dim]]
        axes += [
            Axis(hi // lo, reduced[dim], dim, lo // inner) for lo, hi in itertools.pairwise(own)
        ]
        inner *= sizes[dim]
    return axes[::-1]


def divide_each_other(ascending: Sequence[int]) -> bool:
    return all(high % low == 0 for low, high in itertools.pairwise(ascending))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def is_memory(access: IndexMap) -> bool:
    return access.operand != NO_BUFFER
