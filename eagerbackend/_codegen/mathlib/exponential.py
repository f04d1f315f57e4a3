"""Exponentials, logarithms and powers."""

import math
from typing import Any

import mpmath

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.mathlib import floats
from eagerbackend._codegen.mathlib.floats import Pair, by_width

_LN2 = mpmath.ln(2)


def _exp_tail(r: Any) -> Any:
    return (mpmath.expm1(r) - r) / r**2


def _log_tail(z: Any) -> Any:
    s = mpmath.sqrt(z)
    return (2 * mpmath.atanh(s) - 2 * s) / s**3


def _ln2(x: Reg) -> list[float]:
    return floats.pieces(_LN2, by_width(x, 14, 40), 2)


def _rounded(x: Reg, factor: float = 1.0) -> tuple[Reg, Reg]:
    """x * factor to the nearest whole number, as a float and as an integer of the same width.

    Beside 1.5 * 2**fraction_bits the spacing is 1, so the addition does the rounding.
    """
    magic = x.like(1.5 * 2.0 ** floats.fraction_bits(x))
    shifted = x.fma(factor, magic)
    return shifted - magic, floats.as_integer(shifted) - floats.as_integer(magic)


def _nearest_multiple(x: Reg) -> tuple[Reg, Reg, Reg]:
    """(n, n as an integer, x - n * head of ln 2), the last exact."""
    n, exponent = _rounded(x, float(1 / _LN2))
    return n, exponent, n.fma(-_ln2(x)[0], x)


def _quadratic_part(r: Reg) -> Reg:
    return floats.approximate(r, _exp_tail, (-0.35, 0.35), (5, 11))


def reduced_expm1(x: Reg) -> tuple[Reg, Reg]:
    """(q, n) with e**x = (1 + q) * 2**n."""
    n, exponent, r = _nearest_multiple(x)
    r = n.fma(-_ln2(x)[1], r)
    return (r * r).fma(_quadratic_part(r), r), exponent


def _saturated(x: Reg) -> Reg:
    return x.at_least(by_width(x, -105.0, -746.0)).at_most(by_width(x, 89.0, 710.0))


def exp(x: Reg) -> Reg:
    q, n = reduced_expm1(_saturated(x))
    return floats.scale(q + 1.0, n)


def exp_of_negative(x: Reg) -> Reg:
    """For softmax, where `x` is at most about 0 and a subnormal result is as good as none."""
    lowest = by_width(x, -87.0, -708.0)
    q, n = reduced_expm1(x.at_least(lowest).at_most(-lowest))
    power = floats.power_of_two(n, x)
    return (x < lowest).pick(0.0, q.fma(power, power))


def exp2(x: Reg) -> Reg:
    x = x.at_least(by_width(x, -152.0, -1077.0)).at_most(by_width(x, 129.0, 1025.0))
    n, exponent = _rounded(x)
    r = (x - n) * float(_LN2)
    return floats.scale((r * r).fma(_quadratic_part(r), r) + 1.0, exponent)


def expm1(x: Reg) -> Reg:
    q, n = reduced_expm1(_saturated(x).at_least(-50.0))
    power = floats.power_of_two(n.at_most(80), x)
    result = (x > 50.0).pick(floats.scale(q + 1.0, n), q.fma(power, power - 1.0))
    return x.eq(0.0).pick(x, result)


def _series(s: Reg) -> Reg:
    """2 atanh(s) / s - 2."""
    z = s * s
    return z * floats.approximate(z, _log_tail, (0.0, 0.0295), (4, 8))


def _log_parts(x: Reg) -> tuple[Reg, Reg]:
    """(e, log m) with x = m * 2**e and m near 1."""
    m, e = floats.decompose(x, math.sqrt(0.5))
    f = m - 1.0
    s = f / (f + 2.0)
    return e.to(x.element), s.fma(_series(s) - f, f)


