"""Bessel functions of the orders 0 and 1. Each is a series in x near zero, and in 1 / x beyond."""

import functools
import math
from typing import Any

import mpmath

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.mathlib import trigonometric
from eagerbackend._codegen.mathlib.exponential import exp, log
from eagerbackend._codegen.mathlib.floats import times_sign_of
from eagerbackend._codegen.mathlib.series import Smooth, fitted, root

_I_SWITCH, _K_SWITCH, _J_SWITCH = 8, 2, 4


@functools.cache
def _smooth(part: str, n: int) -> Smooth:
    """What is left of a function without its poles, logarithms, growth and waves."""
    m, sign = mpmath, (-1) ** n

    def of_square(function: Smooth) -> Smooth:
        return lambda square: function(m.sqrt(square))

    def envelope(u: Any) -> Any:
        return m.hankel1(n, 1 / u) * m.expj(-1 / u) / m.sqrt(u)

    def beside_log(whole: Any, factor: Any, x: Any) -> Any:
        return (whole - factor * m.ln(x)) * x**n

    parts: dict[str, Smooth] = {
        "i scaled": lambda x: m.besseli(n, x) * m.exp(-x) * (1 + x) ** n / x**n,
        "i far": lambda u: m.besseli(n, 1 / u) * m.exp(-1 / u) / m.sqrt(u),
        "i": of_square(lambda x: m.besseli(n, x) / x**n),
        "k": of_square(lambda x: beside_log(m.besselk(n, x), -sign * m.besseli(n, x), x)),
        "k far": lambda u: m.hyperu(n + 0.5, 2 * n + 1, 2 / u) * (2 / u) ** n * m.sqrt(m.pi / u),
        "j": of_square(lambda x: m.besselj(n, x) / x**n),
        "y": of_square(lambda x: beside_log(m.bessely(n, x), 2 / m.pi * m.besselj(n, x), x)),
        "cosine": lambda u: envelope(u).real,
        "sine": lambda u: envelope(u).imag,
    }
    return parts[part]


def scaled_i(n: int, x: Reg) -> Reg:
    """I(x) / exp(abs(x))."""
    a = abs(x)
    near = fitted(a, _smooth("i scaled", n), 0, _I_SWITCH)
    far = fitted(1.0 / a, _smooth("i far", n), 0, 1 / _I_SWITCH) / root(a)
    result = (a <= _I_SWITCH).pick(near * a / (a + 1.0) if n else near, far)
    return times_sign_of(x, result) if n else result


def _with_logarithm(n: int, x: Reg, part: str, factor: Reg, switch: int) -> Reg:
    rest = fitted(x * x, _smooth(part, n), 0, switch**2)
    return (factor * x).fma(log(x), rest * (1.0 / x)) if n else factor.fma(log(x), rest)


def k(n: int, x: Reg, *, scaled: bool) -> Reg:
    regular = fitted(x * x, _smooth("i", n), 0, _K_SWITCH**2)
    near = _with_logarithm(n, x, "k", regular if n else -regular, _K_SWITCH)
    far = fitted(1.0 / x, _smooth("k far", n), 0, 1 / _K_SWITCH) / root(x)
    near, far = (near * exp(x), far) if scaled else (near, far * exp(-x))
    return x.eq(0.0).pick(math.inf, (x <= _K_SWITCH).pick(near, far))


def _waves(n: int, x: Reg) -> tuple[Reg, Reg]:
    """J and Y, far from zero."""
    p, q = (fitted(1.0 / x, _smooth(part, n), 0, 1 / _J_SWITCH) for part in ("cosine", "sine"))
    sine, cosine, size = trigonometric.sin(x), trigonometric.cos(x), root(x)
    return p.fma(cosine, -q * sine) / size, p.fma(sine, q * cosine) / size


def j(n: int, x: Reg) -> Reg:
    a, near = abs(x), fitted(x * x, _smooth("j", n), 0, _J_SWITCH**2)
    result = (a <= _J_SWITCH).pick(near * a if n else near, _waves(n, a)[0])
    return times_sign_of(x, result) if n else result


def y(n: int, x: Reg) -> Reg:
    regular = fitted(x * x, _smooth("j", n), 0, _J_SWITCH**2) * (2 / math.pi)
    near = _with_logarithm(n, x, "y", regular, _J_SWITCH)
    return x.eq(0.0).pick(-math.inf, (x <= _J_SWITCH).pick(near, _waves(n, x)[1]))
