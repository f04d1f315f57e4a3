"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function."""

import math
from typing import Any

import mpmath

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.mathlib import discrete, trigonometric
from eagerbackend._codegen.mathlib.exponential import log, power
from eagerbackend._codegen.mathlib.floats import times_sign_of
from eagerbackend._codegen.mathlib.series import fitted, where_needed

_DIRECT_TERMS, _CORRECTIONS = 10, 9


def _without_its_zeros(x: Any) -> Any:
    return mpmath.loggamma(x) / ((x - 1) * (x - 2))


def _after_stirling(u: Any) -> Any:
    return mpmath.loggamma(1 / u) + (1 / u - 0.5) * (mpmath.ln(u) + 1)


def _sinc_of_root(square: Any) -> Any:
    return mpmath.sincpi(mpmath.sqrt(square))


def lgamma(x: Reg) -> Reg:
    a = abs(x)
    logarithm, is_small = log(a), a < 1.0
    # Below 1 it is that of a + 1, whose distances from its zeros are exact.
    near = (a - 1.0) * is_small.pick(a, a - 2.0)
    near *= fitted(is_small.pick(a + 1.0, a), _without_its_zeros, 1, 3)
    far = (a - 0.5).fma(logarithm - 1.0, fitted(1.0 / a, _after_stirling, 0, 1 / 3))
    base = (a < 3.0).pick(near, far)

    def reflected() -> Reg:
        rest = abs(a - discrete.round_to_even(a))
        sine = rest * fitted(rest * rest, _sinc_of_root, 0, 0.25)
        return (rest > 0.0).pick(-log(sine) - is_small.pick(base, base + logarithm), math.inf)

    return where_needed(x < 0.0, reflected, is_small.pick(base - logarithm, base + 0.0))


def _digamma_less_log(u: Any) -> Any:
    return (mpmath.digamma(1 / u) + mpmath.ln(u)) / u


def digamma(x: Reg) -> Reg:
    a = (x < 0.0).pick(1.0 - x, x)
    u = 1.0 / (a + 2.0)
    positive = u.fma(fitted(u, _digamma_less_log, 0, 0.5), log(a + 2.0)) - 1.0 / (a + 1.0) - 1.0 / a

    def reflected() -> Reg:
        rest = x - discrete.round_to_even(x)
        cotangent = times_sign_of(rest, math.pi / trigonometric.tan(abs(rest) * math.pi))
        return rest.eq(0.0).pick(math.nan, positive - cotangent)

    return where_needed(x < 0.0, reflected, positive)


def _trigamma_times_x(u: Any) -> Any:
    return mpmath.zeta(2, 1 / u) / u


def trigamma(x: Reg) -> Reg:
    """Torch rounds the angle of the reflection, and so has finite values at the negative poles."""
    a = (x < 0.5).pick(1.0 - x, x)
    u, v = 1.0 / a, 1.0 / (a + 1.0)
    positive = u.fma(u, v * fitted(v, _trigamma_times_x, 0, 2 / 3))

    def reflected() -> Reg:
        sine = trigonometric.sin(x * math.pi)
        return math.pi**2 / (sine * sine) - positive

    return where_needed(x < 0.5, reflected, positive)


def _zeta_of_positive(s: Reg, q: Reg) -> Reg:
    """Some terms, and the Euler-Maclaurin formula for the others."""
    sums = [q.like(0.0)] * 2
    with q.code.each(q.code.const(0, "i32"), _DIRECT_TERMS + 1, 1, sums) as n:
        sums[:] = sums[0] + (term := power(q + n.to(q.element), -s)), term
    total, last = sums
    end = q + float(_DIRECT_TERMS)
    tail, factor = end / (s - 1.0) - 0.5, s / end
    for k in range(2, 2 * _CORRECTIONS + 1, 2):
        tail = factor.fma(float(mpmath.bernoulli(k) / mpmath.factorial(k)), tail)
        factor *= (s + (k - 1.0)) * (s + float(k)) / (end * end)
    return (last.eq(0.0) | total.eq(math.inf)).pick(total, last.fma(tail, total))


def zeta(s: Reg, q: Reg) -> Reg:
    """In float64. Left of zero the exponent is whole, so those terms mirror some on the right."""
    s, q = s.code.unify(s, q)
    is_left, rest = q <= 0.0, q - q.floor()
    right = _zeta_of_positive(s, is_left.pick(rest, q))
    is_lost = right.eq(0.0) & ((s > 2.5e13) | q.eq(math.inf))  # torch has zero times infinity

    def with_left() -> Reg:
        left = _zeta_of_positive(s, -(-q).floor() - q) - _zeta_of_positive(s, 1.0 - q)
        whole = right + (s * 0.5).floor().eq(s * 0.5).pick(left, -left)
        return q.eq(q.floor()).pick(math.inf, s.eq(s.floor()).pick(whole, math.nan))

    return s.eq(1.0).pick(
        math.inf,
        (s < 1.0).pick(math.nan, where_needed(is_left, with_left, is_lost.pick(math.nan, right))),
    )
