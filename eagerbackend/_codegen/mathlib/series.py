"""Chebyshev series of smooth functions, cut off where the type's precision ends."""

import functools
from collections.abc import Callable
from typing import Any

import mpmath

from eagerbackend._codegen.builder import Reg

Smooth = Callable[[Any], Any]


@functools.cache
def _coefficients(function: Smooth, low: float, high: float, bits: int) -> list[float]:
    count = 24 if bits == 32 else 56
    with mpmath.workdps(30):
        angles = [mpmath.pi * (k + 0.5) / count for k in range(count)]
        values = [function((high + low + (high - low) * mpmath.cos(a)) / 2) for a in angles]
        waves = ([mpmath.cos(n * angle) for angle in angles] for n in range(count))
        terms = [float(mpmath.fdot(values, wave) * 2 / count) for wave in waves]
    negligible = abs(terms[0]) * (2.0**-27 if bits == 32 else 2.0**-56)
    assert abs(terms[-1]) < negligible, f"{function} is not smooth enough"
    while abs(terms[-1]) < negligible:
        terms.pop()
    return [terms[0] / 2, *terms[1:]]


def fitted(x: Reg, function: Smooth, low: float, high: float) -> Reg:
    """`function`, an object that lasts, for `x` from `low` to `high`. By Clenshaw's recurrence."""
    first, *rest, last = _coefficients(function, low, high, x.bits)
    t = x.fma(2 / (high - low), (high + low) / (low - high))
    twice, older, newer = t + t, x.like(0.0), x.like(last)
    for coefficient in reversed(rest):
        older, newer = newer, twice.fma(newer, coefficient - older)
    return t.fma(newer, first - older)


def where_needed(condition: Reg, rare: Callable[[], Reg], usual: Reg) -> Reg:
    """`rare()` where `condition` holds. It is not computed if no lane needs it."""
    return usual.code.branch(
        condition.any(), lambda: [condition.pick(rare(), usual)], lambda: [usual]
    )[0]


def root(x: Reg) -> Reg:
    return x.code.map("math.sqrt", x)
