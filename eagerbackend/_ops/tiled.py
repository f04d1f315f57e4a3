"""Products for the CPU's register tiles: when they beat torch's BLAS, and in what layout."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from eagerbackend._core.contraction import LEAST_DOTTED_DEPTH, Product, ProductForm
from eagerbackend._core.dtypes import widened
from eagerbackend._core.sizes import hint, larger, smaller
from eagerbackend._core.target import Target
from eagerbackend._ir.value import Value, broadcast_map, broadcast_shapes
from eagerbackend._ops.rule import Call

# Up to so many rows, or columns, a copy of the other operand costs more than it saves.
_MOST_DOTTED_ROWS, _MOST_DOTTED_COLUMNS = 32, 12
_CACHED_DEPTH = 1024  # with longer rows, dot products wait for the second cache
_MOST_DOTTED_ROWS_ON_INTEL = 20  # its cores multiply twice as fast, so they wait for loads sooner
# A weight is worth a kept copy from so many elements on, and while packing is 3% of the work.
_FEWEST_KEPT, _MOST_KEPT_ROWS = 1 << 15, 768
_LONG_SUM = 512
FEW_ROWS = 8
_LONG_RUN = 64
# The instructions with which torch's BLAS multiplies a half type faster than float32.
_HALF_UNITS = {
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
    "float16": {"avx512_fp16", "amx_fp16"},
}


def beats_native(target: Target, operand: Any, rows: int) -> bool:
    """For products in the dtype of `operand` that use each element of a weight `rows` times."""
    name, features = str(operand.dtype).removeprefix("torch."), set(target.features)
    if not target.has_tiles or name not in ("float32", "float64", *_HALF_UNITS):
        return False
    return features.isdisjoint(_HALF_UNITS.get(name, ())) or rows <= FEW_ROWS


def has_half_dots(target: Target, a: Any, b: Any) -> bool:
    """Whether they are bfloat16 matrices with long, contiguous sums, on a processor whose dot
    product for those is faster than float32 arithmetic."""
    if str(a.dtype) != "torch.bfloat16" or len(a.shape) != 2 or len(b.shape) != 2:
        return False
    return _pairs_halves(target, a.shape[1]) and a.strides[1] == b.strides[0] == 1


def _pairs_halves(target: Target, depth: int) -> bool:
    return "avx512_bf16" in target.features and not target.is_intel and depth >= _LONG_SUM


def product(call: Call, a: Value, b: Value, dims: list[int], order: Sequence[int] = ()) -> Value:
    """The sum of `a * b` over `dims`, which keep size 1. It is laid out in the given `order`."""
    shape = broadcast_shapes(a.shape, b.shape)
    a, b = (x.unsqueeze(*range(len(shape) - x.rank)) for x in (a, b))

    def strides(x: Value) -> tuple[int, ...]:
        return broadcast_map(x, shape).strides

    kept = [dim for dim in order or range(len(shape)) if dim not in dims]
    long = [dim for dim in kept if shape[dim] != 1]
    depth = math.prod(shape[dim] for dim in dims)
    if not long or depth <= 1 or 0 in shape or all(strides(x)[long[-1]] for x in (a, b)):
        terms = a.widened() * b.widened()
        return call.sum(terms, dims).to(widened(a.dtype))
    if strides(a)[long[-1]]:
        a, b = b, a

    # A dimension along which neither changes, as in the gradient of a sum, is run as rows.
    columns = _last_run(long, strides(a))
    if strides(b)[columns[-1]]:
        columns = _last_run(columns, [not stride for stride in strides(b)])
    rows = _last_run(long[: -len(columns)], strides(b))
    bulkier = max(a, b, key=lambda x: hint(math.prod(x.shape)))
    dims = sorted(dims, key=lambda dim: -abs(strides(bulkier)[dim]))
    a, b = (_as_matrices(call, x, shape, own, dims) for x, own in ((a, rows), (b, columns)))
    innermost = [dim for dim in dims if shape[dim] != 1][-1]
    height, width = (math.prod(shape[dim] for dim in run) for run in (rows, columns))
    form: ProductForm = "panels"
    if all(strides(x)[innermost] == 1 for x in (a, b)) and depth >= LEAST_DOTTED_DEPTH:
        # Adding up the lanes of each result costs as much as some hundred elements of depth.
        most_rows = larger(depth // 12, 16)
        if call.target.is_intel:
            most_rows = smaller(most_rows, _MOST_DOTTED_ROWS_ON_INTEL)
        is_short = height <= most_rows and (height <= _MOST_DOTTED_ROWS or depth <= _CACHED_DEPTH)
        is_paired = a.dtype == b.dtype == "bf16" and _pairs_halves(call.target, depth)
        form = "dots" if is_short or is_paired or width <= _MOST_DOTTED_COLUMNS else form
        is_given = b.op == "load" and b.attr.operand >= 0
        if form == "panels" and is_given and height <= _MOST_KEPT_ROWS:
            call.weights += [b.attr.operand] * (depth * width >= _FEWEST_KEPT)
    elif strides(b)[columns[-1]] == 1 and height <= FEW_ROWS:
        form = "stream"
    return call.product((a, b), dims, kept, Product(form))


def takes_bytes(target: Target, depth: int) -> bool:
    return target.has_tiles and depth >= LEAST_DOTTED_DEPTH


def byte_product(call: Call, a: Value, b: Value) -> Value:
    """``a @ b.T`` in 32 bits, for signed bytes in `b`. Copies put each sum's terms side by side."""
    a, b = (
        x if x.op == "load" and x.attr.strides[-1] == 1 else call.materialize(x) for x in (a, b)
    )
    if b.shape[0] == 1 or not b.attr.strides[0]:  # it has no columns that differ
        return call.sum(a.promoted().unsqueeze(1) * b.promoted(), [2]).squeeze([2])
    return call.product((a.unsqueeze(1), b.unsqueeze(0)), [2], [0, 1], Product("dots")).squeeze([2])


def _last_run(dims: list[int], strides: Sequence[int]) -> list[int]:
    """The last of the dimensions, as far back as the strides are zero."""
    return list(itertools.takewhile(lambda dim: not strides[dim], reversed(dims)))[::-1]


def _as_matrices(
    call: Call, x: Value, shape: tuple[int, ...], own: list[int], depth: list[int]
) -> Value:
    """`x`, or a copy in which its `own` dimensions can be merged into one, and the `depth` too."""
    strides = broadcast_map(x, shape).strides

    def is_one(dims: list[int]) -> bool:
        pairs = itertools.pairwise(dim for dim in dims if shape[dim] != 1)
        return all(strides[outer] == strides[inner] * shape[inner] for outer, inner in pairs)

    is_deep = any(strides[dim] == 1 for dim in depth)
    if is_one(depth) and (
        is_one(own) or (shape[own[-1]] >= _LONG_RUN and (is_deep or strides[own[-1]] == 1))
    ):
        return x
    inner = own + depth if is_deep else depth + own
    return call.materialize(x, [dim for dim in range(x.rank) if dim not in inner] + inner)
