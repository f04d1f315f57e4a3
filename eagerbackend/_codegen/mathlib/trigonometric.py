"""Trigonometric functions, accurate for every finite angle."""

import math
from typing import Any

import mpmath

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.mathlib import floats
from eagerbackend._codegen.mathlib.floats import by_width

_WINDOW_LIMBS = 7


def _sin_tail(z: Any) -> Any:
    r = mpmath.sqrt(z)
    return (mpmath.sin(r) - r) / r**3


def _cos_tail(z: Any) -> Any:
    return (mpmath.cos(mpmath.sqrt(z)) - 1) / z


def _sin_pi_over_x(z: Any) -> Any:
    return mpmath.pi * mpmath.sincpi(mpmath.sqrt(z))


def _atan_tail(z: Any) -> Any:
    r = mpmath.sqrt(z)
    return (mpmath.atan(r) - r) / r**3


def _quadrant(a: Reg) -> list[Reg]:
    """[r, q] with a = r + q * pi / 2 (mod 2 pi) and |r| about pi / 4 at most, for a >= 0."""
    far = (a > by_width(a, 2.0**12, 2.0**20)) & (a < math.inf)
    n = a.fma(2 / math.pi, 0.5).floor()
    r = a
    for piece in floats.pieces(mpmath.pi / 2, by_width(a, 12, 33), by_width(a, 4, 3)):
        r = n.fma(-piece, r)
    near = [r, (n < 2.0**21).pick(n, 0.0).to("i32")]

    def mixed() -> list[Reg]:
        return [far.pick(*pair) for pair in zip(_far_quadrant(a), near, strict=True)]

    return a.code.branch(far.any(), mixed, lambda: near)


def _far_quadrant(a: Reg) -> list[Reg]:
    """Payne-Hanek reduction: an integer product with the bits of 2 / pi that matter here."""
    limb, fraction = a.bits // 2 - 2, floats.fraction_bits(a)
    mask, raw = (1 << limb) - 1, floats.as_integer(a)
    significand = (raw & ((1 << fraction) - 1)) | (1 << fraction)
    low, high = significand & mask, significand >> limb
    window = _window_of_two_over_pi(((raw >> fraction) - floats.bias(a)).at_least(0), a, limb)

    digits, carry, previous = [], raw.like(0), raw.like(0)
    for part in reversed(window):
        total = low * part + high * previous + carry
        digits.append(total & mask)
        carry, previous = total >> limb, part
    top = digits.pop()
    upper_half = (top >> (limb - 3)) & 1
    flip = -upper_half & mask  # the complement of a fraction above one half is its distance to 1
    distance = a.like(0.0)
    for digit in digits:
        distance = distance.fma(2.0**-limb, (digit ^ flip).to("i32").to(a.element))
    leading = ((top ^ flip) & (mask >> 2)).to("i32").to(a.element)
    r = distance.fma(2.0**-limb, leading) * (math.pi / 2 * 2.0 ** (2 - limb))
    return [upper_half.eq(0).pick(r, -r), ((top >> (limb - 2)) + upper_half).to("i32")]


def _window_of_two_over_pi(exponent: Reg, a: Reg, limb: int) -> list[Reg]:
    """Limbs of (2**exponent / 2**fraction_bits * 2 / pi) mod 4, most significant first."""
    stages = (floats.bias(a) // limb).bit_length()
    count, mask = (1 << stages) + _WINDOW_LIMBS, (1 << limb) - 1
    with mpmath.workprec(limb * count + 64):
        bits = int(mpmath.ldexp(2 / mpmath.pi, limb * count - floats.fraction_bits(a) - 2))
    limbs = [exponent.like(bits >> (limb * i) & mask) for i in reversed(range(count))]
    whole = (exponent.to("i32") // limb).to(exponent.element)
    for stage in reversed(range(stages)):  # a barrel shifter, as a shader cannot index a table
        step, moved = 1 << stage, ((whole >> stage) & 1).ne(0)
        limbs = [moved.pick(limbs[i + step], limbs[i]) for i in range(step + _WINDOW_LIMBS)]
    shift = exponent - whole * limb
    return [
        ((limbs[i] << shift) | (limbs[i + 1] >> (limb - shift))) & mask
        for i in range(_WINDOW_LIMBS)
    ]


def _sine_and_cosine(x: Reg) -> tuple[Reg, Reg, Reg]:
    r, quadrant = _quadrant(abs(x))
    z = r * r
    sine = (r * z).fma(floats.approximate(z, _sin_tail, (0.0, 0.63), (4, 7)), r)
    cosine = z.fma(floats.approximate(z, _cos_tail, (0.0, 0.63), (4, 7)), 1.0)
    return sine, cosine, quadrant


def _in_quadrant(sine: Reg, cosine: Reg, quadrant: Reg) -> Reg:
    value = (quadrant & 1).eq(0).pick(sine, cosine)
    return (quadrant & 2).eq(0).pick(value, -value)


def sin(x: Reg) -> Reg:
    return floats.times_sign_of(x, _in_quadrant(*_sine_and_cosine(x)))


def cos(x: Reg) -> Reg:
    sine, cosine, quadrant = _sine_and_cosine(x)
    return _in_quadrant(sine, cosine, quadrant + 1)


def central_sin_pi(x: Reg) -> Reg:
    """sin(pi x) for |x| <= 1/2, which needs no reduction."""
    return x * floats.approximate(x * x, _sin_pi_over_x, (0.0, 0.25), (5, 9))


def tan(x: Reg) -> Reg:
    sine, cosine, quadrant = _sine_and_cosine(x)
    even = (quadrant & 1).eq(0)
    return floats.times_sign_of(x, even.pick(sine, -cosine) / even.pick(cosine, sine))


def atan(x: Reg) -> Reg:
    a = abs(x)
    steep = a > 1.0
    t = steep.pick(1.0 / a, a)
    z = t * t
    angle = (t * z).fma(floats.approximate(z, _atan_tail, (0.0, 1.0), (9, 21)), t)
    head, tail = floats.pieces(mpmath.pi / 2, floats.fraction_bits(x) + 1, 2)
    return floats.times_sign_of(x, steep.pick(head - (angle - tail), angle))
