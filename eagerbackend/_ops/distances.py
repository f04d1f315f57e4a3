"""Distances between the rows of matrices."""

import math

from eagerbackend._ir.value import Value, apply, constant, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.indexing import take_along
from eagerbackend._ops.reductions import vector_norm
from eagerbackend._ops.rule import Call, gpu_rule, require, rule


@rule("_cdist_forward", constants={"p": None})
def _distances(call: Call, x: Value, y: Value, p: float, mode: int | None) -> Value:
    """Between many points, torch's composite takes a matmul before it comes to this op."""
    gaps = x.unsqueeze(-2) - y.unsqueeze(-3)
    return vector_norm(call, gaps, p, [gaps.rank - 1], False)


@gpu_rule("_cdist_backward", constants={"p": None})
def _distances_backward(
    call: Call, grad: Value, x: Value, y: Value, p: float, norms: Value
) -> Value:
    gaps, grad, norms = x.unsqueeze(-2) - y.unsqueeze(-3), grad.unsqueeze(-1), norms.unsqueeze(-1)
    if p in (0, 1, math.inf):
        counts = abs(gaps).eq(norms) if p > 1 else constant(p, "bool")
        slopes = where(counts, f.sign(gaps), 0)
    else:
        power = call.number(p - 1, gaps.dtype)
        ratios = gaps / norms if p == 2 else f.sign(gaps) * apply("pow", abs(gaps) / norms, power)
        slopes = where(norms.eq(0) | gaps.eq(0), 0, ratios)
    return call.sum(grad * slopes, [gaps.rank - 2]).squeeze([gaps.rank - 2])


@rule("_pdist_forward", constants={"p": None}, exact_probe=True, native_on_host=True)
def _pairwise_distances(call: Call, x: Value, p: float) -> Value:
    """Counted from the end, the pairs fill a triangle whose row `r` starts at r (r + 1) / 2."""
    rows, (pairs,) = x.shape[0], call.shapes[0]
    require(x.shape[1], "its input is empty")
    back = call.positions([pairs], [-1], pairs - 1)
    row = ((f.sqrt(back.to("f64") * 8 + 1) - 1) / 2).to(back.dtype)
    last, within = call.number(rows - 1, back.dtype), back - apply("shr", row * (row + 1), 1)
    first, second = (
        take_along(call, x, 0, i.unsqueeze(1)) for i in (last - 1 - row, last - within)
    )
    return vector_norm(call, first - second, p, [1], False)
