"""Joins steps into groups, each of which becomes one kernel."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

from eagerbackend._core.kernel import CUDA_MOST_WORDS, MOST_PRODUCTS, cost_of
from eagerbackend._core.sizes import hint, hints
from eagerbackend._core.target import Target
from eagerbackend._ir.step import Axis, IndexMap, Step, cut_axes, divide_each_other
from eagerbackend._ir.trace import GPU_HIGHEST_DEGREE
from eagerbackend._schedule import convolutions
from eagerbackend._schedule.tasks import Slots, precedents

_MOST_REDUCTIONS = 8
_MOST_CHANNELS = 4
_FEWEST_TURNED = 1 << 15
_MOST_GPU_WORDS = CUDA_MOST_WORDS - 48  # of a parameter block, beside the schedule and the sizes
_MOST_SCATTER_COST = 80  # a scatter has few threads, so it takes in only cheap work


# Lavapipe silently ends all loops of a thread once they have made 65,535 passes between them.
# These ops are loops, which make at most so many passes in 32 bits and in 64.
_PASSES = {"fmod": (280, 2100), "gcd": (50, 96), "integer_pow": (34, 66), "zeta": (36, 36)}
_PASSES |= {
    f"recur_{name}": (GPU_HIGHEST_DEGREE,) * 2
    for name in ("chebyshev", "hermite_h", "hermite_he", "laguerre", "legendre")
}
_MOST_PASSES = 1 << 15

Footprint = dict[int, set[IndexMap | None]]


class Group:
    """Steps, by position, on one iteration space. `needs` are the groups that must run first."""

    def __init__(self, position: int, step: Step) -> None:
        self.steps = {position: step}
        self.sizes, self.reduced, self.parts = step.sizes, step.reduced, step.parts
        self.products = [node.attr for node in step.contractions]
        self.stands_alone = any(node.op != "product" for node in step.contractions)
        self.convolved = convolutions.operands_of(step)  # their index maps do not tell all
        self.scatters, self.exchanges = step.is_irregular, step.exchanges
        self.cost = sum(map(cost_of, step.nodes))
        self.reductions = int(any(step.reduced))
        self.passes = sum(
            _PASSES[node.op][node.dtype.endswith("64")] for node in step.nodes if node.op in _PASSES
        )
        self.scalar_count = sum(node.op == "scalar" for node in step.nodes)
        unplaced = (n for n in step.nodes if n.op == "index" or (n.op == "load" and n.args))
        self.unplaced_maps = {node.attr for node in unplaced}  # those that the footprint lacks
        self.needs: dict[Group, None] = {}
        self.written = {write.operand for write in step.writes}
        self.inputs = {load.operand for load in step.loads()}
        self.footprint: Footprint = defaultdict(set)  # None stands for a data-dependent read
        for write in step.writes:
            self.footprint[write.operand].add(write.index_map)
        for node in step.nodes:
            if node.op == "load":
                self.footprint[node.attr.operand].add(None if node.args else node.attr)

    @property
    def kept_sizes(self) -> list[int]:
        return [size for size, reduced in zip(self.sizes, self.reduced, strict=True) if not reduced]

    def on_axes(self, axes: Sequence[Axis]) -> "Group":
        present = list(zip(self.sizes, itertools.count(), self.reduced))
        if [(axis.size, axis.source, axis.reduced) for axis in axes] == present:
            return self
        pieces = [Group(position, step.on_axes(axes)) for position, step in self.steps.items()]
        for piece in pieces[1:]:
            pieces[0].take(piece)
        pieces[0].reductions, pieces[0].inputs = self.reductions, self.inputs
        return pieces[0]

    def take(self, later: "Group") -> None:
        self.steps |= later.steps
        self.parts = max(self.parts, later.parts)
        self.reductions += later.reductions
        self.passes += later.passes
        self.convolved = self.convolved | later.convolved
        self.scatters |= later.scatters
        self.exchanges |= later.exchanges
        self.cost += later.cost
        self.scalar_count += later.scalar_count
        self.unplaced_maps = self.unplaced_maps | later.unplaced_maps
        self.products = self.products + later.products
        self.inputs = self.inputs | (later.inputs - self.written)
        self.written |= later.written
        for operand, maps in later.footprint.items():
            self.footprint[operand] |= maps


def fuse(steps: Sequence[Step], outputs: set[int], target: Target) -> list[Group]:
    """Groups in an order that they can run in. `outputs` are the operands that outlive them.

    A step joins the groups that it reads from. That is wasteful for the first ops of a loop's next
    pass, whose results then have to be stored, so those get a second try with their readers.
    """
    flow = _Flow(steps, outputs, target)
    groups = _grouped(flow, late=set())
    if late := flow.premature(groups):
        return min(groups, _grouped(flow, late), key=flow.traffic)
    return groups


def operands_of(steps: Sequence[Step]) -> tuple[Slots, Slots]:
    """Those that each reads, and those that each writes."""
    reads = [[load.operand for load in step.loads()] for step in steps]
    return reads, [[write.operand for write in step.writes] for step in steps]


class _Flow:
    """Which steps read each operand, and so what a group has to store."""

    def __init__(self, steps: Sequence[Step], outputs: set[int], target: Target) -> None:
        self.steps, self._outputs, self._target = steps, outputs, target
        self._readers: dict[int, set[int]] = defaultdict(set)
        for position, step in enumerate(steps):
            for access in step.loads():
                self._readers[access.operand].add(position)

    def stored(self, written: set[int], inside: Set[int]) -> set[int]:
        return {o for o in written if o in self._outputs or not self._readers[o] <= inside}

    def fit_together(self, a: Group, b: Group) -> bool:
        stored = self.stored(a.written | b.written, a.steps.keys() | b.steps.keys())
        if (a.scatters or b.scatters) and not _only_feeds(a, b, stored, self._target):
            return False
        if self._target.is_host and (_spoils_rows(a, b) or _spoils_rows(b, a)):
            return False
        buffers = stored | a.inputs | (b.inputs - a.written)
        maps = sum(len(a.footprint.get(o, set()) | b.footprint.get(o, set())) for o in buffers)
        maps += len(a.unplaced_maps | b.unplaced_maps)
        each = 3 + max(len(a.sizes), len(b.sizes))
        words = maps * each + len(buffers) + a.scalar_count + b.scalar_count
        has_room = self._target.is_host or words <= _MOST_GPU_WORDS
        return has_room and len(buffers) <= self._target.most_buffers

    def traffic(self, groups: list[Group]) -> int:
        """Elements moved. A store counts twice, since its cache line is read first."""
        return sum(
            math.prod(hints(g.kept_sizes if g.products else g.sizes))
            * (len(g.inputs) + 2 * len(self.stored(g.written, g.steps.keys())))
            for g in groups
        )

    def premature(self, groups: list[Group]) -> set[int]:
        """Steps that only other groups need, in groups that have other work as well."""
        found: set[int] = set()
        for group in groups if len(groups) > 1 else ():
            own: set[int] = set()
            for position in sorted(group.steps, reverse=True):
                readers = self._readers[self.steps[position].writes[0].operand]
                if readers & group.steps.keys() <= own and self._could_wait(position, readers):
                    own.add(position)
            found |= own if len(own) < len(group.steps) else set()
        return found

    def _could_wait(self, position: int, readers: set[int]) -> bool:
        """Whether a step's result is a temporary that each reader takes whole."""
        step = self.steps[position]
        if step.writes[0].operand in self._outputs or any(step.reduced):
            return False
        points = {math.prod(hints(self.steps[r].sizes)) for r in (position, *readers)}
        return len(points) == 1 and all(reader > position for reader in readers)


