"""Attention, as kernels of its own. What a GPU's do not take is made of products and a softmax."""

import math
from typing import Any

from eagerbackend._core.contraction import Attention, AttentionForm
from eagerbackend._core.kernel import GPU_ATTENTION_TILE, MOST_CHANNELS, TORCH_KEY_BLOCK
from eagerbackend._core.target import Target
from eagerbackend._ir.value import Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops import tiled
from eagerbackend._ops.matmul import contract, matmul, transposed
from eagerbackend._ops.reductions import softmax_terms
from eagerbackend._ops.rule import Call, gpu_rule, require

_NAME = "_scaled_dot_product_flash_attention_for_cpu"
_GPU_CHANNELS = 128
_PASSES_A_TILE = 256
_KEY = 4  # among (batch, head of the keys, head within its group, query, key, channel)


def _is_regular(query: Any, key: Any, value: Any) -> bool:
    fits = key.shape == value.shape and query.shape[::3] == key.shape[::3]
    return fits and 0 not in (*query.shape, *key.shape) and query.shape[1] % key.shape[1] == 0


def _beats_native(target: Target, query: Any, key: Any, value: Any, *_: Any) -> bool:
    is_narrow = _is_regular(query, key, value) and query.shape[3] <= MOST_CHANNELS
    return is_narrow and tiled.beats_native(target, query, query.shape[2])


def _tiles(size: int) -> int:
    return (size + GPU_ATTENTION_TILE - 1) // GPU_ATTENTION_TILE


def _is_one_kernel(call: Call, query: Value, key: Value, value: Value) -> bool:
    """A GPU's has its sums in float32 registers, and a workgroup goes through a whole sequence."""
    if call.target.is_host:
        return True
    if not _is_regular(query, key, value) or query.dtype == "f64" or key.shape[3] > _GPU_CHANNELS:
        return False
    rounds = _tiles(key.shape[2]) + query.shape[1] // key.shape[1] * _tiles(query.shape[2])
    return rounds * _tiles(key.shape[3]) * _PASSES_A_TILE < call.target.most_passes


class _Space:
    """Lays operands out for the kernels. A single query's heads stand in for queries."""

    def __init__(
        self, call: Call, query: Value, key: Value, causal: bool, mask: Value | None
    ) -> None:
        self._width = int(_tiles(key.shape[3])) if call.target.is_gpu else 0
        self._queries, self._heads, self._causal = query.shape[:3], key.shape[1], causal
        self._is_folded = query.shape[2] == 1 and not causal
        self.shape = (*self.by_query(query).shape[:_KEY], *key.shape[2:])
        self._masks = []
        if mask is not None:
            self._masks = [self._grouped(mask.expand((*self._queries, key.shape[2]))).unsqueeze(5)]

    def _grouped(self, x: Value) -> Value:
        x = x.grouped(self._heads)
        return x.permute(0, 1, 3, 2, 4) if self._is_folded else x

    def by_query(self, x: Value) -> Value:
        return self._grouped(x if x.rank == 4 else x.unsqueeze(3)).unsqueeze(_KEY)

    def by_key(self, x: Value) -> Value:
        return x.unsqueeze(2, 3)

    def form_on_cpu(self, key: Value, value: Value) -> AttentionForm:
        """The backward pass takes the same, so that it finds the very scores of the forward one."""
        is_whole = all(x.attr.strides[3] == 1 for x in (key, value)) and key.shape[3] >= 16
        return "dots" if is_whole and self.shape[3] <= tiled.FEW_ROWS else "panels"

    def node(self, op: str, form: AttentionForm, scale: Value, *operands: Value) -> Value:
        settings = Attention(form, self._causal, bool(self._masks), self._width)
        return Value(op, scale.dtype, self.shape, (scale, *operands, *self._masks), settings)


def _whole(
    call: Call, query: Value, key: Value, value: Value, causal: bool, **options: Any
) -> tuple[Value, Value]:
    space = _Space(call, query, key, causal, options.get("attn_mask"))
    results = call.result(0, query.shape), call.result(1, query.shape[:3])
    form: AttentionForm = "queries" if call.target.is_gpu else space.form_on_cpu(key, value)
    operands = space.by_query(query), space.by_key(key), space.by_key(value)
    node = space.node("attention", form, _scale(call, query, options.get("scale")), *operands)
    call.whole_kernel(node, [_KEY], [*map(space.by_query, results)])
    return results


