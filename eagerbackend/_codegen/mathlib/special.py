"""tanh and the error functions."""

from typing import Any

import mpmath

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.mathlib import exponential, floats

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
    return floats.flip_sign(far.pick(ratio + 1.0, ratio), floats.sign_bit(x))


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
        return floats.flip_sign(abs(_moderate_expm1(a * -fit)), floats.sign_bit(x))
    near = x * floats.approximate(x * x, _erf_over_x, (0.0, 1.0), (0, 13))
    far = floats.flip_sign(1.0 - _erfc_of_magnitude(x), floats.sign_bit(x))
    return (abs(x) < 1.0).pick(near, far)