def _spoils_rows(reducing: Group, other: Group) -> bool:
    """Whether the other changes the layout of a large tensor. Alone, it does so tile by tile."""
    if not reducing.reductions or other.reductions or len(other.sizes) < 2:
        return False
    loads = (load.strides for step in other.steps.values() for load in step.loads())
    across = (s for s in loads if s[-1] not in (0, 1) and 1 in s and all(s))
    turns = any(abs(strides[-1]) > _MOST_CHANNELS for strides in across)  # a few are shuffled
    return turns and math.prod(other.sizes) >= _FEWEST_TURNED and other.sizes[-1] > _MOST_CHANNELS


def _only_feeds(feeder: Group, scatter: Group, stored: set[int], target: Target) -> bool:
    """Whether it computes values for the scatter's points alone, and without its target."""
    if feeder.scatters or feeder.products or feeder.parts > 1:
        return False
    targets = {w.operand for s in scatter.steps.values() if s.is_irregular for w in s.writes}
    if all(scatter.reduced) and any(step.gathered for step in feeder.steps.values()):
        return False  # all threads can gather, and the scatter's one has the cache to itself
    return (
        feeder.cost + scatter.cost <= (0 if target.is_gpu else _MOST_SCATTER_COST)
        and targets.isdisjoint(feeder.footprint)
        and stored.isdisjoint(feeder.written)
        and math.prod(feeder.sizes) == math.prod(scatter.sizes)
    )


