"""Products on a GPU: in tiles if both sides are wide enough, and else a thread for each result."""

import math

from eagerbackend._core.contraction import Product
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import GPU_FEW_ROWS
from eagerbackend._core.sizes import larger, smaller
from eagerbackend._core.target import Target
from eagerbackend._ir.trace import GPU_SERIAL_LIMIT
from eagerbackend._ir.value import Value, broadcast_shapes, where
from eagerbackend._ops.rule import Call

_NARROWEST, _WIDE = 16, 64
_PASSES_A_TERM = 5
_LEAST_SHARE = 512  # of a sum that is split


def _side_and_parts(
    target: Target, work: str, narrowest: int, outputs: int, depth: int, *, has_units: bool
) -> tuple[int, int]:
    """The largest tile that is mostly inside the result, and of which there are enough to fill the
    GPU. Matrix units are fast enough to waste some of a tile, and to wait for stored parts."""
    sides = (128, 64) if ITEMSIZE[work] == 4 and target.vector_registers > 128 else (64,)
    shares, wanted = larger(depth // _LEAST_SHARE, 1), target.multiprocessors
    choices = [(n, 1) for n in sides if has_units] + [(n, shares) for n in sides]
    filling = (
        side
        for side, most_parts in choices
        if narrowest >= side * 3 // 4 and outputs * most_parts >= wanted * side**2
    )
    side = next(filling, 64 if has_units else 32)
    busy = smaller((1 if has_units else 2) * wanted * side**2 // outputs, shares)
    return side, larger(busy, depth // (target.most_passes // _PASSES_A_TERM) + 1)


def product(call: Call, a: Value, b: Value, dims: list[int], only: Value | None) -> Value:
    """The sum of `a * b` over `dims`, which keep size 1, without the terms outside `only`."""
    work = a.promoted().dtype
    shape = broadcast_shapes(a.shape, b.shape)
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    outputs, depth = (math.prod(shape[dim] for dim in own) for own in (kept, dims))

    def own_size(x: Value, other: Value) -> int:
        sizes, others = (broadcast_shapes(y.shape, (1,) * len(shape)) for y in (x, other))
        return math.prod(sizes[dim] for dim in kept if others[dim] == 1)

    rows, columns = own_size(a, b), own_size(b, a)
    target, narrowest = call.target, smaller(rows, columns)
    has_units = a.dtype == b.dtype and target.unit_for(a.dtype) is not None
    # A thread sums for fewer rows itself, so in either form a wide weight is read once.
    is_wide = narrowest >= _NARROWEST or (
        narrowest > GPU_FEW_ROWS and larger(rows, columns) >= _WIDE
    )
    is_tiled = (a.is_float or has_units) and 0 not in shape and depth > 1 and is_wide
    if is_tiled and only is not None:  # it has to go with the second factor
        a, b = (a, b) if own_size(only, b) == 1 else (b, a)
        is_tiled = own_size(only, b) == 1
    if not is_tiled:
        terms = a.to(work) * b.to(work)
        terms = terms if only is None else where(only, terms, 0)
        serial = GPU_SERIAL_LIMIT if outputs >= 4096 else 0  # enough threads with the sum whole
        return call.reduce("sum", terms, dims, serial)

    side, parts = _side_and_parts(target, work, narrowest, outputs, depth, has_units=has_units)
    factors = a.to(work), (b if only is None else where(only, b, 0)).to(work)
    operands = factors if only is None else (*factors, only)
    return call.product(operands, dims, kept, Product("tiles", side), parts)
