"""Running totals on a GPU, which has no loop that carries one.

A total is a tuple of values. Terms are joined one by one within blocks, then the blocks' totals
within blocks of blocks, and so on. An element takes its own block's running total, and joins to it
what precedes it on each level, from the inside out. So the last element of a block has the very
number that the next block starts from: a neutral term changes nothing, and terms that all push one
way give totals that never step back.

Where a GPU has subgroups, a block of terms that lie side by side is joined as a tree, by the same
rule: its threads hand each other the total of each lower half.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from eagerbackend._ir.value import Value, apply, broadcast_shapes, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.indexing import take_along
from eagerbackend._ops.rule import Call

_BLOCK = 16
_HEADROOM = 2.0**32

Term = Callable[[Value], Value]
Total = tuple[Value, ...]  # all of one dtype


class _Algebra(NamedTuple):
    """`lift` makes a total of a term, and `join` one of an earlier and a later. Totals go through
    `tidy` before they are stored."""

    lift: Callable[[Value], Total]
    join: Callable[[Total, Total], Total]
    tidy: Callable[[Total], Total] = tuple


def _stored(call: Call, total: Total) -> Total:
    """Interleaved, so that one kernel writes all parts."""
    rank = total[0].rank
    memory = call.temporary(total[0].dtype, (*total[0].shape, len(total)))
    parts = tuple(memory.narrow(rank, i, 1).squeeze([rank]) for i in range(len(total)))
    call.write_together(list(zip(parts, total, strict=True)))
    return parts


def _either(condition: Value, if_true: Total, if_false: Total) -> Total:
    return tuple(where(condition, *pair) for pair in zip(if_true, if_false, strict=True))


def _totals(call: Call, x: Value, dim: int, term: Term, algebra: _Algebra) -> Total:
    """They read the operand `x` at other places than their own."""

    def places(count: int, step: int = 1) -> Value:
        return call.positions([count], [step]).along(dim, x.rank)

    def terms_at(place: Value) -> Total:
        return algebra.lift(term(take_along(call, x, dim, place)))

    def parts_at(parts: Total, place: Value) -> Total:
        return tuple(take_along(call, part, dim, place) for part in parts)

    def within_block(at: Callable[[Value], Total], last: Value) -> Total:
        first = last & -_BLOCK
        total = at(first)
        for place in (first + step for step in range(1, _BLOCK)):
            total = _either(place <= last, algebra.join(total, at(place)), total)
        return total

    def as_tree(first: Value, size: int) -> Total:
        if size == 1:
            return terms_at(first)
        return algebra.join(as_tree(first, size // 2), as_tree(first + size // 2, size // 2))

    size = min(call.target.subgroup_size, _BLOCK)
    is_tree = size and math.prod(x.shape[dim + 1 :]) == 1 and x.shape[dim] >= _BLOCK
    size, block = size if is_tree else _BLOCK, places(x.shape[dim])
    if is_tree:
        total = _by_exchanges(algebra, algebra.lift(term(x)), block, size)
    else:
        total = within_block(terms_at, block)
    if (count := (x.shape[dim] - 1) // size) == 0:
        return total
    firsts = places(count, size)
    whole = as_tree(firsts, size) if is_tree else within_block(terms_at, firsts + size - 1)
    blocks, block = _stored(call, algebra.tidy(whole)), apply("quotient", block, size)
    while True:
        running = within_block(functools.partial(parts_at, blocks), places(count))
        running = _stored(call, algebra.tidy(running))
        joined = algebra.join(parts_at(running, block - 1), total)
        total, count = _either((block & (_BLOCK - 1)).ne(0), joined, total), count // _BLOCK
        if count == 0:
            return total
        blocks = tuple(part.narrow(dim, _BLOCK - 1, count, _BLOCK) for part in running)
        block = apply("quotient", block, _BLOCK)


def _by_exchanges(algebra: _Algebra, total: Total, place: Value, size: int) -> Total:
    """The running totals within blocks of this size, from each point's own term."""
    for half in (1 << n for n in range(size.bit_length() - 1)):
        flipped = place ^ ((place & -2 * half) | (half - 1))  # to the last of the lower half
        shape = broadcast_shapes(place.shape, *(x.shape for x in total))
        lower = tuple(Value("exchange", x.dtype, shape, (x, flipped), size) for x in total)
        total = _either((place & half).ne(0), algebra.join(lower, total), total)
    return total


def _first_exit(call: Call, dim: int, is_out: Value, is_low: Value) -> tuple[Value, Value]:
    """Torch's total stays out of range once it has left. For each element: whether the row's total
    has left by then, and whether that was at the low end."""
    place = call.coordinate(is_out.shape, dim)
    length = call.number(is_out.shape[dim], place.dtype)
    ways = [where(is_out & way, place, length) for way in (is_low, ~is_low)]
    low, high = call.reduce_together("min", ways, [dim])
    return place >= f.minimum(low, high), low < high