def _grouped(flow: _Flow, late: set[int]) -> list[Group]:
    """The `late` steps join only each other, until a step that needs them takes them in."""
    owners: list[Group] = []
    for position, earlier in precedents(range(len(flow.steps)), *operands_of(flow.steps)):
        group = Group(position, flow.steps[position])
        group.needs = {owners[other]: None for other in sorted(earlier, reverse=True)}
        owners.append(group)
        siblings = [g for g in dict.fromkeys(owners[:-1]) if g.products and g.inputs & group.inputs]
        for candidate in dict.fromkeys([*group.needs, *(siblings if group.products else ())]):
            if position in late and not late.issuperset(candidate.steps):
                continue
            if _needs_indirectly(group, candidate):
                continue
            if not flow.fit_together(candidate, group):
                continue
            if joined := _join(candidate, group):
                _substitute(owners, (candidate, group), joined)
                group = joined
    return list(_in_running_order(list(dict.fromkeys(owners))))


def _needs_indirectly(group: Group, target: Group) -> bool:
    frontier = [other for other in group.needs if other is not target]
    seen = set(frontier)
    while frontier:
        for other in frontier.pop().needs:
            if other is target:
                return True
            if other not in seen:
                seen.add(other)
                frontier.append(other)
    return False


def _substitute(owners: list[Group], old: tuple[Group, Group], new: Group) -> None:
    needs = {other: None for group in old for other in group.needs if other not in old}
    owners[:] = [new if owner in old else owner for owner in owners]
    for group in set(owners):
        if old[0] in group.needs or old[1] in group.needs:
            group.needs = {new if other in old else other: None for other in group.needs}
    new.needs = needs


def _in_running_order(groups: list[Group]) -> Iterator[Group]:
    done: set[Group] = set()
    while groups:
        ready = next(group for group in groups if done.issuperset(group.needs))
        groups.remove(ready)
        done.add(ready)
        yield ready


def _join(first: Group, second: Group) -> Group | None:
    """One group in place of two, if each point needs only what that same point computed."""
    if first.stands_alone or second.stands_alone:
        return None
    if (first.convolved & second.written) or (second.convolved & first.written):
        return None
    reductions, passes = first.reductions + second.reductions, first.passes + second.passes
    # A reduction would repeat a loop for each element. Beside a loop, fusing saves little anyway.
    if reductions > _MOST_REDUCTIONS or passes > (0 if reductions else _MOST_PASSES):
        return None
    axes = _common_axes(first, second)
    if axes is None:
        return None
    a, b = first.on_axes(axes[0]), second.on_axes(axes[1])
    for before, after in (first, a), (second, b):
        is_plain = not (reductions or a.products or b.products or a.scatters or b.scatters)
        if before.exchanges and not (is_plain and before.sizes[-1] == after.sizes[-1]):
            return None
    if (a.products or b.products) and not _keeps_tiles(first, second, a, b):
        return None
    for operand in (a.written & b.footprint.keys()) | (b.written & a.footprint.keys()):
        maps = a.footprint[operand] | b.footprint[operand]
        if len(maps) > 1 and (a.reductions or b.reductions or not _are_channels(maps)):
            return None
    a.take(b)
    return a


