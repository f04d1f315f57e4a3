"""Computes a product's factor where it is read, in place of storing it.

A narrow weight is cast, unpacked and scaled by elementwise steps. Their expression takes the place
of the product's load, and the product's dimensions are cut as groups and packed elements require.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from eagerbackend._core.contraction import LEAST_DOTTED_DEPTH
from eagerbackend._core.dtypes import HALVES, ITEMSIZE, widened
from eagerbackend._core.kernel import NO_BUFFER, Node, cost_of
from eagerbackend._core.sizes import hints
from eagerbackend._core.target import Target
from eagerbackend._ir.step import (
    Axis,
    IndexMap,
    NodeList,
    Step,
    contiguous_strides,
    copy_step,
    is_memory,
    renumbered,
)

_MOST_PIECES = 8  # of a stack, as many as the nibbles of a word
_MOST_COST = 160
_MOST_LOADS = 6
_LOOPS = "gcd", "integer_pow", "recur_"
_MOST_REPEATS = 8  # a value that is used more often, as a group's scale is, is better stored
_RUN = 16  # elements of the CPU's widest vector
_MOST_TURNED_COLUMNS = 96  # of a product whose first factor is decoded. Its result is scattered


class _Block(NamedTuple):
    """Like steps that wrote side by side. Their number is its first dimension."""

    writers: list[int]
    sizes: tuple[int, ...]
    index_map: IndexMap


class _NeedsCut(Exception):
    def __init__(self, dim: int, inner: int) -> None:
        self.dim, self.inner = dim, inner


class _Unsuitable(Exception):
    """The factor has to be stored."""


def decode_in_products(
    steps: Sequence[Step], outputs: Container[int], target: Target, temporary: Callable[[int], int]
) -> Iterator[tuple[int, Step]]:
    """The new steps, each with the position of the one that it comes from. Those that are no longer
    read are still among them. `temporary` makes an operand of so many bytes."""
    history = _History(steps, outputs)
    for position, step in enumerate(steps):
        before: list[Step] = []
        for side in 1, 0:
            if (load := _factor(step, side, target)) is None:
                continue
            with contextlib.suppress(_Unsuitable):
                decoded = history.inlined(step, load, target)
                if target.is_gpu:
                    step = _for_gpu(decoded)
                else:
                    *before, step = _for_cpu(decoded if side else _turned(decoded), temporary)
                    break
        yield from ((position, one) for one in (*before, step))
        history.add(position)


def _factor(step: Step, side: int, target: Target) -> int | None:
    """The node that loads a factor. On a GPU, a product with few rows is a plain sum."""
    if not any(step.reduced):
        return None
    node = step.nodes[step.writes[0].value]
    if target.is_gpu and (node.op, node.attr) == ("reduce", "sum"):
        node = step.nodes[node.args[0]]
    elif node.op != "product" or (target.is_host and not node.attr.shares_kernels):
        return None
    if node.op not in ("product", "mul") or (target.is_host and node.dtype[0] != "f"):
        return None
    position = node.args[side]
    if step.nodes[position].op == "cast":
        position = step.nodes[position].args[0]
    return position if step.nodes[position].op == "load" and not step.nodes[position].args else None


class _History:
    """Which of the steps so far wrote to each operand."""

    def __init__(self, steps: Sequence[Step], outputs: Container[int]) -> None:
        self._steps, self._outputs, self._now = steps, outputs, 0
        self._writers: dict[int, list[int]] = defaultdict(list)

    def add(self, position: int) -> None:
        self._now = position + 1
        for operand in {write.operand for write in self._steps[position].writes}:
            self._writers[operand].append(position)

    def inlined(self, step: Step, load: int, target: Target) -> Step:
        """`step` with what was written in place of a load, if that has fewer bytes to read."""
        while True:
            try:
                return self._inlined(step, load, target)
            except _NeedsCut as cut:
                axes = list(map(Axis, step.sizes, step.reduced, itertools.count()))
                dim, (size, reduced) = cut.dim, axes[cut.dim][:2]
                outer = Axis(size // cut.inner, reduced, dim, cut.inner)
                axes[dim : dim + 1] = outer, Axis(cut.inner, reduced, dim)
                step = step.on_axes(axes)

    def _inlined(self, step: Step, load: int, target: Target) -> Step:
        nodes, stored = NodeList(), step.nodes[load].attr
        root = self._written(nodes, step, stored, self._now, _points(step, stored))
        if root is None:
            raise _Unsuitable
        own = nodes.finish([step.writes[0]._replace(value=root)])[0]
        loads = [node.attr for node in own if node.op == "load"]
        is_narrow = 4 * sum(_bytes(step, one) for one in loads) <= 3 * _bytes(step, stored)
        is_narrow &= any(node.op == "cast" for node in own)
        if not (is_narrow and 0 < len(loads) <= _MOST_LOADS and _cost(own) <= _MOST_COST):
            raise _Unsuitable
        nodes = NodeList()
        root = nodes.extend(own if target.is_gpu else _widened(own))[-1]
        moved = nodes.extend(step.nodes, lambda node: root if node is step.nodes[load] else None)
        kept, writes = nodes.finish([renumbered(w, moved.__getitem__) for w in step.writes])
        return step._replace(nodes=kept, writes=writes)

    def _written(
        self, nodes: NodeList, step: Step, load: IndexMap, time: int, points: int
    ) -> int | None:
        """The value that the step at `time` loaded, in the space of `step`, if it can be computed.
        The whole factor has so many `points`."""
        block = self._block(load.operand, time)
        if block is None or block.index_map.dtype != load.dtype:
            return None
        if _points(step, load) * _MOST_REPEATS < points:
            return None
        if (placed := _place(step, load, block)) is None:
            return None
        starts, axes = placed
        strides = tuple(axis.multiple if axis.source == 0 else 0 for axis in axes)
        inner = [axis._replace(source=axis.source - 1 if axis.source else None) for axis in axes]
        which = Node("index", "i32", attr=IndexMap(NO_BUFFER, "i32", starts[0], strides))
        result = None
        for number, writer in enumerate(block.writers):
            source = self._steps[writer]
            source = source.narrowed(starts[1:], source.sizes).on_axes(inner)
            value = self._value(nodes, source, writer, points)
            if result is not None:
                pair = nodes.add(which), nodes.add(Node("const", "i32", attr=repr(number)))
                is_own = nodes.add(Node("eq", "bool", pair))
                value = nodes.add(Node("where", load.dtype, (is_own, value, result)))
            result = value
        return result

    def _value(self, nodes: NodeList, step: Step, time: int, points: int) -> int:
        def loaded(node: Node) -> int | None:
            if node.op != "load":
                return None
            value = self._written(nodes, step, node.attr, time, points)
            if value is None and max(self._writers[node.attr.operand], default=-1) >= time:
                raise _Unsuitable  # it has been overwritten since
            return value

        return nodes.extend(step.nodes, loaded)[step.writes[0].value]

    def _block(self, operand: int, time: int) -> _Block | None:
        """What was last written to a temporary before `time`."""
        found: dict[int, int] = {}  # by offset
        earlier = [writer for writer in self._writers[operand] if writer < time]
        if operand in self._outputs or not earlier:
            return None
        last = self._steps[earlier[-1]]
        model = last.writes[0].index_map
        for writer in earlier[::-1][:_MOST_PIECES]:
            step = self._steps[writer]
            own = step.writes[0].index_map
            if not _is_cheap(step) or any(own.offset == offset for offset in found):
                break
            if (step.sizes, own.dtype, own.strides) != (last.sizes, model.dtype, model.strides):
                break
            found[own.offset] = writer
        offsets = sorted(found)
        gaps = [b - a for a, b in itertools.pairwise(offsets)] or [0]
        if not found or any(gap != gaps[0] for gap in gaps):
            return None
        whole = model._replace(offset=offsets[0], strides=(gaps[0], *model.strides))
        return _Block([found[offset] for offset in offsets], (len(found), *last.sizes), whole)


def _is_cheap(step: Step) -> bool:
    if not step.is_elementwise or len(step.writes) > 1 or step.is_irregular or step.gathered:
        return False
    return all(cost_of(node) <= 3 and not node.op.startswith(_LOOPS) for node in step.nodes)


def _place(step: Step, load: IndexMap, block: _Block) -> tuple[list[int], list[Axis]] | None:
    """Where in the block a load starts, and along which dimension of it each of its own runs."""
    sizes, strides = block.sizes, block.index_map.strides
    dims = [dim for dim in block.index_map.memory_order if sizes[dim] > 1]
    pairs = itertools.pairwise(dims)
    if any(strides[d] <= 0 for d in dims) or any(
        strides[a] < strides[b] * sizes[b] for a, b in pairs
    ):
        return None
    starts, rest = [0] * len(sizes), load.offset - block.index_map.offset
    if rest < 0:
        return None
    for dim in dims if rest else ():
        starts[dim], rest = divmod(rest, strides[dim])
    ends, axes = list(starts), []
    for own, (size, stride) in enumerate(zip(step.sizes, load.strides, strict=True)):
        if size == 1 or stride == 0:
            axes.append(Axis(size, step.reduced[own], None))
            continue
        source = next((dim for dim in dims if strides[dim] <= stride), None)
        if source is None or stride % strides[source]:
            return None
        multiple = 1 if stride == strides[source] else stride // strides[source]
        if multiple * (size - 1) >= sizes[source]:
            inner = sizes[source] // multiple
            if inner < 2 or sizes[source] % multiple or size % inner:
                return None
            raise _NeedsCut(own, inner)
        ends[source] += multiple * (size - 1)
        axes.append(Axis(size, step.reduced[own], source, multiple))
    is_inside = all(end < size for end, size in zip(ends, sizes, strict=True))
    return (starts, axes) if is_inside and not rest else None


def _points(step: Step, access: IndexMap) -> int:
    pairs = zip(hints(step.sizes), hints(access.strides), strict=True)
    return math.prod(size for size, stride in pairs if stride)


def _bytes(step: Step, access: IndexMap) -> int:
    return _points(step, access) * ITEMSIZE[access.dtype]


def _cost(nodes: Sequence[Node]) -> int:
    return sum(map(cost_of, nodes))


def _widened(nodes: Sequence[Node]) -> Sequence[Node]:
    """An expression in the type that it is multiplied in."""
    if nodes[-1].dtype not in HALVES:
        return nodes
    return [*nodes, Node("cast", widened(nodes[-1].dtype), (len(nodes) - 1,))]


def _turned(step: Step) -> Step:
    """With its factors exchanged, since a CPU decodes the second. Its few columns become rows."""
    number, nodes = step.writes[0].value, list(step.nodes)
    first, second = nodes[number].args
    kept = [dim for dim, reduced in enumerate(step.reduced) if not reduced]
    own = [dim for dim in kept if any(w.strides[dim] for w in step.maps_under(first))]
    others = [dim for dim in kept if dim not in own]
    if len(others) != 1 or not own or nodes[second].attr.strides[own[-1]]:
        raise _Unsuitable
    if not step.sizes[others[0]] <= _MOST_TURNED_COLUMNS < step.sizes[own[-1]]:
        raise _Unsuitable
    depth = [dim for dim, reduced in enumerate(step.reduced) if reduced]
    is_deep = any(w.strides[dim] == 1 for w in step.maps_under(first) for dim in depth)
    is_dotted = is_deep and math.prod(step.sizes[dim] for dim in depth) >= LEAST_DOTTED_DEPTH
    product = nodes[number].attr._replace(form="dots" if is_dotted else "panels")
    nodes[number] = nodes[number]._replace(args=(second, first), attr=product)
    return _in_order(step._replace(nodes=tuple(nodes)), [*own[:-1], *others, own[-1], *depth])


def _in_order(step: Step, dims: Sequence[int]) -> Step:
    return step.on_axes([Axis(step.sizes[dim], step.reduced[dim], dim) for dim in dims])


def _bulk(step: Step, maps: Sequence[IndexMap]) -> IndexMap:
    return max(filter(is_memory, maps), key=lambda access: _points(step, access))


def _for_gpu(step: Step) -> Step:
    """The threads of a plain sum take neighbouring bytes, and not the nibbles of one."""
    bulk = _bulk(step, list(step.loads()))
    if step.contractions or not step.reduced[-1] or bulk.strides[-1]:
        return step
    dims = range(len(step.sizes))
    return _in_order(step, sorted(dims, key=lambda d: step.reduced[d] and bulk.strides[d] == 1))


def _for_cpu(step: Step, temporary: Callable[[int], int]) -> list[Step]:
    """With the narrow elements next to each other along the columns, or else the last depth. If the
    other factor does not lie in that order, as it does not for nibbles, it is copied first."""
    product, nodes = step.nodes[step.writes[0].value], list(step.nodes)
    maps, left = step.maps_under(product.args[1]), nodes[product.args[0]].attr
    bulk = _bulk(step, maps)
    kept = [dim for dim, reduced in enumerate(step.reduced) if not reduced]
    depth = [dim for dim, reduced in enumerate(step.reduced) if reduced]
    along = next((dim for dim in (kept[-1], *depth) if bulk.strides[dim] == 1), None)
    if along is None or step.sizes[kept[-1]] < _RUN or nodes[product.args[0]].op != "load":
        raise _Unsuitable
    if any(access.strides[along] not in (0, 1, 2) for access in maps):
        raise _Unsuitable
    if product.attr.form == ("dots" if along in kept else "stream"):
        raise _Unsuitable
    if along in depth and len(depth) > 1 and step.sizes[along] % _RUN:
        raise _Unsuitable
    if along not in depth[:-1] and (product.attr.form != "dots" or left.strides[along] == 1):
        return [step]
    depth = [*(dim for dim in depth if dim != along), along]
    dims = [dim for dim in kept if left.strides[dim]] + depth
    sizes = tuple(step.sizes[dim] for dim in dims)
    dense = dict(zip(dims, contiguous_strides(sizes), strict=True))
    operand = temporary(math.prod(sizes) * ITEMSIZE[left.dtype])
    copy = IndexMap(operand, left.dtype, 0, tuple(dense.get(d, 0) for d in range(len(step.sizes))))
    ends = (x._replace(strides=tuple(x.strides[dim] for dim in dims)) for x in (left, copy))
    nodes[product.args[0]] = Node("load", left.dtype, attr=copy)
    return [copy_step(sizes, *ends), _in_order(step._replace(nodes=tuple(nodes)), kept + depth)]
