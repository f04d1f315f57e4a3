"""The rules for calls that have a complex operand or result. `call.dtype` is that of the parts."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from eagerbackend._core import torch_version
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.errors import NoKernel
from eagerbackend._ir.complex_value import Complex
from eagerbackend._ir.value import Operand, Value, apply, broadcast_shapes, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.reductions import Dims, count
from eagerbackend._ops.rule import RULES, Call, dims_of, require, rule

# By the name of the op, which also has an ordinary rule with the traits of both.
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}
# For those that a host leaves to torch, a `Rule.beats_native`.
COMPLEX_BEATS_NATIVE: dict[str, Callable[..., bool]] = {}
# These are their ordinary rules, on each part. No other operand is a number to compute with.
BY_PARTS = frozenset(
    "sum tril triu cat stack flip roll repeat index index_select gather gather_inside".split()
)
MIXED = "it mixes real and complex numbers"
_VECTOR_PASS_BYTES = 64  # what torch's elementwise loops take at once

Numeric = Complex | Operand


def _pointwise(names: str, formula: Callable[..., Complex | Value]) -> None:
    def lower(call: Call, *args: Numeric, rounding_mode: str | None = None) -> Complex | Value:
        require(rounding_mode is None, "it rounds")
        dtype = call.common if call.dtype == "bool" else call.dtype
        operands = [Complex.of(x, dtype) for x in args]
        return formula(*operands).expand(broadcast_shapes(*(x.shape for x in operands)))

    COMPLEX_RULES.update(dict.fromkeys(names.split(), lower))


def _add(call: Call, a: Numeric, b: Numeric, alpha: Numeric = 1) -> Complex:
    """Torch multiplies by an alpha of one too, which turns an infinite `b` into NaN."""
    a, b, alpha = (Complex.of(x, call.dtype) for x in (a, b, alpha))
    total = a + b * alpha
    return total.expand(total.shape)


def _subtract(call: Call, a: Numeric, b: Numeric, alpha: Numeric = 1) -> Complex:
    """Torch negates alpha before it makes it complex, so a real one has an imaginary part of +0."""
    if isinstance(alpha, Complex):
        return _add(call, a, b, Complex(*(-part.to(call.dtype) for part in alpha.parts)))
    if not isinstance(alpha, Value):
        return _add(call, a, b, -alpha)
    own = alpha.to(call.dtype)
    return _add(call, a, b, -own if alpha.is_float else 0 - own)


def _negate(call: Call, z: Complex) -> Complex:
    """Torch's vector loop subtracts from +0, and its scalar loop flips signs, as subtracting from
    -0 does. That picks the side of a branch cut, so follow the loop that takes most of `z`."""
    run, strides = 1, z.real.attr.strides
    for dim in reversed(z.real.attr.memory_order):
        if strides[dim] == 2 * run or not any(strides):
            run *= z.shape[dim]
    is_vectorised = 2 * run * ITEMSIZE[call.dtype] >= _VECTOR_PASS_BYTES
    if torch_version.is_at_least("2.16"):  # its vector loop takes the rest of a run too
        is_vectorised = run > 1
    zero = call.number(0.0 if is_vectorised else -0.0, call.dtype)
    return Complex(zero - z.real, zero - z.imag)


def _mean(call: Call, z: Numeric, dim: Dims = None, keepdim: bool = False, **_: Any) -> Complex:
    """Torch divides by the count as by a complex number, so a part that is not finite spreads."""
    if not isinstance(z, Complex):
        raise NoKernel(MIXED)
    total = Complex(*(RULES["sum"].lower(call, part, dim, keepdim) for part in z.parts))
    terms = call.number(count(z.real, dims_of(z.real, dim)), call.dtype)
    return Complex.of(total, call.dtype) / Complex.of(terms, call.dtype)


def _inverse(z: Complex) -> Complex:
    return Complex.of(1, z.real.dtype) / z


def _abs(z: Complex) -> Value:
    """Rounded to the nearest, as torch's nearly always is."""
    if z.real.dtype == "f64":
        return f.nearest_hypot(*z.parts)
    x, y = (part.to("f64") for part in z.parts)
    return where(f.isinf(x) | f.isinf(y), math.inf, f.sqrt(x * x + y * y)).to("f32")


def _norm(name: str, call: Call, z: Numeric, *args: Any, **kwargs: Any) -> Any:
    """The gradient of a maximum norm looks for it among the values of `abs`."""
    if not isinstance(z, Complex):
        raise NoKernel(MIXED)
    return RULES[name].lower(call, _abs(Complex.of(z, call.dtype)), *args, **kwargs)


def _direction(z: Complex) -> Complex:
    size = f.hypot(*z.parts)
    return Complex(z.real / size, z.imag / size).unless(size.eq(0), Complex.of(0, size.dtype))


def _exp(z: Complex) -> Complex:
    x, y = z.parts
    is_large = x > (88 if x.dtype == "f32" else 709)
    size = f.exp(where(is_large, x * 0.5, x))
    again = where(is_large, size, 1)
    has_no_angle = ~f.isfinite(y) & f.isinf(x)
    real = where(has_no_angle, size, size * apply("cos", y) * again)
    imag = where(has_no_angle & (x < 0), f.copysign(size, y), size * f.sin(y) * again)
    return Complex(real, where(y.eq(0), y, imag))