def _whole_backward(call: Call, *arguments: Any, **options: Any) -> tuple[Value, Value, Value]:
    grad, query, key, value, output, logsumexp, _, causal = arguments
    fits = grad.shape == output.shape == query.shape and logsumexp.shape == query.shape[:3]
    require(fits and logsumexp.dtype == query.widened().dtype, "its operands do not fit together")
    space = _Space(call, query, key, causal, options.get("attn_mask"))
    level = call.materialize(call.reduce("sum", grad.widened() * output.widened(), [3]))
    results = [call.result(i, x.shape) for i, x in enumerate((query, key, value))]
    is_wide = call.target.is_gpu or query.dtype == level.dtype  # a CPU adds to it, block by block
    to_query = results[0] if is_wide else call.temporary(level.dtype, query.shape)
    operands = [space.by_query(query), space.by_key(key), space.by_key(value)]
    operands += map(space.by_query, (grad, logsumexp, level))
    scale = _scale(call, query, options.get("scale"))
    targets = [space.by_query(to_query), *map(space.by_key, results[1:])]
    shares: dict[AttentionForm, list[Value]] = {"queries": targets[:1], "keys": targets[1:]}
    shares = shares if call.target.is_gpu else {space.form_on_cpu(key, value): targets}
    for form, own in shares.items():
        call.whole_kernel(space.node("attention_backward", form, scale, *operands), [_KEY], own)
    return to_query, results[1], results[2]


def _scale(call: Call, query: Value, scale: Value | None) -> Value:
    work = query.widened().dtype
    return call.number(query.shape[-1] ** -0.5, work) if scale is None else scale.to(work)


def _scores(
    call: Call, query: Value, key: Value, attn_mask: Any = None, scale: Any = None
) -> Value:
    require(query.shape[:2] == key.shape[:2], "its heads are grouped")
    scores = matmul(call, query, transposed(key)) * _scale(call, query, scale)
    return scores if attn_mask is None else scores + attn_mask.to(scores.dtype)


def _causal(call: Call, scores: Value, filler: float) -> tuple[Value, Value]:
    """`scores` with `filler` for each later key, and the pairs that take part in any product.

    Torch skips the blocks of keys after a query's own, and multiplies by zero within that one.
    """
    query, key = (call.coordinate(scores.shape[2:], dim) for dim in (0, 1))
    return where(key <= query, scores, filler), key <= (query | (TORCH_KEY_BLOCK - 1))


@gpu_rule(_NAME, beats_native=_beats_native, constants={"dropout_p": None})
def _attention(
    call: Call, query: Value, key: Value, value: Value, _: float, causal: bool, **options: Any
) -> tuple[Value, Value]:
    if _is_one_kernel(call, query, key, value):
        return _whole(call, query, key, value, causal, **options)
    if causal and options.get("attn_mask") is None:  # the rest of a long cache costs nothing
        used = min(
            (query.shape[2] + TORCH_KEY_BLOCK - 1) // TORCH_KEY_BLOCK * TORCH_KEY_BLOCK,
            key.shape[2],
        )
        key, value = key.narrow(2, 0, used), value.narrow(2, 0, used)
    scores = _scores(call, query, key, **options)
    scores, pairs = _causal(call, scores, -math.inf) if causal else (scores, None)
    top, grown, total = softmax_terms(call, scores, [3])
    masked_out = top.eq(-math.inf)
    weights = call.materialize(where(masked_out, 0, grown / total))
    logsumexp = where(masked_out, 0, top + f.log(total)).squeeze([3])
    return matmul(call, weights, value, pairs), logsumexp


@gpu_rule(
    f"{_NAME}_backward",
    beats_native=lambda target, grad, *operands: _beats_native(target, *operands),
    constants={"dropout_p": None},
)
def _attention_backward(call: Call, *arguments: Any, **options: Any) -> tuple[Value, Value, Value]:
    if _is_one_kernel(call, *arguments[1:4]):
        return _whole_backward(call, *arguments, **options)
    grad, query, key, value, output, logsumexp, _, causal = arguments
    weights = f.exp(_scores(call, query, key, **options) - logsumexp.unsqueeze(3))
    weights, pairs = _causal(call, weights, 0) if causal else (weights, None)
    weights, turned = call.materialize(weights), None if pairs is None else transposed(pairs)
    level = contract(call, grad, output, [3]).unsqueeze(3)
    to_scores = weights * (matmul(call, grad, transposed(value)) - level)
    to_scores = call.materialize(to_scores * _scale(call, query, options.get("scale")))
    return (
        matmul(call, to_scores, key, pairs),
        matmul(call, transposed(to_scores), query, turned),
        matmul(call, transposed(weights), grad, turned),
    )
