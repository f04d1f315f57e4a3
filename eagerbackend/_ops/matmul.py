"""Matrix products and attention. On the host, torch's BLAS is faster and stays in charge."""

import functools
import math
from typing import Any

from eagerbackend._ir.trace import GPU_SERIAL_LIMIT
from eagerbackend._ir.value import Operand, Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.reductions import softmax_terms
from eagerbackend._ops.rule import Call, require, rule

_on_gpu = functools.partial(rule, gpu_only=True)

# Torch's attention takes the keys in blocks of this size, which is a power of two.
_KEY_BLOCK = 512
_BLAS_TYPES = ("f32", "f64")


def contract(call: Call, a: Value, b: Value, dims: list[int], only: Value | None = None) -> Value:
    """The sum of `a * b` over `dims`, which are dropped.

    Terms outside `only` are skipped: a factor of zero would not get rid of NaN or infinity.
    """
    work = a.widened().dtype if a.is_float or a.dtype == "i64" else "i32"
    products = a.to(work) * b.to(work)
    products = products if only is None else where(only, products, 0)
    outputs = math.prod(n for dim, n in enumerate(products.shape) if dim not in dims)
    serial = GPU_SERIAL_LIMIT if outputs >= 4096 else 0  # enough threads without splitting the sum
    return call.reduce("sum", products, dims, serial).squeeze(dims)


@_on_gpu("mm.default mm.out bmm.default bmm.out")
def matmul(call: Call, a: Value, b: Value, only: Value | None = None) -> Value:
    """`only` marks the elements of `a` that take part."""
    only = None if only is None else only.unsqueeze(-2)
    return contract(call, a.unsqueeze(-2), _transposed(b).unsqueeze(-3), [a.rank], only)


@_on_gpu("mv dot vdot")
def _times_vector(call: Call, a: Value, b: Value) -> Value:
    return contract(call, a, b, [a.rank - 1])


def _transposed(x: Value) -> Value:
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


@_on_gpu("addmm.default addmm.out baddbmm.default baddbmm.out")
def _addmm(call: Call, x: Value, a: Value, b: Value, **scales: Value) -> Value:
    # Torch has a loop of its own for batches of small matrices.
    small = a.rank == 3 and "alpha" in scales and a.shape[1] * math.prod(b.shape[1:]) < 400
    return _plus_scaled(x, matmul(call, a, b), a.dtype in _BLAS_TYPES and not small, **scales)


@_on_gpu("addmv")
def _addmv(call: Call, x: Value, a: Value, b: Value, **scales: Value) -> Value:
    return _plus_scaled(x, _times_vector(call, a, b), a.dtype in _BLAS_TYPES, **scales)


def _scale(call: Call, query: Value, scale: Value | None) -> Value:
    work = query.widened().dtype
    return call.number(query.shape[-1] ** -0.5, work) if scale is None else scale.to(work)


def _scores(
    call: Call, query: Value, key: Value, attn_mask: Any = None, scale: Any = None
) -> Value:
    require(query.shape[:2] == key.shape[:2], "its heads are grouped")
    scores = matmul(call, query, _transposed(key)) * _scale(call, query, scale)
    return scores if attn_mask is None else scores + attn_mask.to(scores.dtype)


def _causal(call: Call, scores: Value, filler: float) -> tuple[Value, Value]:
    """`scores` with `filler` for each later key, and the pairs that take part in any product.

    Torch skips the blocks of keys after a query's own, and multiplies by zero within that one.
    """
    query, key = (call.coordinate(scores.shape[2:], dim) for dim in (0, 1))
    return where(key <= query, scores, filler), key <= (query | (_KEY_BLOCK - 1))


@_on_gpu("_scaled_dot_product_flash_attention_for_cpu", constants={"dropout_p": None})
def _attention(
    call: Call, query: Value, key: Value, value: Value, _: float, causal: bool, **options: Any
) -> tuple[Value, Value]:
    if causal and options.get("attn_mask") is None:  # the rest of a long cache costs nothing
        used = min((query.shape[2] + _KEY_BLOCK - 1) // _KEY_BLOCK * _KEY_BLOCK, key.shape[2])
        key, value = key.narrow(2, 0, used), value.narrow(2, 0, used)
    scores = _scores(call, query, key, **options)
    scores, pairs = _causal(call, scores, -math.inf) if causal else (scores, None)
    top, grown, total = softmax_terms(call, scores, [3])
    masked_out = top.eq(-math.inf)
    weights = call.materialize(where(masked_out, 0, grown / total))
    logsumexp = where(masked_out, 0, top + f.log(total)).squeeze([3])
    return matmul(call, weights, value, pairs), logsumexp


@_on_gpu("_scaled_dot_product_flash_attention_for_cpu_backward", constants={"dropout_p": None})
def _attention_backward(call: Call, *arguments: Any, **options: Any) -> tuple[Value, Value, Value]:
    grad, query, key, value, output, logsumexp, _, causal = arguments
    weights = f.exp(_scores(call, query, key, **options) - logsumexp.unsqueeze(3))
    weights, pairs = _causal(call, weights, 0) if causal else (weights, None)
    weights, turned = call.materialize(weights), None if pairs is None else _transposed(pairs)
    level = contract(call, grad, output, [3]).unsqueeze(3)
    to_scores = weights * (matmul(call, grad, _transposed(value)) - level)
    to_scores = call.materialize(to_scores * _scale(call, query, options.get("scale")))
    return (
        matmul(call, to_scores, key, pairs),
        matmul(call, _transposed(to_scores), query, turned),
        matmul(call, _transposed(weights), grad, turned),
    )
