"""Fourier transforms on a GPU, by Stockham's method: a pass for each small factor of the length,
in which a thread takes one butterfly. Any other length becomes a convolution of a power of two, by
Bluestein's method. Lengths are passed at launch, so all of them share a few kernels."""

import cmath
import functools
import math
from collections.abc import Callable, Sequence

from eagerbackend._ir.complex_value import Complex
from eagerbackend._ir.value import Value, apply, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.complex_numbers import COMPLEX_RULES
from eagerbackend._ops.indexing import take_along
from eagerbackend._ops.rule import Call, gpu_rule, require

_RADICES = 8, 7, 6, 5, 4, 3, 2  # a larger butterfly would not fit a thread's registers
_LONGEST = 1 << 26  # so that angles can be reduced in 32 bits
_TAYLOR_TERMS = {"f32": 6, "f64": 9}  # for up to an eighth of a turn


def _each(z: Complex, change: Callable[[Value], Value]) -> Complex:
    return Complex(*map(change, z.parts))


def _swapped(z: Complex) -> Complex:
    """Before and after a transform, this makes it the inverse one."""
    return Complex(z.imag, z.real)


def _root(steps: Value, count: Value, dtype: str) -> Complex:
    """exp(-2 pi i steps / count). Whole quarters of a turn are taken off exactly."""
    whole = count.to(dtype)
    quarters = f.floor(steps.to(dtype) * (4 / whole) + 0.5).to(steps.dtype)
    angle = (steps * 4 - quarters * count).to(dtype) / whole * (math.pi / 2)

    def series(first: int) -> Value:
        terms = [(-1) ** k / math.factorial(2 * k + first) for k in range(_TAYLOR_TERMS[dtype])]
        total = angle.like(terms.pop())
        for term in reversed(terms):
            total = f.fma(total, angle * angle, term)
        return total

    cos, sin = series(0), series(1) * angle
    z = Complex(cos, -sin).unless((quarters & 1).ne(0), Complex(-sin, -cos))
    return z.unless((quarters & 2).ne(0), _each(z, Value.__neg__))


def _turned(z: Complex, steps: int, count: int) -> Complex:
    """`z` times a root that is known when the kernel is written."""
    quarters, rest = divmod(4 * steps, count)
    if rest:
        root = cmath.exp(-2j * math.pi * (steps % count) / count)
        return z * Complex(z.real.like(root.real), z.real.like(root.imag))
    for _ in range(quarters % 4):
        z = Complex(z.imag, -z.real)
    return z


def _butterfly(terms: Sequence[Complex]) -> list[Complex]:
    """The transform of a few numbers."""
    count = len(terms)
    if count % 2:
        rows = ([_turned(z, q * r, count) for r, z in enumerate(terms)] for q in range(count))
        return [functools.reduce(Complex.__add__, row) for row in rows]
    evens, odds = _butterfly(terms[::2]), _butterfly(terms[1::2])
    odds = [_turned(z, q, count) for q, z in enumerate(odds)]
    odds += [_each(z, Value.__neg__) for z in odds]
    return [a + b for a, b in zip(evens * 2, odds, strict=True)]


def _temporary(call: Call, shape: Sequence[int]) -> Complex:
    return Complex(call.temporary(call.dtype, shape), call.temporary(call.dtype, shape))


def _stored(call: Call, z: Complex) -> Complex:
    stored = _temporary(call, z.shape)
    call.write_together([*zip(stored.parts, z.parts, strict=True)])
    return stored


def _pass(call: Call, z: Complex, radix: int, done: int) -> Complex:
    """Joins so many transforms of the length `done`, along the last dimension."""
    last, groups = len(z.shape) - 1, z.shape[-1] // (radix * done)

    def piece(z: Complex, start: int, step: int) -> Complex:
        return _each(z, lambda x: x.windows(last, start, (groups, done), (step, 1)))

    terms = [piece(z, r * groups * done, done) for r in range(radix)]
    if done > 1:
        place, count = call.positions([done], [1]).to("i32"), call.number(radix * done, "i32")
        terms[1:] = [x * _root(place * r, count, call.dtype) for r, x in enumerate(terms[1:], 1)]
    joined, writes = _temporary(call, z.shape), list[tuple[Value, Value]]()
    for q, result in enumerate(_butterfly(terms)):
        writes += zip(piece(joined, q * done, radix * done).parts, result.parts, strict=True)
    call.write_together(writes)
    return joined


def _radices(length: int) -> list[int] | None:
    """None if it has a larger prime factor."""
    found: list[int] = []
    while length > 1:
        if (radix := next((r for r in _RADICES if length % r == 0), None)) is None:
            return None
        found.append(radix)
        length //= radix
    return found


def _taken(call: Call, z: Complex, places: Value) -> Complex:
    """The imaginary part of a real operand is the constant 0."""
    along = places.along(last := len(z.shape) - 1, last + 1)
    return _each(z, lambda x: take_along(call, x, last, along) if x.op == "load" else x.like(0))


