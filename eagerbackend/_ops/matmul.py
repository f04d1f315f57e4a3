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


def contract(call: Call, a: Value, b: Value, dims: list[int]) -> Value:
    """The sum of `a * b` over `dims`, which are dropped."""
    work = a.widened().dtype if a.is_float or a.dtype == "i64" else "i32"
    products = a.to(work) * b.to(work)
    outputs = math.prod(n for dim, n in enumerate(products.shape) if dim not in dims)
    serial = GPU_SERIAL_LIMIT if outputs >= 4096 else 0  # enough threads without splitting the sum
    return call.reduce("sum", products, dims, serial).squeeze(dims)


@_on_gpu("mm.default mm.out bmm.default bmm.out")
def matmul(call: Call, a: Value, b: Value) -> Value:
    return contract(call, a.unsqueeze(-2), _transposed(b).unsqueeze(-3), [a.rank])


@_on_gpu("mv dot vdot")
def _times_vector(call: Call, a: Value, b: Value) -> Value:
    return contract(call, a, b, [a.rank - 1])


def _transposed(x: Value) -> Value:
    return x.permute(*range(x.rank - 2), x.rank - 1, x.rank - 2)


def _plus_scaled(x: Value, product: Value, beta: Operand = 1, alpha: Operand = 1) -> Value:
    x = x.to(product.dtype)
    if isinstance(alpha, Value):
        product = product * alpha.to(x.dtype)
    if isinstance(beta, Value):  # a beta of zero ignores `x`, NaN included
        x = where(beta.to(x.dtype).eq(0), 0, x * beta.to(x.dtype))
    return product + x


@_on_gpu("addmm.default addmm.out baddbmm.default baddbmm.out")
def _addmm(call: Call, x: Value, a: Value, b: Value, **scales: Value) -> Value:
    return _plus_scaled(x, matmul(call, a, b), **scales)


@_on_gpu("addmv")
def _addmv(call: Call, x: Value, a: Value, b: Value, **scales: Value) -> Value:
    return _plus_scaled(x, _times_vector(call, a, b), **scales)


def _scale(call: Call, query: Value, scale: Value | None) -> Value:
    work = query.widened().dtype
    return call.number(query.shape[-1] ** -0.5, work) if scale is None else scale.to(work)


def _scores(
    call: Call, query: Value, key: Value, causal: bool, attn_mask: Any = None, scale: Any = None
) -> Value:
    require(query.shape[:2] == key.shape[:2], "its heads are grouped")
    scores = matmul(call, query, _transposed(key)) * _scale(call, query, scale)
    if attn_mask is not None:
        scores = scores + attn_mask.to(scores.dtype)
    if causal:
        scores = where(call.positions(scores.shape[2:], (1, -1)) < 0, -math.inf, scores)
    return scores


@_on_gpu("_scaled_dot_product_flash_attention_for_cpu", constants={"dropout_p": None})
def _attention(
    call: Call, query: Value, key: Value, value: Value, _: float, causal: bool, **options: Any
) -> tuple[Value, Value]:
    top, grown, total = softmax_terms(call, _scores(call, query, key, causal, **options), [3])
    masked_out = top.eq(-math.inf)
    weights = call.materialize(where(masked_out, 0, grown / total))
    return matmul(call, weights, value), where(masked_out, 0, top + f.log(total)).squeeze([3])


@_on_gpu("_scaled_dot_product_flash_attention_for_cpu_backward", constants={"dropout_p": None})
def _attention_backward(call: Call, *arguments: Any, **options: Any) -> tuple[Value, Value, Value]:
    grad, query, key, value, output, logsumexp, _, causal = arguments
    scores = _scores(call, query, key, causal, **options)
    weights = call.materialize(f.exp(scores - logsumexp.unsqueeze(3)))
    level = contract(call, grad, output, [3]).unsqueeze(3)
    to_scores = weights * (matmul(call, grad, _transposed(value)) - level)
    to_scores = call.materialize(to_scores * _scale(call, query, options.get("scale")))
    return (
        matmul(call, to_scores, key),
        matmul(call, _transposed(to_scores), query),
        matmul(call, _transposed(weights), grad),
    )
