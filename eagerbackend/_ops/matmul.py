"""Matrix products."""

import functools
import math
from typing import Any

from eagerbackend._core.sizes import smaller
from eagerbackend._core.target import Target
from eagerbackend._ir.value import Operand, Value, apply, constant, where
from eagerbackend._ops import gpu_products, tiled
from eagerbackend._ops.rule import Call, gpu_rule, require_dtype, rule

_SMALL_PRODUCT = 400  # multiplications; torch has a loop of its own for batches of those
_MANY = 64
_LARGE = 512
_SHORT, _FEWEST_WRITTEN_OUT = 4, 1 << 15  # a side of a matrix, and the elements of a result
_BLAS_TYPES = ("f32", "f64")
_EXACT_TERMS = 1024  # so many products of signed bytes have an exact sum in float32
_MOST_EXACT_SUMS = 32


def _beats_native(target: Target, *operands: Any) -> bool:
    a, b = operands[-2:]
    rows = smaller(math.prod(a.shape[-2:-1]), b.shape[-1] if len(b.shape) > 1 else 1)
    if tiled.has_half_dots(target, a, b):
        return True
    if not tiled.beats_native(target, a, rows):
        return False
    if len(b.shape) > 1 and _is_short(a, b):
        return True
    if len(a.shape) == 3 and a.shape[0] >= _MANY:
        return bool(a.shape[1] * math.prod(b.shape[1:]) >= _SMALL_PRODUCT)
    # Torch's BLAS is tuned for Intel's processors, where it nears their peak on large operands.
    return not (target.is_intel and rows >= _LARGE and a.shape[-1] >= _LARGE)


def _is_short(a: Any, b: Any) -> bool:
    """As when points are rotated or colours mixed: a tile would be nearly empty."""
    if math.prod(a.shape[:-1]) * b.shape[-1] < _FEWEST_WRITTEN_OUT:
        return False
    return bool(0 < a.shape[-1] <= _SHORT and smaller(a.shape[-2], b.shape[-1]) <= _SHORT)


def _written_out(a: Value, b: Value) -> Value:
    """Elementwise work, which fuses as any other."""
    total = a.widened().like(0)
    for k in range(a.shape[-1]):
        left, right = a.narrow(a.rank - 1, k, 1), b.narrow(b.rank - 2, k, 1)
        total = apply("fma", left.widened(), right.widened(), total)
    return total


_product = functools.partial(gpu_rule, beats_native=_beats_native)


def contract(call: Call, a: Value, b: Value, dims: list[int], only: Value | None = None) -> Value:
    """The sum of `a * b` over `dims`, which are dropped.

    Terms outside `only` are skipped: a factor of zero would not get rid of NaN or infinity.
    """
    if call.target.is_gpu:
        return gpu_products.product(call, a, b, dims, only).squeeze(dims)
    return tiled.product(call, a, b, dims).squeeze(dims)


@_product("mm.default mm.out bmm.default bmm.out")
def matmul(call: Call, a: Value, b: Value, only: Value | None = None) -> Value:
    """`only` marks the elements of `a` that take part."""
    if call.target.is_host and a.is_float and only is None and _is_short(a, b):
        return _written_out(a, b)
    only = None if only is None else only.unsqueeze(-2)
    return contract(call, a.unsqueeze(-2), transposed(b).unsqueeze(-3), [a.rank], only)


@_product("mv dot vdot")
def _times_vector(call: Call, a: Value, b: Value) -> Value:
    return contract(call, a, b, [a.rank - 1])


def _bytes_beat_native(target: Target, a: Any, b: Any) -> bool:
    """With VNNI torch has tiles too, which suit short sums and a row-major weight better."""
    if len(a.shape) != 2 or len(b.shape) != 2 or not tiled.takes_bytes(target, a.shape[1]):
        return False
    if "avx512_vnni" not in target.features:
        return True
    is_few, has_units = a.shape[0] <= _MANY, "amx_int8" in target.features
    return bool(b.strides[0] == 1 and (is_few or (a.shape[1] >= _LARGE and not has_units)))