def _moderate(z: Complex) -> tuple[Complex, Value]:
    """`z` divided by the square of a power of two, if it is near an end of the range, and that."""
    size = f.maximum(abs(z.real), abs(z.imag))
    limit = 2.0 ** (100 if size.dtype == "f32" else 900)
    root = where(size > limit, 2.0**30, where(size < 1 / limit, size.like(2.0**-30), 1))
    return Complex(z.real / (root * root), z.imag / (root * root)), root


def _log(z: Complex) -> Complex:
    scaled, root = _moderate(z)
    correction = where(root.eq(1), 0, f.copysign(root.like(60 * math.log(2)), root - 1))
    return Complex(f.log(f.hypot(*scaled.parts)) + correction, f.atan2(z.imag, z.real))


def _sqrt(z: Complex) -> Complex:
    (x, y), (scaled, root) = z.parts, _moderate(z)
    larger = f.sqrt((abs(scaled.real) + f.hypot(*scaled.parts)) * 0.5) * root
    smaller = where(y.eq(0) & x.eq(x), 0, abs(y) / (larger + larger))
    real, imag = where(x < 0, smaller, larger), f.copysign(where(x < 0, larger, smaller), y)
    return Complex(real, imag).unless(f.isinf(y), Complex(abs(y), y))


_POWERS: dict[float, Callable[[Complex], Complex]] = {
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    0.5: _sqrt,
    -1: _inverse,
    -2: lambda z: _inverse(z * z),
}


def _power(call: Call, base: Numeric, exponent: Numeric) -> Complex:
    if not isinstance(exponent, int | float) or exponent not in _POWERS:
        raise NoKernel("there is no kernel for this complex power")
    return _POWERS[exponent](Complex.of(base, call.dtype))


def _equal(a: Complex, b: Complex) -> Value:
    return a.real.eq(b.real) & a.imag.eq(b.imag)


def _converted(call: Call, x: Numeric) -> Complex | Value:
    if call.has_complex_result:
        return Complex.of(x, call.dtype)
    assert isinstance(x, Complex)
    require(call.dtype == "bool", "torch warns that the imaginary part is lost")
    return x.real.ne(0) | x.imag.ne(0)


def _filled(call: Call, shape: Any, value: Numeric) -> Complex | Value:
    if isinstance(value, int):
        value = call.number(value, call.dtype)
        if not call.has_complex_result:  # only the operand that it takes after is complex
            return value.expand(shape)
    return Complex.of(value, call.dtype).expand(shape)


def _where(call: Call, condition: Value, a: Numeric, b: Numeric) -> Complex:
    return Complex.of(b, call.dtype).unless(condition.to("bool"), Complex.of(a, call.dtype))


def _polar(call: Call, size: Value, angle: Value) -> Complex:
    return Complex(size * apply("cos", angle), size * f.sin(angle))


def _conjugate(call: Call, z: Complex | Value) -> Complex | Value:
    return Complex(z.real, -z.imag) if isinstance(z, Complex) else z


_pointwise("mul", operator.mul)
_pointwise("div", operator.truediv)
_pointwise("reciprocal", _inverse)
_pointwise("abs", _abs)
_pointwise("angle", lambda z: f.atan2(z.imag, z.real))
_pointwise("sgn", _direction)
_pointwise("exp", _exp)
_pointwise("log", _log)
_pointwise("sqrt", _sqrt)
_pointwise("eq", _equal)
_pointwise("ne", lambda a, b: ~_equal(a, b))
_pointwise("isnan", lambda z: f.isnan(z.real) | f.isnan(z.imag))
COMPLEX_RULES["complex"] = rule("complex", pointwise=True)(lambda call, *parts: Complex(*parts))
COMPLEX_RULES["polar"] = rule("polar", pointwise=True)(_polar)
for _name in ("_conj_physical", "conj_physical"):
    COMPLEX_RULES[_name] = rule(_name, pointwise=True)(_conjugate)
COMPLEX_RULES |= {
    "add": _add,
    "sub": _subtract,
    "rsub": lambda call, a, b, alpha=1: _subtract(call, b, a, alpha),
    "neg": _negate,
    "mean": _mean,
    "linalg_vector_norm": functools.partial(_norm, "linalg_vector_norm"),
    "norm": functools.partial(_norm, "norm.ScalarOpt_dim"),
    "pow": _power,
    "where": _where,
    "masked_fill": lambda call, x, mask, value: _where(call, mask, value, x),
    "clone": lambda call, x, **_: x,
    "_to_copy": lambda call, x, **_: _converted(call, x),
    "copy": lambda call, x, source, _: _converted(call, source).expand(x.shape),
    "fill": lambda call, x, value: _filled(call, x.shape, value),
    "zero": lambda call, x: _filled(call, x.shape, 0),
    "zeros": lambda call, size, **_: _filled(call, size, 0),
    "ones": lambda call, size, **_: _filled(call, size, 1),
    "new_zeros": lambda call, x, size, **_: _filled(call, size, 0),
    "new_ones": lambda call, x, size, **_: _filled(call, size, 1),
    "full": lambda call, size, value, **_: _filled(call, size, value),
    "scalar_tensor": lambda call, value, **_: _filled(call, (), value),
    "zeros_like": lambda call, x, **_: _filled(call, x.shape, 0),
    "ones_like": lambda call, x, **_: _filled(call, x.shape, 1),
}
