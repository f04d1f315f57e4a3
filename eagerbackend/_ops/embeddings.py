"""What writes to an embedding's table, or to its gradient."""

from eagerbackend._ir.value import Value, constant, where
from eagerbackend._ops.collisions import put_shifted
from eagerbackend._ops.indexing import advanced, checked, moved, pick
from eagerbackend._ops.reductions import vector_norm
from eagerbackend._ops.rule import Call, gpu_rule, require


def _add_rows(call: Call, table: Value, index: Value, rows: Value) -> None:
    call.write(table, table.like(0))
    origin, shift, serial = advanced(call, table, {0: index})
    put_shifted(call, origin, shift, rows, serial, accumulate=True)


@gpu_rule("embedding_dense_backward", exact_probe=True)
def _embedding_backward(
    call: Call, grad: Value, index: Value, rows: int, padding: int, by_frequency: bool
) -> Value:
    require(grad.shape[:-1] == index.shape, "its gradient is reshaped")
    if by_frequency:
        counts = call.temporary("i32", [rows])
        _add_rows(call, counts, index, constant(1, counts.dtype))
        share = 1 / pick(call, counts, [index]).to(grad.widened().dtype)
        grad = grad * share.to(grad.dtype).unsqueeze(-1)
    result = call.result(0, (rows, grad.shape[-1]))
    is_padding = index.eq(call.number(padding, index.dtype))
    _add_rows(call, result, index, where(is_padding.unsqueeze(-1), 0, grad))
    return result


@gpu_rule("embedding_renorm", constants={"norm_type": None})
def _renorm(call: Call, table: Value, index: Value, most: Value, norm_type: float) -> Value:
    """A row that is picked twice is written twice, with the same values."""
    result = call.result(0, table.shape)
    require(result.attr == table.attr, "there is no rule for it")
    origin, shift, _ = advanced(call, table, {0: checked(call, index, table.shape[0], wraps=True)})
    rows = moved(origin, shift)
    norm = vector_norm(call, rows, norm_type, [-1], True).to(table.dtype).widened()
    most = most.to(norm.dtype)
    scaled = rows.widened() * where(norm > most, most / (norm + 1e-7), 1)
    put_shifted(call, origin, shift, call.materialize(scaled.to(table.dtype)), [], False)
    return result
