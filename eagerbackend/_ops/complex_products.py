"""Products of complex matrices: written out if one factor is tiny, and else one real product."""

import math
from collections.abc import Callable
from typing import Any

from eagerbackend._core.sizes import smaller
from eagerbackend._core.target import Target
from eagerbackend._ir.complex_value import Complex
from eagerbackend._ir.value import Value, broadcast_map
from eagerbackend._ops import formulas as f
from eagerbackend._ops.complex_numbers import COMPLEX_BEATS_NATIVE, COMPLEX_RULES
from eagerbackend._ops.matmul import matmul, transposed
from eagerbackend._ops.rule import Call, require

_LONGEST_WRITTEN_OUT = 8  # of the tiny factor's sides: a gate on three qubits
_FEWEST_RESULTS = 1 << 10  # on the host, fewer are not worth a kernel
_LEAST_SIDE, _LEAST_WORK = 32, 1 << 21


def _each(z: Complex, change: Callable[[Value], Value]) -> Complex:
    return Complex(*map(change, z.parts))


def _is_tiny(matrix: Any) -> bool:
    return all(0 < side <= _LONGEST_WRITTEN_OUT for side in matrix.shape[-2:])


def beats_native(target: Target, a: Any, b: Any) -> bool:
    if not target.has_tiles or len(a.shape) != len(b.shape) or len(a.shape) < 2:
        return False
    if math.prod(a.shape[:-1]) * b.shape[-1] < _FEWEST_RESULTS:
        return False
    blas_is_slow = "avx512f" in target.features and not target.is_intel  # elsewhere, at the peak
    return _is_tiny(a) or _is_tiny(b) or (blas_is_slow and outweighs_a_copy(a, b))


def outweighs_a_copy(a: Any, b: Any) -> bool:
    rows, columns = a.shape[-2], b.shape[-1]
    is_wide = smaller(rows, columns) >= _LEAST_SIDE
    return bool(is_wide and rows * a.shape[-1] * columns >= _LEAST_WORK)


def _product(call: Call, a: Complex, b: Complex) -> Complex:
    require(0 not in a.shape, "its input is empty")
    result: Any = call.result(0, (*a.shape[:-1], b.shape[-1]))
    multiply: Callable[[Call, Complex, Complex, Complex], None]
    if call.target.is_host and (_is_tiny(a) or _is_tiny(b)):
        is_turned = not _is_tiny(a) or (_is_tiny(b) and b.shape[-1] < a.shape[-2])
        multiply = _written_out
    else:
        is_turned, multiply = b.shape[-1] > 2 * a.shape[-2], _as_real
    if is_turned:
        multiply(call, *(_each(z, transposed) for z in (b, a, result)))
    else:
        multiply(call, a, b, result)
    return result


def _written_out(call: Call, tiny: Complex, b: Complex, result: Complex) -> None:
    """One step, in which a point is a whole column of `b` and of the result."""
    (rows, depth), down = tiny.shape[-2:], tiny.real.rank - 2
    writes = []
    for row in range(rows):
        real = imag = b.real.like(0)
        for k in range(depth):
            p, q = (part.narrow(down, row, 1).narrow(down + 1, k, 1) for part in tiny.parts)
            x, y = (part.narrow(down, k, 1) for part in b.parts)
            real, imag = f.fma(-q, y, f.fma(p, x, real)), f.fma(q, x, f.fma(p, y, imag))
        writes += [
            (result.real.narrow(down, row, 1), real),
            (result.imag.narrow(down, row, 1), imag),
        ]
    call.write_together(writes)
    call.is_heavy = True


def _as_real(call: Call, a: Complex, b: Complex, result: Complex) -> None:
    """A row of `a` is a real one of twice the length. A number of `b` becomes a block of four."""
    *batch, rows, depth = a.shape
    columns, rank = b.shape[-1], a.real.rank
    if a.real.attr.strides[-1] != 2:
        dense = call.temporary(call.dtype, (*a.shape, 2))
        parts = [dense.narrow(rank, i, 1).squeeze([rank]) for i in (0, 1)]
        call.write_together(list(zip(parts, a.parts, strict=True)))
        a = Complex(*parts)
    left = a.real.viewed(
        (*batch, rows, 2 * depth), lambda w: w._replace(strides=(*w.strides[:-1], 1))
    )
    if not any(broadcast_map(b.real, b.shape).strides[:-2]):  # one matrix for the whole batch
        b = _each(b, lambda x: x.viewed((*[1] * len(batch), depth, columns), lambda w: w))
    right = call.temporary(call.dtype, (*b.shape[:-2], 2 * depth, 2 * columns))
    blocks = {(0, 0): b.real, (0, 1): b.imag, (1, 0): -b.imag, (1, 1): b.real}
    call.write_together(
        [
            (right.narrow(rank - 2, i, depth, 2).narrow(rank - 1, j, columns, 2), value)
            for (i, j), value in blocks.items()
        ]
    )
    product = matmul(call, left, right)
    if result.real.attr.strides[-1] == 2:  # so that it is the product's epilogue
        whole = result.real.viewed(
            product.shape, lambda w: w._replace(strides=(*w.strides[:-1], 1))
        )
        return call.write(whole, product)
    parts = [product.narrow(rank - 1, i, columns, 2) for i in (0, 1)]
    call.write_together(list(zip(result.parts, parts, strict=True)))


for _name in ("mm", "bmm"):
    COMPLEX_RULES[_name], COMPLEX_BEATS_NATIVE[_name] = _product, beats_native
