"""Running totals, in linear time."""

import functools
from collections.abc import Callable
from typing import Any

from eagerbackend._ir.value import Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops import gpu_scans
from eagerbackend._ops.gpu_scans import Term
from eagerbackend._ops.rule import Call, rule


def _running(kind: str, call: Call, x: Value, dim: int, term: Term = lambda x: x) -> Value:
    if call.target.is_gpu:
        return gpu_scans.running(call, kind, x, dim, term)
    terms = term(x)
    # As in torch.
    is_widened = terms.dtype == call.dtype == "f32" and kind not in ("max", "min")
    return call.scan(kind, terms.to("f64") if is_widened else terms, dim)


def _register(name: str, lower: Callable[..., Any]) -> None:
    @rule(name)
    def of_any_rank(call: Call, x: Value, dim: int, **_: Any) -> Any:
        if x.rank:
            return lower(call, x, dim % x.rank, lambda x: x.to(call.dtype).promoted())
        found = of_any_rank(call, x.unsqueeze(0), 0)
        return tuple(v.squeeze([0]) for v in (found if isinstance(found, tuple) else [found]))


def _logcumsumexp(call: Call, x: Value, dim: int, term: Term) -> Value:
    """Its roundings could make it step back, unless they are those of a wider type."""
    total = _running("logsum", call, x, dim, term)
    return _running("max", call, total, dim) if total.dtype == term(x).dtype else total


def _running_extreme(kind: str, call: Call, x: Value, dim: int, term: Term) -> tuple[Value, Value]:
    """The index is that of the last element to equal the extreme, or of the last NaN."""
    own, position = term(x), call.coordinate(x.shape, dim)
    values = call.materialize(_running(kind, call, x, dim, term))
    records = call.materialize(where(own.eq(values) | f.isnan(own), position, 0))
    return values, _running("max", call, records, dim)


_register("cumsum", functools.partial(_running, "sum"))
_register("cumprod", functools.partial(_running, "prod"))
_register("logcumsumexp _logcumsumexp", _logcumsumexp)
_register("cummax", functools.partial(_running_extreme, "max"))
_register("cummin", functools.partial(_running_extreme, "min"))


def running_count(call: Call, mask: Value, dim: int, dtype: str) -> Value:
    return _running("sum", call, mask, dim, lambda x: x.to(dtype))
