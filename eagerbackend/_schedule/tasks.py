"""Divides a run of ops into tasks: library calls, and clusters of fusible ops. A contraction
starts a cluster, with the ops that decode its weight, and the ops on its result join that.

Only the structure of the ops is looked at, so the result serves any sizes. The layers of a model
give equal clusters, which are then planned once.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from eagerbackend._ir.recipe import Op

MOST_OPS_A_CLUSTER = 256
MOST_DECODING_OPS = 32
# A cluster that waits for more ops keeps its inputs in memory, so it waits only this long.
_MOST_CALLS_WAITED = 4
# A value with more readers would tie them all into one cluster, as a gradient's norm does.
_MOST_READERS = 8
# Further pieces that are written to one tensor stand alone, so that all of them share a plan.
_MOST_PIECES = 8
_MOST_TERMS = 16  # of a long sum, in one cluster
_MOST_TAPS = 64  # of a filter, whose terms come from a few tensors
_MOST_APART = 2  # for contractions that share an input, and so may share a kernel

Slots = Sequence[Sequence[int]]  # that each op reads, or writes
Earlier = dict[int, bool]  # the ops that one must follow, and whether it reads what they wrote


class Task(NamedTuple):
    """`ops` are positions, and `slots` the cells that they use, in order of use. `wanted` says for
    each of those whether it is read afterwards. `released` are the cells that end here."""

    ops: tuple[int, ...]
    slots: tuple[int, ...]
    wanted: tuple[bool, ...]
    released: tuple[int, ...]


def divide(ops: Sequence[Op], alive: Sequence[bool]) -> list[Task]:
    """Tasks in running order. Ops whose results nothing needs are left out."""
    reads = [[op.slots[operand] for operand in op.recipe.read] for op in ops]
    writes = [[op.slots[operand] for operand in op.recipe.written] for op in ops]
    outputs = {slot for slot, is_alive in enumerate(alive) if is_alive}
    live = live_positions(reads, writes, outputs)
    dependencies = dict(precedents(live, reads, writes))
    groups = _grouped(ops, dependencies, _late_pieces(live, reads, writes), outputs)
    pieces = [piece for group in groups for piece in _within_limit(ops, group)]

    tasks, needed, seen = [], outputs, set(outputs)
    for piece in reversed(pieces):
        slots = tuple(dict.fromkeys(slot for position in piece for slot in ops[position].slots))
        wanted, released = [s in needed for s in slots], [s for s in slots if s not in seen]
        tasks.append(Task(tuple(piece), slots, tuple(wanted), tuple(released)))
        seen.update(slots)
        needed.update(slot for position in piece for slot in reads[position])
    return tasks[::-1]


def live_positions(reads: Slots, writes: Slots, outputs: set[int]) -> list[int]:
    """Those of the ops, or steps, that the outputs depend on."""
    needed, live = set(outputs), []
    for position in reversed(range(len(writes))):
        if not needed.isdisjoint(writes[position]):
            needed.update(reads[position])
            live.append(position)
    return live[::-1]


def precedents(live: Iterable[int], reads: Slots, writes: Slots) -> Iterator[tuple[int, Earlier]]:
    last_write: dict[int, int] = {}
    reads_since: dict[int, list[int]] = defaultdict(list)
    for position in live:
        earlier = {}
        for slot in writes[position]:
            earlier.update(dict.fromkeys(reads_since.pop(slot, ()), False))
            if slot in last_write:
                earlier[last_write[slot]] = False
        for slot in reads[position]:
            if slot in last_write:
                earlier[last_write[slot]] = True
            if slot not in writes[position]:
                reads_since[slot].append(position)
        last_write.update(dict.fromkeys(writes[position], position))
        yield position, earlier


def _late_pieces(live: list[int], reads: Slots, writes: Slots) -> set[int]:
    """The ops that go on with a long run of writes to a cell, which nothing reads meanwhile."""
    run, found = Counter[int](), set()
    for position in live:
        for slot in reads[position]:
            run.pop(slot, None)
        run.update(writes[position])
        if any(run[slot] > _MOST_PIECES for slot in writes[position]):
            found.add(position)
    return found


def _breaks(
    ops: Sequence[Op], dependencies: dict[int, Earlier], readers: Counter[int]
) -> dict[int, int]:
    """Where to cut long chains of one op, as `sum` of a list makes: each place, and the op before.
    The stretches are powers of two, so that chains of any length share a few kernels."""
    chains: dict[int, list[int]] = {}  # by their last op
    last_call = -1  # between calls, a chain is part of a model's step
    for position, earlier in dependencies.items():
        recipe = ops[position].recipe
        if recipe.is_heavy:
            last_call = position
        elif len(recipe.read) > 1:
            links = (p for p, reads in earlier.items() if reads and ops[p].recipe is recipe)
            last = next((p for p in links if readers[p] == 1 and p > last_call), -1)
            chains[position] = chains.pop(last, [])
            chains[position].append(position)
    found = {}
    for chain in (chain for chain in chains.values() if len(chain) > _MOST_TERMS):
        if len(chain) <= _MOST_TAPS and _has_few_sources(ops, dependencies, readers, chain[-1]):
            continue
        done = 0
        while left := len(chain) - 1 - done:  # the last one goes with what reads it
            done += min(_MOST_TERMS, 1 << left.bit_length() - 1)
            found[chain[done]] = chain[done - 1]
    return found


def _has_few_sources(
    ops: Sequence[Op], dependencies: dict[int, Earlier], readers: Counter[int], last: int
) -> bool:
    """Whether an op, and the fusible ops that feed it alone, read few cells from elsewhere."""
    read, written, waiting = set[int](), set[int](), [last]
    for position in waiting:
        recipe, slots = ops[position][:2]
        read.update(slots[operand] for operand in recipe.read)
        written.update(slots[operand] for operand in recipe.written)
        feeders = (p for p, reads in dependencies[position].items() if reads and readers[p] == 1)
        waiting += (p for p in feeders if not ops[p].recipe.is_heavy)
    return len(read - written) <= _MOST_TERMS


class _Group:
    def __init__(self, position: int, calls_before: int, is_open: bool) -> None:
        self.ops, self.calls_before, self.is_open = [position], calls_before, is_open


def _decodes_for(ops: Sequence[Op], group: _Group, last: Op, product: Op, kept: set[int]) -> bool:
    """Whether a group, which has the `last` op, does no more than widen a temporary factor."""
    if len(group.ops) > MOST_DECODING_OPS:
        return False
    recipes = [ops[position].recipe for position in group.ops]
    if not (all(one.is_elementwise for one in recipes) and any(one.widens for one in recipes)):
        return False
    factors = {product.slots[operand] for operand in product.recipe.factors} - kept
    return any(last.slots[operand] in factors for operand in last.recipe.written)


def _grouped(
    ops: Sequence[Op], dependencies: dict[int, Earlier], late_pieces: set[int], outputs: set[int]
) -> list[list[int]]:
    """An op joins the open groups that it depends on, and closes any that it does not join. So no
    other op needs an open group, and each group can run in the place of its last op.
    A contraction joins only its siblings, and what decodes its weight."""
    readers = Counter(
        p for earlier in dependencies.values() for p, reads in earlier.items() if reads
    )
    has_calls = any(ops[position].recipe.is_heavy for position in dependencies)
    breaks = _breaks(ops, dependencies, readers)
    groups: dict[int, _Group] = {}
    sharers: dict[tuple[object, int], int] = {}  # the last contraction of a kind on each input
    calls = 0
    for position, earlier in dependencies.items():
        recipe, slots = ops[position][:2]
        own = groups[position] = _Group(position, calls, not recipe.is_library_call)
        calls += recipe.is_heavy
        hubs = [groups[p] for p in earlier if has_calls and readers[p] > _MOST_READERS]
        joined = dict.fromkeys(groups[p] for p in earlier)
        own_inputs = (
            p for p, reads in earlier.items() if recipe.is_heavy and reads and readers[p] == 1
        )
        decoders = [
            groups[p]
            for p in own_inputs
            if _decodes_for(ops, groups[p], ops[p], ops[position], outputs)
        ]
        for group in joined.keys() - decoders:
            if recipe.is_heavy or group in hubs or calls - group.calls_before > _MOST_CALLS_WAITED:
                group.is_open = False
        if position in late_pieces or position in breaks:  # it joins only what makes its own part
            sources = (p for p, reads in earlier.items() if reads and p != breaks.get(position))
            for group in joined.keys() - {groups[p] for p in sources}:
                group.is_open = False
        if recipe.is_heavy and not recipe.is_library_call:
            keys = [(recipe, slots[operand]) for operand in recipe.read]
            siblings = (groups[sharers[key]] for key in keys if key in sharers)
            joined = dict.fromkeys(g for g in siblings if calls - g.calls_before <= _MOST_APART)
            joined.update(dict.fromkeys(decoders))
            sharers.update(dict.fromkeys(keys, position))
        for group in (group for group in joined if group.is_open):
            own, taken = (own, group) if len(own.ops) > len(group.ops) else (group, own)
            own.ops += taken.ops
            own.calls_before = calls
            groups.update(dict.fromkeys(taken.ops, own))
    return sorted((sorted(group.ops) for group in dict.fromkeys(groups.values())), key=max)


def _within_limit(ops: Sequence[Op], group: list[int]) -> Iterator[list[int]]:
    while len(group) > MOST_OPS_A_CLUSTER:
        cut = cut_point([ops[p].recipe.fingerprint for p in group[:MOST_OPS_A_CLUSTER]])
        yield group[:cut]
        group = group[cut:]
    yield group


def cut_point(fingerprints: Sequence[bytes]) -> int:
    """Where to end a long run of ops: after the stretch of op names that hashes lowest.

    The choice depends on content and not on position, so a loop is always cut at the same place in
    its body, and its pieces share plans and kernels.
    """
    names = b"".join(fingerprints[len(fingerprints) // 2 - 24 : -9])
    hashes = [zlib.crc32(names[end - 96 : end]) for end in range(len(names), 95, -4)]
    return len(fingerprints) - 9 - hashes.index(min(hashes))
