"""Distances between the rows of matrices."""

from eagerbackend._ir.value import Value, apply
from eagerbackend._ops import formulas as f
from eagerbackend._ops.indexing import take_along
from eagerbackend._ops.reductions import vector_norm
from eagerbackend._ops.rule import Call, require, rule


@rule("_cdist_forward", constants={"p": None})
def _distances(call: Call, x: Value, y: Value, p: float, mode: int | None) -> Value:
    """Between many points, torch's composite takes a matmul before it comes to this op."""
    gaps = x.unsqueeze(-2) - y.unsqueeze(-3)
    return vector_norm(call, gaps, p, [gaps.rank - 1], False)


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
