"""Scalar functions that several rules share, right on NaN, infinities and signed zeros."""

import functools
import math
from collections.abc import Callable

from eagerbackend._core.dtypes import ITEMSIZE, bits_of, finite_range
from eagerbackend._ir.value import Operand, Value, apply, where

exp, exp2, expm1, log, log1p, sqrt, floor, ceil, tanh, erf, sin, atan, fma, fmod = (
    functools.partial(apply, name)
    for name in "exp exp2 expm1 log log1p sqrt floor ceil tanh erf sin atan fma fmod".split()
)


def isnan(x: Value) -> Value:
    return x.ne(x)


def isinf(x: Value) -> Value:
    return abs(x).eq(math.inf) if x.is_float else x.ne(x)


def isfinite(x: Value) -> Value:
    return abs(x) < math.inf


def signbit(x: Value) -> Value:
    return (x.bits() if x.is_float else x) < 0


def copysign(magnitude: Value, sign: Value) -> Value:
    lowest, highest = finite_range(bits_of(sign.dtype))
    return ((magnitude.bits() & highest) | (sign.bits() & lowest)).bitcast(sign.dtype)


def sign(x: Value) -> Value:
    return x if x.dtype == "bool" else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def trunc(x: Value) -> Value:
    return where(x < 0, ceil(x), floor(x))


def _or_nan(result: Value, x: Operand) -> Value:
    """It is a choice of its own, since the one in `result` is a single instruction on x86."""
    return where(isnan(x), x, result) if isinstance(x, Value) and x.is_float else result


def maximum(a: Value, b: Operand) -> Value:
    return _or_nan(where(a < b, b, a), b)


def minimum(a: Value, b: Operand) -> Value:
    return _or_nan(where(a > b, b, a), b)


def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def affine(x: Value, weight: Value | None, bias: Value | None = None) -> Value:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def hypot(a: Value, b: Value) -> Value:
    limit = 2.0**50 if a.dtype == "f32" else 2.0**450
    size = maximum(abs(a), abs(b))
    scale = where(size > limit, 1 / limit**2, where(size < 1 / limit, a.like(limit**2), 1))
    x, y = a * scale, b * scale
    return where(isinf(a) | isinf(b), math.inf, sqrt(fma(x, x, y * y)) / scale)


def nearest_hypot(a: Value, b: Value) -> Value:
    """Of float64, with one step of Newton's method on the rounding errors of the squares."""
    is_flat = abs(a) >= abs(b)
    larger, lesser = abs(where(is_flat, a, b)), where(is_flat, b, a)
    scale, back = (
        where(larger > 2.0**400, 1 / factor, where(larger < 2.0**-400, a.like(factor), 1))
        for factor in (2.0**700, 2.0**-700)
    )
    x, y = larger * scale, lesser * scale
    root = sqrt(fma(y, y, xx := x * x))
    square = root * root
    missing = fma(y, y, xx - square) + (fma(x, x, -xx) - fma(root, root, -square))
    nearest = where(root.eq(0), 0, root + missing / (root + root))
    return where(isinf(a) | isinf(b), math.inf, nearest * back)


def atan2(y: Value, x: Value) -> Value:
    slope = where(abs(y).eq(abs(x)), y.ne(0).to(y.dtype), abs(y) / abs(x))
    return copysign(where(signbit(x), math.pi - atan(slope), atan(slope)), y)


def sum_and_error(a: Value, b: Value) -> tuple[Value, Value]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def product_and_error(a: Value, b: Value) -> tuple[Value, Value]:
    """Of float32, in halves whose products are exact: a driver need not fuse a multiply-add."""
    a_head, b_head = ((x.bits() & -(1 << 12)).bitcast(x.dtype) for x in (a, b))
    a_tail, b_tail, product = a - a_head, b - b_head, a * b
    return product, a_head * b_head - product + a_head * b_tail + a_tail * b_head + a_tail * b_tail


def _fraction_bits_and_bias(x: Value) -> tuple[int, int]:
    return (23, 127) if x.dtype == "f32" else (52, 1023)


def frexp(x: Value) -> tuple[Value, Value]:
    shift, bias = _fraction_bits_and_bias(x)
    is_tiny, is_plain = abs(x) < 2.0 ** (1 - bias), x.ne(0) & isfinite(x)
    bits = where(is_tiny, x * 2.0**shift, x).bits()
    moved = (apply("shr", bits, shift) & (2 * bias + 1)) - (bias - 1)
    mantissa, exponent = (bits - apply("shl", moved, shift)).bitcast(x.dtype), moved.to("i32")
    exponent = where(is_tiny, exponent - shift, exponent)
    return where(is_plain, mantissa, x), where(is_plain, exponent, 0)


def ldexp(mantissa: Value, exponent: Value) -> Value:
    """In two steps, each by a normal number."""
    shift, bias = _fraction_bits_and_bias(mantissa)
    exponent = clamp(exponent, 2 - 2 * bias, 2 * bias).to(bits_of(mantissa.dtype))
    half = apply("shr", exponent, 1)
    for part in (half, exponent - half):
        mantissa *= apply("shl", part + bias, shift).bitcast(mantissa.dtype)
    return mantissa


def log_add(a: Value, b: Value, softened: Callable[[Value], Value] | None = None) -> Value:
    """`softened` is log(1 + exp(x)), in the base of the logarithms."""
    gap = -abs(a - b)
    more = softened(gap) if softened else log1p(exp(gap))
    return where(isinf(a) & a.eq(b), a, maximum(a, b) + more)


def power_of_two_below(x: Value) -> tuple[Value, Value]:
    """(p, 1 / p) for a float32 `x` >= 0. Both are normal numbers, whatever `x` is."""
    exponent = clamp(x.bits() & (255 << 23), 1 << 23, 253 << 23)
    return exponent.bitcast("f32"), ((254 << 23) - exponent).bitcast("f32")


def integer_quotient(a: Value, b: Value) -> Value:
    """Rounds towards zero. x86 traps on a divisor of 0, and of -1 under the minimum."""
    if ITEMSIZE[a.dtype] < 4:
        return integer_quotient(a.to("i32"), b.to("i32")).to(a.dtype)
    safe = where(b.eq(0) | b.eq(-1), 1, b)
    return where(b.eq(-1), -a, apply("quotient", a, safe))


def truncated_remainder(a: Value, b: Value) -> Value:
    return fmod(a, b) if a.is_float else a - integer_quotient(a, b) * b


def _rounds_the_wrong_way(rest: Value, b: Value) -> Value:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def remainder(a: Value, b: Value) -> Value:
    rest = truncated_remainder(a, b)
    return where(_rounds_the_wrong_way(rest, b), rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    rest = truncated_remainder(a, b)
    whole = (a - rest) / b if a.is_float else integer_quotient(a, b)
    whole = where(_rounds_the_wrong_way(rest, b), whole - 1, whole)
    if not a.is_float:
        return whole
    nearest = where(whole - floor(whole) > 0.5, floor(whole) + 1, floor(whole))
    return where(b.eq(0), a / b, where(whole.eq(0), copysign(a.like(0), a / b), nearest))