def _outside_domain(x: Reg, result: Reg) -> Reg:
    edge = x.eq(0.0).pick(-math.inf, (x < 0.0).pick(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).pick(result, edge)


def log(x: Reg) -> Reg:
    e, rest = _log_parts(x)
    head, tail = _ln2(x)
    return _outside_domain(x, e.fma(head, e.fma(tail, rest)))


def log2(x: Reg) -> Reg:
    e, rest = _log_parts(x)
    return _outside_domain(x, rest.fma(float(1 / _LN2), e))


def log1p(x: Reg) -> Reg:
    u = x + 1.0
    lost = ((u > 0.0) & (u < math.inf)).pick((x - (u - 1.0)) / u, 0.0)
    return u.eq(1.0).pick(x, log(u) + lost)


def _precise_log(x: Reg) -> Pair:
    """log x to about ten more bits than its type holds."""
    m, e = floats.decompose(x, math.sqrt(0.5))
    f = m - 1.0
    divisor, divisor_error = floats.exact_sum(f, 2.0)
    s = f / divisor
    product, product_error = floats.exact_product(s, divisor)
    s_error = ((f - product) - s.fma(divisor_error, product_error)) / divisor
    head, tail = _ln2(x)
    e = e.to(x.element)
    total, error = floats.exact_sum(e * head, s + s)
    small = e.fma(tail, error) + (s_error + s_error) * s.fma(s, 1.0)
    return floats.exact_sum(total, s.fma(_series(s), small))


def log10(x: Reg) -> Reg:
    """Exact on powers of ten, which programs count digits with."""
    high, low = _precise_log(x)
    head, tail = floats.pieces(1 / mpmath.ln(10), floats.fraction_bits(x), 2)
    product, error = floats.exact_product(high, x.like(head))
    return _outside_domain(x, product + low.fma(head, high.fma(tail, error)))


def _single_power(x: Reg, y: Reg) -> Reg:
    """In float64, with series that are only as long as a float32 result needs."""
    m, e = floats.decompose(x, math.sqrt(0.5))
    f = (m - 1.0).to("f64")
    s = f / (f + 2.0)
    z = s * s
    rest = s * z.fma(floats.approximate(z, _log_tail, (0.0, 0.0295), (5, 5)), 2.0)
    t = _outside_domain(x, e.to("f32")).to("f64").fma(float(_LN2), rest) * y.to("f64")
    t = t.at_least(-110.0).at_most(110.0)
    n, exponent = _rounded(t, float(1 / _LN2))
    r = n.fma(-float(_LN2), t)
    q = (r * r).fma(floats.approximate(r, _exp_tail, (-0.35, 0.35), (6, 6)), r)
    scale = floats.power_of_two(exponent, t)
    return q.fma(scale, scale).to("f32")


def _positive_power(x: Reg, y: Reg) -> Reg:
    """x**y, exact wherever the result can be represented."""
    if x.bits == 32:
        return _single_power(x, y)
    high, low = _precise_log(x)
    rough = _outside_domain(x, high) * y
    t, t_error = floats.exact_product(high, y)
    ordinary = abs(rough) < 746.0
    t, t_error = ordinary.pick(t, _saturated(rough)), ordinary.pick(low.fma(y, t_error), 0.0)
    n, exponent, r = _nearest_multiple(t)
    r, r_error = floats.exact_sum(r, n.fma(-_ln2(x)[1], t_error))
    total, error = floats.exact_sum(r, 1.0)
    rest = (r * r).fma(_quadratic_part(r), r_error.fma(total, error))
    return floats.scale(total + rest, exponent)


def power(x: Reg, y: Reg) -> Reg:
    x, y = x.code.unify(x, y)
    whole = y.floor().eq(y)
    odd = whole & (y * 0.5).floor().ne(y * 0.5)
    result = _positive_power(abs(x), y)
    result = odd.pick(floats.times_sign_of(x, result), result)
    result = ((x < 0.0) & floats.is_finite(x) & ~whole).pick(math.nan, result)
    one = y.eq(0.0) | x.eq(1.0) | (x.eq(-1.0) & abs(y).eq(math.inf))
    return one.pick(1.0, result)
