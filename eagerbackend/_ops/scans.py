"""Running totals, in linear time. A GPU takes them within blocks, and then over the blocks."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from eagerbackend._core.kernel import identity_of
from eagerbackend._core.sizes import smaller
from eagerbackend._ir.value import Number, Value, apply, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.indexing import take_along
from eagerbackend._ops.rule import Call, require, rule

_BLOCK = 64
_HEADROOM = 2.0**32

Term = Callable[[Value], Value]


class _Totals(NamedTuple):
    """`of_block` reduces the first dimension. `join` takes an earlier and a later total."""

    kind: str
    of_block: Callable[[Call, Value], Value]
    join: Callable[[Value, Value], Value]
    identity: Number


def _reduced(kind: str, call: Call, terms: Value) -> Value:
    return call.reduce(kind, terms, [0], _BLOCK, range(terms.rank))


def _log_sum_exp(call: Call, terms: Value) -> Value:
    top = _reduced("max", call, terms)
    base = where(f.isinf(top), 0, top)
    return where(f.isinf(top), top, base + f.log(_reduced("sum", call, f.exp(terms - base))))


_SUMS = _Totals("sum", functools.partial(_reduced, "sum"), Value.__add__, 0)
_PRODUCTS = _Totals("prod", functools.partial(_reduced, "prod"), Value.__mul__, 1)


def _extremes(kind: str, dtype: str) -> _Totals:
    join = f.maximum if kind == "max" else f.minimum
    return _Totals(kind, functools.partial(_reduced, kind), join, identity_of(kind, dtype))


def _in_blocks(
    call: Call, x: Value, dim: int, term: Term, totals: _Totals
) -> tuple[Value, Value | None]:
    """The running totals of `term` of the operand `x` within each block, and if there are several,
    the totals of all blocks but the last."""
    length, rank = x.shape[dim], x.rank

    def between(first: Value, last: Value) -> Value:
        steps = call.coordinate([smaller(length, _BLOCK)], 0).along(0, rank + 1)
        first, last = (end.along(dim + 1, rank + 1) for end in (first, last))
        terms = term(take_along(call, x.unsqueeze(0), dim + 1, first + steps))
        return totals.of_block(call, where(first + steps <= last, terms, totals.identity)).squeeze(
            [0]
        )

    own = call.coordinate([length], 0)
    within = between(own & -_BLOCK, own)
    if length <= _BLOCK:
        return within, None
    starts = call.positions([(length - 1) // _BLOCK], [_BLOCK])
    return within, call.materialize(between(starts, starts + (_BLOCK - 1)))


def _before(call: Call, running: Value, like: Value, dim: int, identity: Number) -> Value:
    """For each element of `like`, the running total of the blocks before its own."""
    block = apply("quotient", call.coordinate([like.shape[dim]], 0), _BLOCK).along(dim, like.rank)
    return where(block > 0, take_along(call, call.materialize(running), dim, block - 1), identity)


def _running(call: Call, x: Value, dim: int, term: Term, totals: _Totals) -> Value:
    if not call.on_gpu:
        terms = term(x)
        # As in torch.
        is_widened = terms.dtype == call.dtype == "f32" and totals.kind not in ("max", "min")
        return call.scan(totals.kind, terms.to("f64") if is_widened else terms, dim)
    within, blocks = _in_blocks(call, x, dim, term, totals)
    if blocks is None:
        return within
    earlier = _running(call, blocks, dim, lambda total: total, totals)
    return totals.join(_before(call, earlier, x, dim, totals.identity), within)


def _running_products(call: Call, x: Value, dim: int, term: Term) -> tuple[Value, Value]:
    """As mantissas and exponents: a block's product can overflow where the whole does not."""
    within, blocks = _in_blocks(call, x, dim, lambda x: f.frexp(term(x))[0], _PRODUCTS)
    exponents = _running(call, x, dim, lambda x: f.frexp(term(x))[1], _SUMS)
    if blocks is not None:
        earlier = _running_products(call, blocks, dim, lambda total: total)
        within *= _before(call, earlier[0], x, dim, 1)
        exponents += _before(call, earlier[1], x, dim, 0)
    mantissas, more = f.frexp(within)
    return mantissas, exponents + more


def _computed_as(dtype: str) -> Term:
    def term(x: Value) -> Value:
        x = x.to(dtype)
        return x.widened() if x.is_float or x.dtype == "i64" else x.to("i32")

    return term


def _scan(name: str) -> Callable[[Callable[..., Any]], None]:
    def register(lower: Callable[..., Any]) -> None:
        @rule(name)
        def checked(call: Call, x: Value, dim: int, **_: Any) -> Any:
            if x.rank:
                return lower(call, x, dim % x.rank, _computed_as(call.dtype))
            found = lower(call, x.unsqueeze(0), 0, _computed_as(call.dtype))
            return tuple(v.squeeze([0]) for v in (found if isinstance(found, tuple) else [found]))

    return register


@_scan("cumsum")
def _cumsum(call: Call, x: Value, dim: int, term: Term) -> Value:
    total = _running(call, x, dim, term, _SUMS)
    if call.dtype != "f32" or not call.on_gpu:
        return total
    # Torch's running total is a float64, which comes back from overflow.
    shrunk = _running(call, x, dim, lambda x: term(x) * (1 / _HEADROOM), _SUMS)
    return where(abs(total) < math.inf, total, shrunk * _HEADROOM)


@_scan("cumprod")
def _cumprod(call: Call, x: Value, dim: int, term: Term) -> Value:
    if not (term(x).is_float and call.on_gpu):
        return _running(call, x, dim, term, _PRODUCTS)
    require(x.shape[dim] < 1 << 20, "its exponents could overflow")
    return f.ldexp(*_running_products(call, x, dim, term))


@_scan("logcumsumexp _logcumsumexp")
def _logcumsumexp(call: Call, x: Value, dim: int, term: Term) -> Value:
    return _running(call, x, dim, term, _Totals("logsum", _log_sum_exp, f.log_add, -math.inf))


def _running_extreme(kind: str, call: Call, x: Value, dim: int, term: Term) -> tuple[Value, Value]:
    """The index is that of the last element to equal the extreme, or of the last NaN."""
    own, position = term(x), call.coordinate(x.shape, dim)
    values = call.materialize(_running(call, x, dim, term, _extremes(kind, own.dtype)))
    records = call.materialize(where(own.eq(values) | f.isnan(own), position, 0))
    return values, _running(call, records, dim, lambda x: x, _extremes("max", position.dtype))


_scan("cummax")(functools.partial(_running_extreme, "max"))
_scan("cummin")(functools.partial(_running_extreme, "min"))


def running_count(call: Call, mask: Value, dim: int, dtype: str) -> Value:
    return _running(call, mask, dim, lambda x: x.to(dtype), _SUMS)
