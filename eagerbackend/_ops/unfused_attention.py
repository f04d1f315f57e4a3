"""Attention on a GPU as products and a softmax, with stored scores.

Each operand is (batch, head of the keys, head within its group, row, channel).
"""

import math
from typing import Any

from eagerbackend._core.kernel import TORCH_KEY_BLOCK
from eagerbackend._ir.value import Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.matmul import contract, matmul, transposed
from eagerbackend._ops.reductions import softmax_terms
from eagerbackend._ops.rule import Call, require


def _grouped(key: Value, *operands: Value) -> list[Value]:
    batch, heads = key.shape[:2]
    fits = heads and all(x.shape[0] == batch and x.shape[1] % heads == 0 for x in operands)
    require(fits, "its operands do not fit together")
    return [x.grouped(heads) for x in (key, *operands)]


def _scores(call: Call, query: Value, key: Value, scale: Value, mask: Any) -> Value:
    scores = matmul(call, query, transposed(key)) * scale
    if mask is None:
        return scores
    batch, heads, members, *pairs = scores.shape
    return scores + mask.expand((batch, heads * members, *pairs)).grouped(heads).to(scores.dtype)


def _causal(call: Call, scores: Value, filler: float) -> tuple[Value, Value]:
    """`scores` with `filler` for each later key, and the pairs that take part in any product.

    Torch skips the blocks of keys after a query's own, and multiplies by zero within that one.
    """
    query, key = (call.coordinate(scores.shape[3:], dim) for dim in (0, 1))
    return where(key <= query, scores, filler), key <= (query | (TORCH_KEY_BLOCK - 1))


def _as_results(call: Call, models: list[Value], values: list[Value]) -> tuple[Value, ...]:
    """With the heads that the `models` have."""
    results = []
    for position, (model, value) in enumerate(zip(models, values, strict=True)):
        results.append(call.result(position, (*model.shape[:2], *value.shape[3:])))
        call.write(results[-1].grouped(value.shape[1]), value)
    return tuple(results)


def forward(
    call: Call, given: Value, key: Value, value: Value, causal: bool, scale: Value, mask: Any
) -> tuple[Value, ...]:
    if causal and mask is None:  # the rest of a long cache costs nothing
        blocks = (given.shape[2] + TORCH_KEY_BLOCK - 1) // TORCH_KEY_BLOCK
        used = min(blocks * TORCH_KEY_BLOCK, key.shape[2])
        key, value = key.narrow(2, 0, used), value.narrow(2, 0, used)
    key, value, query = _grouped(key, value, given)
    scores = _scores(call, query, key, scale, mask)
    scores, pairs = _causal(call, scores, -math.inf) if causal else (scores, None)
    top, grown, total = softmax_terms(call, scores, [4])
    masked_out = top.eq(-math.inf)
    weights = call.materialize(where(masked_out, 0, grown / total))
    logsumexp = where(masked_out, 0, top + f.log(total)).squeeze([4])
    return _as_results(call, [given, given], [matmul(call, weights, value, pairs), logsumexp])


def backward(
    call: Call, operands: list[Value], causal: bool, scale: Value, mask: Any
) -> tuple[Value, ...]:
    """The `operands` are the key, value, query, gradient, output and logsumexp."""
    key, value, query, grad, output, logsumexp = _grouped(*operands)
    weights = f.exp(_scores(call, query, key, scale, mask) - logsumexp.unsqueeze(4))
    weights, pairs = _causal(call, weights, 0) if causal else (weights, None)
    weights, level = call.materialize(weights), contract(call, grad, output, [4]).unsqueeze(4)
    to_scores = weights * (matmul(call, grad, transposed(value)) - level)
    to_scores = call.materialize(to_scores * scale)

    def over_queries(factor: Value, rows: Value) -> Value:
        only = None if pairs is None else pairs.unsqueeze(2)
        return contract(call, factor.unsqueeze(5), rows.unsqueeze(4), [2, 3], only).unsqueeze(2)

    to_query = matmul(call, to_scores, key, pairs)
    gradients = [to_query, over_queries(to_scores, query), over_queries(weights, grad)]
    return _as_results(call, [operands[2], *operands[:2]], gradients)
