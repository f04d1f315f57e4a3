"""Products of groups whose ends only the GPU knows.

Each group is padded to whole tiles, and the tiles are a batch of products. Group `g` starts at tile
``start // side + g``, which leaves it enough of them and needs no running sum.
"""

from eagerbackend._ir.value import Value, apply, where
from eagerbackend._ops.collisions import put_along
from eagerbackend._ops.indexing import pick, take_along
from eagerbackend._ops.matmul import matmul, transposed
from eagerbackend._ops.rule import Call, gpu_rule

_FEWEST_TILED = 4  # rows of an average group; with fewer, each row reads its own matrix


class _Tiles:
    """Of `side` places each, for groups that have these `ends` among `length` places."""

    def __init__(self, call: Call, ends: Value, length: int, side: int) -> None:
        self._call, self._ends, self._side = call, ends, side
        (groups,), self.count = ends.shape, length // side + ends.shape[0]
        firsts = self.first_of(call.coordinate([groups], 0))
        self.groups = _passed(call, firsts, call.coordinate([self.count], 0)) - 1

    def start_of(self, group: Value) -> Value:
        return where(group > 0, self._end_of(group - 1), 0)

    def _end_of(self, group: Value) -> Value:
        return pick(self._call, self._ends, [group]).to(group.dtype)

    def first_of(self, group: Value) -> Value:
        side = self._call.number(self._side, group.dtype)
        return apply("quotient", self.start_of(group), side) + group

    def padded(self, x: Value) -> Value:
        """The rows of a matrix in their tiles, and zeros after a group's end."""
        call, group = self._call, self.groups.unsqueeze(1)
        slot = call.positions((self.count, self._side), (self._side, 1))
        row = (
            slot - self.first_of(group) * call.number(self._side, slot.dtype) + self.start_of(group)
        )
        taken = take_along(call, x.unsqueeze(0), 1, row.unsqueeze(2))
        return call.materialize(where((row < self._end_of(group)).unsqueeze(2), taken, 0))


def _passed(call: Call, marks: Value, places: Value) -> Value:
    """For each place, how many of the marks are not after it."""
    is_passed = marks.to(places.dtype) <= places.unsqueeze(1)
    return call.materialize(call.reduce("sum", is_passed.to(places.dtype), [1]).squeeze([1]))


@gpu_rule("grouped_rows")
def _grouped_rows(call: Call, a: Value, b: Value, ends: Value) -> Value:
    length, groups = a.shape[0], b.shape[0]
    row = call.coordinate([length], 0)
    group = _passed(call, ends, row)
    if length < groups * _FEWEST_TILED:
        own = take_along(call, b, 0, group.unsqueeze(1, 2))
        rows = matmul(call, a.unsqueeze(1), own).squeeze([1])
    else:
        side = next((n for n in (128, 64) if length >= 2 * groups * n), 32)
        tiles = _Tiles(call, ends, length, side)
        own = take_along(call, b, 0, tiles.groups.unsqueeze(1, 2))
        products = matmul(call, tiles.padded(a), own).permute(2, 0, 1)
        within = row - tiles.start_of(group)
        tile = tiles.first_of(group) + apply("quotient", within, side)
        rows = transposed(pick(call, products, [tile, within & (side - 1)]))
    return where((group < call.number(groups, group.dtype)).unsqueeze(1), rows, 0)


@gpu_rule("grouped_terms")
def _grouped_terms(call: Call, a: Value, b: Value, ends: Value) -> Value:
    """A tile is as long as an average group, so there are at most two for each."""
    depth, (groups,) = b.shape[0], ends.shape
    tiles = _Tiles(call, ends, depth, (depth - 1) // groups + 1)
    parts = matmul(call, transposed(tiles.padded(transposed(a))), tiles.padded(b))
    totals = call.materialize(parts.like(0).expand((groups, *parts.shape[1:])))
    put_along(call, totals, 0, tiles.groups.unsqueeze(1, 2), parts, accumulate=True)
    return totals
