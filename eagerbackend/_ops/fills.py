"""Copies, casts, and tensors made from numbers."""

from collections.abc import Sequence
from typing import Any

from eagerbackend._ir.value import Operand, Value, constant, where
from eagerbackend._ops.rule import Call, rule


def _filled(call: Call, shape: Sequence[int], value: Operand) -> Value:
    # Zero and one arrive at launch like any other value, so that all fills share a kernel.
    scalar = value if isinstance(value, Value) else call.number(value, call.dtype)
    return scalar.to(call.dtype).expand(shape)


def _register_constant(word: str, value: int) -> None:
    rule(word)(lambda call, size, **_: _filled(call, size, value))
    rule(f"new_{word}")(lambda call, x, size, **_: _filled(call, size, value))
    rule(f"{word}_like")(lambda call, x, **_: _filled(call, x.shape, value))


_register_constant("zeros", 0)
_register_constant("ones", 1)
rule("full")(lambda call, size, value, **_: _filled(call, size, value))
rule("new_full")(lambda call, x, size, value, **_: _filled(call, size, value))
rule("scalar_tensor")(lambda call, value, **_: _filled(call, (), value))
rule("full_like fill", pointwise=True)(lambda call, x, value, **_: _filled(call, x.shape, value))
rule("zero", pointwise=True)(lambda call, x: _filled(call, x.shape, 0))
rule("clone _to_copy lift_fresh_copy", pointwise=True)(lambda call, x, **_: x)
rule("copy", pointwise=True)(lambda call, x, source, _: source.expand(x.shape))


@rule("eye", exact_probe=True)
def _eye(call: Call, rows: int, columns: int | None = None, **_: Any) -> Value:
    shape = rows, rows if columns is None else columns
    return where(call.positions(shape, (1, -1)).eq(0), constant(1, call.dtype), 0)


def _triangle(call: Call, x: Value, diagonal: int, sign: int) -> Value:
    limit = max(x.shape[-2:])
    offset = -sign * max(-limit, min(diagonal, limit))
    return where(call.positions(x.shape[-2:], (-sign, sign), offset) >= 0, x, 0)


rule("triu", pointwise=True)(lambda call, x, diagonal: _triangle(call, x, diagonal, 1))
rule("tril", pointwise=True)(lambda call, x, diagonal: _triangle(call, x, diagonal, -1))
