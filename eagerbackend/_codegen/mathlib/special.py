"""tanh and the error functions, and their inverse."""

import math
from typing import Any

import mpmath

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.mathlib import exponential, floats
from eagerbackend._codegen.mathlib.series import fitted, root, where_needed

_ERFC_CENTRE = 3.0


def _moderate_expm1(x: Reg) -> Reg:
    q, n = exponential.reduced_expm1(x)
    power = floats.power_of_two(n, x)
    return q.fma(power, power - 1.0)


def tanh(x: Reg) -> Reg:
    """Near 1 it is computed as a distance from 1, since `1 - tanh(x)**2` magnifies any error."""
    a = abs(x).at_most(20.0)
    grown, far = _moderate_expm1(a + a), a > 0.55
    ratio = far.pick(-2.0, grown) / (grown + 2.0)
    return floats.times_sign_of(x, far.pick(ratio + 1.0, ratio))


def _erf_over_x(z: Any) -> Any:
    return mpmath.erf(mpmath.sqrt(z)) / mpmath.sqrt(z)


def _scaled_erfc(t: Any) -> Any:
    x = _ERFC_CENTRE * (1 + t) / (1 - t)
    return mpmath.erfc(x) * mpmath.exp(x * x) * (1 + 2 * x)


def _erfc_of_magnitude(x: Reg) -> Reg:
    x = abs(x).at_most(28.0)
    t = (x - _ERFC_CENTRE) / (x + _ERFC_CENTRE)
    smooth = floats.approximate(t, _scaled_erfc, (-1.0, 0.81), (12, 24)) / x.fma(2.0, 1.0)
    square, error = floats.exact_product(x, x)
    return smooth.fma(-error, smooth) * exponential.exp(-square)


def erfc(x: Reg) -> Reg:
    tail = _erfc_of_magnitude(x)
    return x.eq(0.0).pick(1.0, (x < 0.0).pick(2.0 - tail, tail))


def _minus_log_erfc_over_x(x: Any) -> Any:
    return -mpmath.ln(mpmath.erfc(x)) / x


def erf(x: Reg) -> Reg:
    if x.bits == 32:  # float32 saturates at 4, so one fit covers the whole range
        a = abs(x).at_most(4.0)
        fit = floats.approximate(a, _minus_log_erfc_over_x, (0.0, 4.0), (12, 0))
        return floats.times_sign_of(x, abs(_moderate_expm1(a * -fit)))
    near = x * floats.approximate(x * x, _erf_over_x, (0.0, 1.0), (0, 13))
    far = floats.times_sign_of(x, 1.0 - _erfc_of_magnitude(x))
    return (abs(x) < 1.0).pick(near, far)


def erfcx(x: Reg) -> Reg:
    """Torch rounds the square, and so does this."""
    a = abs(x)
    t = 1.0 - 2 * _ERFC_CENTRE / (a + _ERFC_CENTRE)
    positive = fitted(t, _scaled_erfc, -1, 1) * 0.5 / (a + 0.5)
    return where_needed(x < 0.0, lambda: exponential.exp(x * x).fma(2.0, -positive), positive)


def _inverse_over_x(w: Any) -> Any:
    x = mpmath.sqrt(-mpmath.expm1(-w))
    tail = -w - mpmath.ln(1 + x)  # the logarithm of 1 - x
    return mpmath.findroot(lambda y: mpmath.ln(mpmath.erfc(y)) - tail, mpmath.sqrt(w)) / x


def _inverse_in_the_tail(v: Any) -> Any:
    return _inverse_over_x(v**-4) * v * v


def erfinv(x: Reg, rest: Reg) -> Reg:
    """`rest` is 1 - x * x, which the caller knows more exactly."""
    w = -exponential.log(rest)

    def tail() -> Reg:
        ratio = fitted(1.0 / root(root(w)), _inverse_in_the_tail, 0.19, 0.64) * root(w)
        return rest.eq(0.0).pick(math.inf, ratio)

    return x * where_needed(w > 6.0, tail, fitted(w, _inverse_over_x, 0, 6))