@gpu_rule("_int_mm", beats_native=_bytes_beat_native)
def byte_matmul(call: Call, a: Value, b: Value) -> Value:
    """Without matrix units for bytes, a GPU sums floats in stretches that they get right."""
    depth, most = a.shape[1], _EXACT_TERMS // 2 if "u8" in (a.dtype, b.dtype) else _EXACT_TERMS
    if call.target.is_host:
        if b.dtype == "i8" and tiled.takes_bytes(call.target, depth):
            return tiled.byte_product(call, a, transposed(b))
        return call.sum(a.promoted().unsqueeze(2) * b.promoted(), [1]).squeeze([1])
    if a.dtype == b.dtype == "i8" and call.target.unit_for("i8"):
        return matmul(call, a, b)
    if not 0 < depth <= most * _MOST_EXACT_SUMS:
        return matmul(call, a.promoted(), b.promoted())
    start, total = 0, constant(0, "i32")
    while start < depth:
        length = smaller(depth - start, most)
        left, right = a.narrow(1, start, length), b.narrow(0, start, length)
        total = call.materialize(total + matmul(call, left.to("f32"), right.to("f32")).to("i32"))
        start += most
    return total


def transposed(x: Value) -> Value:
    return x.permute(*range(x.rank - 2), x.rank - 1, x.rank - 2)


def _plus_scaled(
    x: Value, product: Value, by_blas: bool, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    """A beta of zero ignores `x`, NaN included. Only a BLAS does the same for alpha."""
    x = x.to(product.dtype)
    if isinstance(alpha, Value):
        alpha = alpha.to(x.dtype)
        product = where(alpha.eq(0), 0, product * alpha) if by_blas else product * alpha
    if isinstance(beta, Value):
        x = where(beta.to(x.dtype).eq(0), 0, x * beta.to(x.dtype))
    return product + x


def _plus_product(
    x: Value, a: Value, product: Value, by_blas: bool, scales: dict[str, Value]
) -> Value:
    """With no terms to sum along the rows of `a`, torch only scales `x`."""
    if a.shape[-1] == 0:
        return _plus_scaled(x, -product, by_blas, scales.get("beta", 1))  # -0 adds nothing
    return _plus_scaled(x, product, by_blas, **scales)


@_product("addmm.default addmm.out baddbmm.default baddbmm.out")
def _addmm(call: Call, x: Value, a: Value, b: Value, **scales: Value) -> Value:
    # Torch has a loop of its own for batches of small matrices.
    small = (
        a.rank == 3 and "alpha" in scales and a.shape[1] * math.prod(b.shape[1:]) < _SMALL_PRODUCT
    )
    return _plus_product(x, a, matmul(call, a, b), a.dtype in _BLAS_TYPES and not small, scales)


@_product("addmv")
def _addmv(call: Call, x: Value, a: Value, b: Value, **scales: Value) -> Value:
    return _plus_product(x, a, _times_vector(call, a, b), a.dtype in _BLAS_TYPES, scales)


@rule("addr")
def _addr(call: Call, x: Value, a: Value, b: Value, beta: Operand = 1, alpha: Operand = 1) -> Value:
    require_dtype(call.dtype, _BLAS_TYPES)
    a = a.to(call.dtype) * (alpha.to(call.dtype) if isinstance(alpha, Value) else alpha)
    return _plus_scaled(x, a.unsqueeze(1) * b.to(call.dtype), False, beta)


@rule("linalg_cross", exact_probe=True)
def _cross(call: Call, a: Value, b: Value, dim: int = -1) -> Value:
    result, dim = call.result(0, call.shapes[0]), dim % a.rank
    left, right = ([x.narrow(dim, i, 1) for i in range(3)] for x in (a, b))
    for i in range(3):
        j, k = (i + 1) % 3, (i + 2) % 3
        call.write(result.narrow(dim, i, 1), left[j] * right[k] - left[k] * right[j])
    return result


@rule("trace")
def _trace(call: Call, x: Value) -> Value:
    diagonal = x.viewed([smaller(*x.shape)], lambda w: w._replace(strides=(sum(w.strides),)))
    return call.sum(diagonal.to(call.dtype), [0]).squeeze([0])
