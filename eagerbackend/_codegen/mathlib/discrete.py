"""Functions whose results are exact."""

import math

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.mathlib import floats


def round_to_even(x: Reg) -> Reg:
    a = abs(x)
    below = a.floor()
    excess = a - below
    odd = (below * 0.5).floor().ne(below * 0.5)
    up = (excess > 0.5) | (excess.eq(0.5) & odd)
    return floats.times_sign_of(x, up.pick(below + 1.0, below))


def fmod(x: Reg, y: Reg) -> Reg:
    """Long division in base two: each subtraction is exact."""
    x, y = x.code.unify(x, y)
    divisor = abs(y)
    defined = floats.is_finite(x) & (divisor > 0.0)
    significand, _ = floats.decompose(divisor)

    def subtract(rest: Reg) -> list[Reg]:
        leading, exponent = floats.decompose(rest)
        exponent = (significand > leading).pick(exponent - 1, exponent)
        return [rest - floats.scale(significand, exponent)]

    start = defined.pick(abs(x), math.nan)
    (rest,) = x.code.repeat(lambda rest: rest >= divisor, subtract, start)
    return floats.times_sign_of(x, rest)


def vector_quotient(a: Reg, b: Reg) -> Reg:
    """No processor divides vectors of integers, but float64 is exact for those of 32 bits."""
    a, b = a.code.unify(a, b)

    def by_floats() -> list[Reg]:
        return [(a.to("i32").to("f64") / b.to("i32").to("f64")).to("i32").to(a.element)]

    def by_length() -> list[Reg]:
        is_long = ((abs(a) | abs(b)) >> 31).ne(0).any()
        return a.code.branch(is_long, lambda: [a.code.map("arith.divsi", a, b)], by_floats)

    if a.bits <= 32:
        return by_floats()[0]
    # Most of the indices that are wrapped around lie inside already.
    return a.code.branch(((a < 0) | (a >= b)).any(), by_length, lambda: [a.like(0)])[0]


def gcd(a: Reg, b: Reg) -> Reg:
    def euclid(a: Reg, b: Reg) -> list[Reg]:
        safe = (b.eq(0) | b.eq(-1)).pick(1, b)
        return [b, a.code.map("arith.remsi", a, safe)]

    return a.code.repeat(lambda _, b: b.ne(0), euclid, b, a)[0]


def integer_power(base: Reg, exponent: Reg) -> Reg:
    """Wraps on overflow; an exponent below one gives 1."""

    def square(result: Reg, base: Reg, rest: Reg) -> list[Reg]:
        return [(rest & 1).ne(0).pick(result * base, result), base * base, rest >> 1]

    return base.code.repeat(lambda *state: state[2] > 0, square, base.like(1), base, exponent)[0]
