"""Bit-level access to floats, polynomial fits, and arithmetic in doubled precision."""

import functools
import math
from collections.abc import Callable
from typing import Any

import mpmath

from eagerbackend._codegen.builder import Operand, Reg

mpmath.mp.dps = 50
Pair = tuple[Reg, Reg]


def fraction_bits(x: Reg) -> int:
    return 23 if x.bits == 32 else 52


def bias(x: Reg) -> int:
    return 127 if x.bits == 32 else 1023


def by_width(x: Reg, single: Any, double: Any) -> Any:
    return single if x.bits == 32 else double


def as_integer(x: Reg) -> Reg:
    return x.bitcast(f"i{x.bits}")


def times_sign_of(x: Reg, value: Reg) -> Reg:
    sign = as_integer(x) & (1 << (x.bits - 1))
    return (as_integer(value) ^ sign).bitcast(value.element)


def power_of_two(n: Reg, like: Reg) -> Reg:
    """2**n for an integer `n` in the normal range."""
    return ((n + bias(like)).to(f"i{like.bits}") << fraction_bits(like)).bitcast(like.element)


def scale(x: Reg, n: Reg) -> Reg:
    """x * 2**n in two steps, so that it overflows and goes subnormal where it should."""
    half = (n + 4096).shift_right_unsigned(1) - 2048  # AVX2 has no signed shift of 64 bits
    return x * power_of_two(half, x) * power_of_two(n - half, x)


def decompose(x: Reg, lowest: float = 1.0) -> tuple[Reg, Reg]:
    """(m, e) with positive finite x = m * 2**e and lowest <= m < 2 * lowest; e is an i32."""
    shift = fraction_bits(x)
    subnormal = x < 2.0 ** (1 - bias(x))
    origin = as_integer(x.like(lowest))
    offset = as_integer(subnormal.pick(x * 2.0**shift, x)) - origin
    exponent = (offset >> shift).to("i32")
    mantissa = ((offset & ((1 << shift) - 1)) + origin).bitcast(x.element)
    return mantissa, subnormal.pick(exponent - shift, exponent)


def is_finite(x: Reg) -> Reg:
    return abs(x) < math.inf


@functools.cache
def _fit(function: Callable[[Any], Any], low: float, high: float, terms: int) -> list[float]:
    """Coefficients, lowest first, of the polynomial through `function` at Chebyshev nodes."""
    middle, radius = (mpmath.mpf(low) + high) / 2, (mpmath.mpf(high) - low) / 2
    # The small shift keeps a node off zero, where the fitted quotients are 0/0.
    points = [middle + radius * mpmath.cos(mpmath.pi * (k + 0.5001) / terms) for k in range(terms)]
    newton = [function(point) for point in points]
    for order in range(1, terms):
        for k in range(terms - 1, order - 1, -1):
            newton[k] = (newton[k] - newton[k - 1]) / (points[k] - points[k - order])
    result: list[Any] = []
    for point, term in zip(reversed(points), reversed(newton), strict=True):
        result = [a - point * b for a, b in zip([term, *result], [*result, 0], strict=True)]
    return [float(c) for c in result]


def approximate(
    x: Reg, function: Callable[[Any], Any], interval: tuple[float, float], terms: tuple[int, int]
) -> Reg:
    """Evaluate a fit of `function`, with so many `terms` for float32 and float64."""
    *rest, highest = _fit(function, *interval, by_width(x, *terms))
    result = x.like(highest)
    for coefficient in reversed(rest):
        result = result.fma(x, coefficient)
    return result


def pieces(constant: Any, bits: int, count: int) -> list[float]:
    """`constant` as a sum of floats; all but the last are short, so their products are exact."""
    result = []
    for _ in range(count - 1):
        fraction, exponent = mpmath.frexp(constant)
        head = mpmath.ldexp(mpmath.nint(mpmath.ldexp(fraction, bits)), exponent - bits)
        result.append(float(head))
        constant -= head
    return [*result, float(constant)]


def exact_sum(a: Reg, b: Operand) -> Pair:
    """(a + b, its rounding error)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def split_significand(x: Reg) -> Pair:
    """x as a head, whose square is exact, and a tail."""
    head = (as_integer(x) & -(1 << by_width(x, 12, 27))).bitcast(x.element)
    return head, x - head


def exact_product(a: Reg, b: Reg) -> Pair:
    """(a * b, its rounding error), without relying on a GPU's fma being fused."""
    (a_head, a_tail), (b_head, b_tail) = split_significand(a), split_significand(b)
    cross, cross_error = exact_sum(a_head * b_tail, a_tail * b_head)
    total, error = exact_sum(a_head * b_head, cross)
    return total, error + a_tail.fma(b_tail, cross_error)