def _add_parts(a: Total, b: Total) -> Total:
    return tuple(map(Value.__add__, a, b))


def _add_with_error(a: Total, b: Total) -> Total:
    total, error = f.sum_and_error(a[0], b[0])
    return total, a[1] + b[1], a[2] + (error + b[2])


def _sums(call: Call, x: Value, dim: int, term: Term) -> Value:
    """A shrunken copy of the total tells where only a partial sum overflows. Torch sums float32 in
    float64, for which the total's rounding error stands in."""
    if call.dtype == "f32":
        algebra = _Algebra(lambda x: (x, x * (1 / _HEADROOM), x.like(0)), _add_with_error)
        total, shrunk, error = _totals(call, x, dim, term, algebra)
        return call.materialize(where(f.isfinite(error + total), error + total, shrunk * _HEADROOM))
    algebra = _Algebra(lambda x: (x + 0, x * (1 / _HEADROOM)), _add_parts)
    total, shrunk = _stored(call, _totals(call, x, dim, term, algebra))
    total = where(f.isfinite(total), total, shrunk * _HEADROOM)
    has_left, is_low = _first_exit(call, dim, f.isinf(total), total < 0)
    return where(has_left, where(is_low, -math.inf, total.like(math.inf)) + shrunk, total)


def _scaled(x: Value) -> Total:
    mantissa, exponent = f.frexp(x)
    return mantissa, exponent.to(x.dtype)


def _multiply(a: Total, b: Total) -> Total:
    return a[0] * b[0], a[1] + b[1]


def _multiply_with_error(a: Total, b: Total) -> Total:
    product, error = f.product_and_error(a[0], b[0])
    return product, a[1] + b[1], error + (a[0] * b[2] + a[2] * b[0])


def _normalised(total: Total) -> Total:
    """With a mantissa from 1/2 up to 1, to which the error is less than a last place."""
    value, exponent, *errors = total
    if not errors:
        mantissa, more = _scaled(value)
        return mantissa, exponent + more
    (error,) = errors
    whole = where(f.isfinite(error) & value.ne(0), value + error, value)
    mantissa, more = f.frexp(whole)
    return mantissa, exponent + more.to(value.dtype), f.ldexp(error - (whole - value), -more)


def _products(call: Call, x: Value, dim: int, term: Term) -> Value:
    """As mantissas and exponents, since a block's product can overflow where the whole does not.
    Torch multiplies float32 in float64, for which the mantissa's rounding error stands in."""
    if call.dtype == "f32":
        algebra = _Algebra(lambda x: (*_scaled(x), x.like(0)), _multiply_with_error, _normalised)
    else:
        algebra = _Algebra(_scaled, _multiply, _normalised)
    mantissa, exponent = _stored(call, _normalised(_totals(call, x, dim, term, algebra))[:2])
    lowest, highest = (-1074, 1024) if call.dtype in ("f32", "f64") else (-149, 128)
    is_out = ((exponent < lowest) | (exponent > highest)) & f.isfinite(mantissa) & mantissa.ne(0)
    has_left, is_low = _first_exit(call, dim, is_out, exponent < 0)
    stuck = mantissa * where(is_low, 0, mantissa.like(math.inf))
    return where(has_left, stuck, f.ldexp(mantissa, exponent.to("i32")))


def _add_exponentials(a: Total, b: Total) -> Total:
    """A total is its largest term, and the others' exponentials as a share of that one's."""
    (_, more), (_, fewer) = _either(a[0] < b[0], b, a), _either(a[0] < b[0], a, b)
    top = f.maximum(a[0], b[0])
    return top, where(f.isfinite(top), more + (1 + fewer) * f.exp(-abs(a[0] - b[0])), 0)


def _log_sums(call: Call, x: Value, dim: int, term: Term) -> Value:
    top, rest = _totals(call, x, dim, term, _Algebra(lambda x: (x, x.like(0)), _add_exponentials))
    return call.materialize(top + f.log1p(rest))


_EXACT = {"sum": Value.__add__, "prod": Value.__mul__, "max": f.maximum, "min": f.minimum}
_ROUNDED = {"sum": _sums, "prod": _products, "logsum": _log_sums}


def running(call: Call, kind: str, x: Value, dim: int, term: Term) -> Value:
    """The running sum, prod, max, min or logsum of `term` of the operand `x`."""
    if kind in _ROUNDED and term(x).is_float:
        return _ROUNDED[kind](call, x, dim, term)
    algebra = _Algebra(lambda x: (x,), lambda a, b: (_EXACT[kind](a[0], b[0]),))
    return call.materialize(_totals(call, x, dim, term, algebra)[0])