def _keeps_tiles(first: Group, second: Group, a: Group, b: Group) -> bool:
    """Whether products lose nothing by the join, which makes `a` and `b` of the two groups. They
    take other products like them, and elementwise work, which on a CPU goes along their rows."""
    if not first.products:
        first, second, a, b = second, first, b, a
    if len(a.sizes) != len(first.sizes) and not convolutions.has_same_tiles(first.steps, a.steps):
        return False
    if second.products:
        products = a.products + b.products
        is_alike = len(set(products)) == 1 and products[0].shares_kernels and _sides(a) == _sides(b)
        return is_alike and len(products) <= MOST_PRODUCTS
    maps = (access for step in b.steps.values() for access in step.index_maps())
    is_epilogue = not b.reductions and math.prod(second.sizes) == math.prod(a.kept_sizes)
    steps = (access.strides[: len(a.kept_sizes)][-1:] for access in maps)
    is_along_rows = a.products[0].form == "tiles" or all(s in ((), (0,), (1,)) for s in steps)
    return is_epilogue and is_along_rows


def _sides(group: Group) -> tuple[str, list[bool]]:
    """The type of its products, and along which dimensions their second operands change."""
    step = next(step for step in group.steps.values() if step.contractions)
    product = step.contractions[0]
    strides = (access.strides for access in step.maps_under(product.args[1]))
    return product.dtype, [*map(any, zip(*strides, strict=True))]


def _are_channels(maps: set[IndexMap | None]) -> bool:
    """Whether they interleave without meeting, as the columns of a narrow matrix do."""
    known = [access for access in maps if access is not None]
    period = math.gcd(*(hint(stride) for access in known for stride in access.strides))
    if not 1 < period <= _MOST_CHANNELS or len({access.dtype for access in known}) > 1:
        return False
    in_step = all(stride % period == 0 for access in known for stride in access.strides)
    return in_step and len({int(access.offset % period) for access in known}) == len(maps)


def _common_axes(a: Group, b: Group) -> tuple[list[Axis], list[Axis]] | None:
    points = math.prod(a.sizes), math.prod(b.sizes)
    if points[0] < points[1]:
        swapped = _common_axes(b, a)
        return swapped and (swapped[1], swapped[0])
    if points[0] > points[1]:
        return _as_rows(a, b)
    cuts = _cuts(a.sizes, b.sizes)
    if cuts is None:
        return None
    left, right = cut_axes(a.sizes, a.reduced, cuts), cut_axes(b.sizes, b.reduced, cuts)
    flags = [axis.reduced for axis in (left if a.reductions else right)]
    if a.reductions and b.reductions and (a.parts, flags) != (b.parts, [x.reduced for x in right]):
        return None
    return _flagged(left, flags), _flagged(right, flags)


def _flagged(axes: list[Axis], flags: list[bool]) -> list[Axis]:
    return [Axis(axis.size, flag, *axis[2:]) for axis, flag in zip(axes, flags, strict=True)]


def _as_rows(big: Group, small: Group) -> tuple[list[Axis], list[Axis]] | None:
    """Run `small` once for each kept point of `big`."""
    if not big.reductions or big.parts > 1 or small.reductions:
        return None
    cuts = _cuts(big.kept_sizes, small.sizes)
    if cuts is None:
        return None
    axes = cut_axes(big.sizes, big.reduced, cuts, kept_only=True)
    rows = iter(cut_axes(small.sizes, small.reduced, cuts))
    return axes, [Axis(axis.size, True, None) if axis.reduced else next(rows) for axis in axes]


def _cuts(a: Sequence[int], b: Sequence[int]) -> list[int] | None:
    """The flat positions at which either shape starts a dimension, if both can be cut at all."""
    if math.prod(a) != math.prod(b):
        return None
    products = (itertools.accumulate(reversed(s), operator.mul, initial=1) for s in (a, b))
    cuts = sorted(set(itertools.chain(*products)))
    return cuts if divide_each_other(cuts) else None