def _by_convolution(call: Call, z: Complex) -> Complex:
    length, padded, last = z.shape[-1], 1, len(z.shape) - 1
    while padded < 2 * length - 1:
        padded *= 2
    # A square needs 64 bits sooner than a place does.
    work = "i32" if length < 1 << 15 else "i64"
    place, period = call.positions([length], [1]).to(work), call.number(2 * length, work)
    steps = place * place - apply("quotient", place * place, period) * period
    chirp = _stored(call, _root(steps.to("i32"), period.to("i32"), call.dtype))

    place, zero = call.positions([padded], [1]), Complex.of(0, call.dtype)
    distance = f.minimum(place, call.number(padded, place.dtype) - place)
    end, weights = call.number(length, place.dtype), _taken(call, chirp, distance)
    weights = Complex(weights.real, -weights.imag).unless(distance >= end, zero)
    signal = (_taken(call, z, place) * _taken(call, chirp, place)).unless(place >= end, zero)
    signal, weights = (_forward(call, _stored(call, x)) for x in (signal, weights))
    sums = _swapped(_forward(call, _stored(call, _swapped(signal * weights))))
    shrink = call.number(1 / padded, call.dtype)
    return _stored(call, _each(sums, lambda x: x.narrow(last, 0, length) * shrink) * chirp)


def _forward(call: Call, z: Complex) -> Complex:
    """Along the last dimension of numbers that are in memory, as those of the result are."""
    require(z.shape[-1] <= _LONGEST, "it has too many elements for 32-bit indices")
    if (radices := _radices(z.shape[-1])) is None:
        return _by_convolution(call, z)
    done = 1
    for radix in radices:
        z, done = _pass(call, z, radix, done), done * radix
    return z


def _along(dim: int, z: Complex, change: Callable[[Complex], Complex]) -> Complex:
    """Has `change`, which works on the last dimension, work on `dim`."""
    rank = len(z.shape)
    order = [*(d for d in range(rank) if d != dim), dim]
    changed = change(_each(z, lambda x: x.permute(*order)))
    return _each(changed, lambda x: x.permute(*map(order.index, range(rank))))


def _transformed(call: Call, z: Complex, dims: Sequence[int]) -> Complex:
    for dim in sorted(dims, reverse=True):
        z = _along(dim, z, functools.partial(_forward, call))
    return z


def _normalised(call: Call, x: Value, sizes: Sequence[int], power: int) -> Value:
    """Torch's `normalization` is the power of the root of the size that it divides by."""
    size = call.number(math.prod(sizes), call.dtype)
    return x / (f.sqrt(size) if power == 1 else size) if power else x


def _is_own_mirror(call: Call, place: Value, length: int) -> Value:
    return place.eq(0) | (place + place).eq(call.number(length, place.dtype))


def _complex_to_complex(
    call: Call, z: Complex, dims: Sequence[int], power: int, is_forward: bool
) -> Complex:
    z = _transformed(call, z if is_forward else _swapped(z), dims)
    z = z if is_forward else _swapped(z)
    return _each(z, lambda x: _normalised(call, x, [z.shape[dim] for dim in dims], power))


def _real_to_complex(
    call: Call, x: Value, dims: Sequence[int], power: int, is_one_sided: bool
) -> Complex:
    *others, last = dims
    z = _transformed(call, Complex(x, x.like(0).expand(x.shape)), [last])
    if is_one_sided:
        z = _each(z, lambda part: part.narrow(last, 0, x.shape[last] // 2 + 1))
    z = _transformed(call, z, others)
    # Rounding must not give an angle to the terms that are real.
    mirrors = (_is_own_mirror(call, call.coordinate(z.shape, d), x.shape[d]) for d in dims)
    z = Complex(z.real, where(functools.reduce(Value.__and__, mirrors), 0, z.imag))
    return _each(z, lambda part: _normalised(call, part, [x.shape[dim] for dim in dims], power))


def _complex_to_real(call: Call, z: Complex, dims: Sequence[int], power: int, length: int) -> Value:
    *others, last = dims
    require(z.shape[last] > length // 2, "its operands do not fit together")

    def from_half(half: Complex) -> Complex:
        place = call.positions([length], [1])
        mirrored = call.number(length, place.dtype) - place
        imag, real = _taken(call, half, f.minimum(place, mirrored)).parts
        imag = where(_is_own_mirror(call, place, length), 0, where(mirrored < place, -imag, imag))
        return _forward(call, _stored(call, Complex(imag, real)))

    real = _along(last, _transformed(call, _swapped(z), others), from_half).imag
    return _normalised(call, real, [real.shape[dim] for dim in dims], power)


COMPLEX_RULES["_fft_c2c"] = gpu_rule("_fft_c2c")(_complex_to_complex)
COMPLEX_RULES["_fft_r2c"] = gpu_rule("_fft_r2c", exact_probe=True)(_real_to_complex)
COMPLEX_RULES["_fft_c2r"] = gpu_rule("_fft_c2r", exact_probe=True)(_complex_to_real)
