"""Counts by bin. Each thread fills a histogram of its own, and those are summed."""

from collections.abc import Sequence

from eagerbackend._core.sizes import larger
from eagerbackend._ir.trace import GPU_SERIAL_LIMIT
from eagerbackend._ir.value import Value, constant, where
from eagerbackend._ops.collisions import put_along
from eagerbackend._ops.indexing import pick
from eagerbackend._ops.rule import Call, rule

_LEAST_SHARE = 64


@rule("tally", has_indices=True)
def _tally(call: Call, places: Value, weights: Value | None, size: Sequence[int]) -> Value:
    """A thread takes as many places as there are bins, so memory stays linear."""
    (count,), (bins,) = places.shape, size
    share = larger(bins, _LEAST_SHARE) if bins <= GPU_SERIAL_LIMIT else count
    threads = (count - 1) // share + 1
    own = call.positions((share, threads), (threads, 1))
    place = pick(call, places, [own])
    term = constant(1, call.index_dtype) if weights is None else pick(call, weights, [own])
    totals = call.materialize(term.like(0).expand((bins, threads)))
    counts = (own < call.number(count, own.dtype)) & (place >= 0)
    put_along(call, totals, 0, place, where(counts, term, 0), accumulate=True)
    return call.sum(totals, [1]).squeeze([1])
