"""Arithmetic, comparisons, logic and math functions: one row an op."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from eagerbackend._core import system, torch_version
from eagerbackend._core.dtypes import ALL, FLOATS, HALVES, INTEGERS, ITEMSIZE, REALS, finite_range
from eagerbackend._ir.value import Operand, Value, apply, broadcast_map, broadcast_shapes, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.rule import Call, pointwise, require, require_dtype, rule

_BITS = INTEGERS | {"bool"}


def _add(a: Value, b: Value, alpha: Operand = 1) -> Value:
    if not isinstance(alpha, Value):
        return a + b
    return f.fma(b, alpha, a) if a.dtype in ("f32", "f64") else a + b * alpha  # as torch fuses


def _subtract(a: Value, b: Value, alpha: Operand = 1) -> Value:
    return _add(a, b, -alpha) if isinstance(alpha, Value) else a - b


def _add_product(x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    return _add(x, b, value * a) if system.FUSES_ADDCMUL else x + value * a * b


def _division(formula: Callable[..., Value], call: Call, a: Value, b: Value) -> Value:
    if not b.is_float:
        call.doubt_nonpositive_scalars()
        call.forbid(b.eq(0))
    return formula(a, b)


def _truncated_quotient(a: Value, b: Value) -> Value:
    return f.trunc(a / b) if a.is_float else f.integer_quotient(a, b)


def _is_one_number(b: Value, dtype: str) -> bool:
    """Whether torch takes this second operand of a half type's product or quotient in float32.

    One that only repeats an element counts too, unless a conversion to `dtype` spreads it out.
    """
    if dtype not in HALVES:
        return False
    if b.op == "load" and b.dtype == dtype:
        return not any(broadcast_map(b, b.shape).strides)
    return all(size == 1 for size in b.shape)


@rule("div", pointwise=True)
def _divide(call: Call, a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    dtype = call.dtype
    require_dtype(dtype, REALS)
    a = a.to(dtype)
    # By a single number, torch divides half types in float32; otherwise each step is rounded.
    a, b = (a.widened(), b.to("f32")) if _is_one_number(b, dtype) else (a, b.to(dtype))
    if rounding_mode is None:
        return a / b
    formula = f.floor_divide if rounding_mode == "floor" else _truncated_quotient
    return _division(formula, call, a, b)


rule("floor_divide", pointwise=True)(functools.partial(_divide, rounding_mode="floor"))


@rule("mul", pointwise=True)
def _multiply(call: Call, a: Value, b: Value) -> Value:
    a = a.to(call.dtype).widened()
    return a * (b.to("f32") if _is_one_number(b, call.dtype) else b.to(call.dtype).widened())


_POWERS: dict[float, Callable[[Value], Value]] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: f.sqrt,
    -0.5: lambda x: 1 / f.sqrt(x.widened()),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _power(call: Call, base: Value, exponent: Operand) -> Value:
    if not isinstance(exponent, Value):
        if call.dtype != "f16" or exponent in (0, 1):
            return _POWERS[exponent](base)
        exponent = base.like(exponent)  # torch has no shortcuts for float16, and -inf tells
    if base.is_float:
        return apply("pow", base, exponent)
    call.doubt_nonpositive_scalars()
    base, exponent = base.promoted(), exponent.promoted()
    inverse = where(abs(base).eq(1), where((exponent & 1).eq(0), 1, base), 0)
    return where(exponent < 0, inverse, apply("integer_pow", base, exponent))


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    near_start = abs(weight) < 0.5
    return f.fma(where(near_start, weight, weight - 1), end - start, where(near_start, start, end))


def _gcd(a: Value, b: Value) -> Value:
    return apply("gcd", abs(a).promoted(), abs(b).promoted()).to(a.dtype)


def _lcm(a: Value, b: Value) -> Value:
    return abs(f.integer_quotient(a.promoted(), _gcd(a, b).promoted()) * b.promoted())


def _shift(op: str, a: Value, count: Value) -> Value:
    """A count outside the type's width shifts everything out."""
    width = 8 * ITEMSIZE[a.dtype]
    inside = (count >= 0) & (count < width)
    shifted = apply(op, a, where(inside, count, width - 1))
    return shifted if op == "shr" and a.dtype != "u8" else where(inside, shifted, 0)


def _round(call: Call, x: Value, decimals: int = 0) -> Value:
    if not x.is_float or decimals == 0:
        return apply("round", x) if x.is_float else x
    require(abs(decimals) < 38, "the power of ten is out of range")
    unit = call.number(10.0 ** abs(decimals), x.dtype)
    return apply("round", x * unit) / unit if decimals > 0 else apply("round", x / unit) * unit


def _on_floats(formula: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: formula(x) if x.is_float else x


def _angle(x: Value) -> Value:
    is_negative = f.signbit(x) if torch_version.is_at_least("2.16") else x < 0  # as for -0.0
    return where(f.isnan(x), x, where(is_negative, x.like(math.pi), 0))


def _half_exp(a: Value) -> Value:
    """exp(a) / 2. It overflows where torch's vector code does, which can be a little early."""
    root = f.exp(a * 0.5)
    if a.dtype == "f32" and torch_version.is_at_least("2.14"):
        return root * 0.5 * root
    return where(a > (89 if a.dtype == "f32" else 710), math.inf, root * 0.5 * root)


def _sinh(x: Value) -> Value:
    grown = f.expm1(abs(x))
    return f.copysign(where(abs(x) > 20, _half_exp(abs(x)), (grown + grown / (grown + 1)) * 0.5), x)


def _cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _log_of_about_double(a: Value, excess: Value) -> Value:
    """log(1 + excess), which is log(2a) where `a` is so large that `excess` overflows."""
    huge = a > 2.0**28
    return f.log1p(where(huge, a - 1, excess)) + where(huge, a.like(math.log(2)), 0)


def _asinh(x: Value) -> Value:
    a = abs(x)
    return f.copysign(_log_of_about_double(a, a + a * a / (1 + f.sqrt(1 + a * a))), x)


def _acosh(x: Value) -> Value:
    return where(x < 1, math.nan, _log_of_about_double(x, (x - 1) + f.sqrt((x - 1) * (x + 1))))


def _times_log(x: Value, y: Value, logarithm: Value) -> Value:
    return where(f.isnan(y), y, where(x.eq(0), 0, x * logarithm))


def _logit(x: Value, eps: Value | None = None) -> Value:
    if eps is not None:
        x = where(eps < 0, x, where(x < eps, eps, where(x > 1 - eps, 1 - eps, x)))
    return f.log(x / (1 - x))


def _logit_backward(grad: Value, x: Value, eps: Value | None = None) -> Value:
    slope = grad / (x * (1 - x))
    unclamped = where((x >= 0) & (x <= 1), slope, math.nan)
    if eps is None:
        return unclamped
    return where(eps < 0, unclamped, where((x >= eps) & (x <= 1 - eps), slope, 0))


def _nextafter(x: Value, towards: Value) -> Value:
    bits = x.bits()
    moved = where((x < towards) ^ f.signbit(x), bits + 1, bits - 1).bitcast(x.dtype)
    moved = where(x.eq(0), f.copysign(bits.like(1).bitcast(x.dtype), towards), moved)
    return where(f.isnan(x) | f.isnan(towards), math.nan, where(x.eq(towards), towards, moved))


def _nan_to_num(call: Call, x: Value, *given: Value | None) -> Value:
    if not x.is_float:
        return x
    lowest, highest = finite_range(call.dtype)
    nan, high, low = (
        d if g is None else g for g, d in zip(given, (0, highest, lowest), strict=True)
    )
    return where(f.isnan(x), nan, where(x.eq(math.inf), high, where(x.eq(-math.inf), low, x)))


def _entropy(x: Value) -> Value:
    return where(x < 0, -math.inf, where(x.eq(0), 0, -x * f.log(x)))


def _is(value: float) -> Callable[[Value], Value]:
    return lambda x: x.eq(value) if x.is_float else x.ne(x)


_adding = functools.partial(pointwise, stepwise=system.ROUNDS_HALF_MULTIPLES)
_adding("add", ALL, _add)
_adding("sub", REALS, _subtract)
_adding("rsub", REALS, lambda a, b, alpha=1: _subtract(b, a, alpha))
pointwise("remainder", REALS, functools.partial(_division, f.remainder), with_call=True)
pointwise("fmod", REALS, functools.partial(_division, f.truncated_remainder), with_call=True)
pointwise(
    "pow", REALS, _power, with_call=True, stepwise=True, constants={"exponent": _POWERS.keys()}
)
pointwise("addcmul", REALS, _add_product, exact_scalars=True)
pointwise("addcdiv", FLOATS, lambda x, a, b, value=1: x + value * a / b, exact_scalars=True)
pointwise("lerp", FLOATS, _lerp, exact_scalars=True)
pointwise("neg", REALS, operator.neg)
pointwise("abs", REALS, abs)
pointwise("sign sgn", ALL, f.sign)
pointwise("reciprocal", FLOATS, lambda x: 1 / x)
pointwise("gcd", INTEGERS, _gcd)
pointwise("lcm", INTEGERS, _lcm)

pointwise("eq", ALL, Value.eq)
pointwise("ne", ALL, Value.ne)
pointwise("lt", ALL, operator.lt)
pointwise("le", ALL, operator.le)
pointwise("gt", ALL, operator.gt)
pointwise("ge", ALL, operator.ge)
pointwise("isnan", ALL, f.isnan)
pointwise("isinf", ALL, f.isinf)
pointwise("isposinf", ALL, _is(math.inf))
pointwise("isneginf", ALL, _is(-math.inf))
pointwise("signbit", ALL, f.signbit)
pointwise("maximum max.other", ALL, f.maximum)
pointwise("minimum min.other", ALL, f.minimum)
pointwise("fmax", ALL, lambda a, b: where((a < b) | f.isnan(a), b, a))
pointwise("fmin", ALL, lambda a, b: where((a > b) | f.isnan(a), b, a))
pointwise("clamp clamp_min", ALL, f.clamp)
pointwise("clamp_max", ALL, f.minimum)
pointwise("heaviside", ALL, lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)))
pointwise("nan_to_num", ALL, _nan_to_num, with_call=True)

pointwise("bitwise_and", _BITS, operator.and_)
pointwise("bitwise_or", _BITS, operator.or_)
pointwise("bitwise_xor", _BITS, operator.xor)
pointwise("bitwise_not", _BITS, operator.invert)
pointwise("bitwise_left_shift __lshift__", INTEGERS, functools.partial(_shift, "shl"))
pointwise("bitwise_right_shift __rshift__", INTEGERS, functools.partial(_shift, "shr"))
pointwise("logical_and", ALL, lambda a, b: a.to("bool") & b.to("bool"))
pointwise("logical_or", ALL, lambda a, b: a.to("bool") | b.to("bool"))
pointwise("logical_xor", ALL, lambda a, b: a.to("bool") ^ b.to("bool"))
pointwise("logical_not", ALL, lambda x: x.eq(0))

pointwise("floor", REALS, _on_floats(f.floor))
pointwise("ceil", REALS, _on_floats(f.ceil))
pointwise("trunc", REALS, _on_floats(f.trunc))
pointwise("round", REALS, _round, with_call=True)
pointwise("frac", FLOATS, lambda x: x - f.trunc(x))
pointwise("copysign", FLOATS, f.copysign)
pointwise("nextafter", FLOATS, _nextafter, stepwise=True)

for _name in "sqrt exp exp2 expm1 log log1p log2 log10 sin cos tan atan tanh erf erfc".split():
    pointwise(_name, FLOATS, functools.partial(apply, _name))
pointwise("rsqrt", FLOATS, lambda x: 1 / f.sqrt(x))
pointwise("asin", FLOATS, lambda x: f.atan(x / f.sqrt((1 - x) * (1 + x))))
pointwise("acos", FLOATS, lambda x: 2 * f.atan(f.sqrt((1 - x) / (1 + x))))
pointwise("atan2", FLOATS, f.atan2)
pointwise("sinh", FLOATS, _sinh)
pointwise("cosh", FLOATS, _cosh)
pointwise("asinh", FLOATS, _asinh)
pointwise("acosh", FLOATS, _acosh)
pointwise("atanh", FLOATS, lambda x: f.copysign(f.log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x))
pointwise("sinc", FLOATS, lambda x: where(x.eq(0), 1, f.sin(x * math.pi) / (x * math.pi)))
pointwise("hypot", FLOATS, f.hypot)
pointwise("deg2rad", FLOATS, lambda x: x * (math.pi / 180))
pointwise("rad2deg", FLOATS, lambda x: x * (180 / math.pi))
pointwise("angle", FLOATS, _angle)
pointwise("logaddexp", FLOATS, f.log_add)
pointwise(
    "logaddexp2", FLOATS, lambda a, b: f.log_add(a, b, lambda d: f.log1p(f.exp2(d)) / math.log(2))
)
pointwise("xlogy", FLOATS, lambda x, y: _times_log(x, y, f.log(y)), stepwise=True)
pointwise("special_xlog1py", FLOATS, lambda x, y: _times_log(x, y, f.log1p(y)), stepwise=True)
pointwise("special_entr", FLOATS, _entropy, stepwise=True)
pointwise("logit", FLOATS, _logit, stepwise=True)
pointwise("logit_backward", FLOATS, _logit_backward, stepwise=True)


@rule("where.self", pointwise=True)
def _where(call: Call, condition: Value, a: Value, b: Value) -> Value:
    return where(condition.to("bool"), a.to(call.dtype), b.to(call.dtype))


@rule("masked_fill", pointwise=True)
def _masked_fill(call: Call, x: Value, mask: Value, value: Value) -> Value:
    return where(mask, value.to(x.dtype), x)


@rule("native_dropout_backward", pointwise=True)
def _dropout_backward(call: Call, grad: Value, mask: Value, scale: Value) -> Any:
    kept = (grad.to(call.dtype) * mask.to(call.dtype)).widened()
    return (kept * scale.to(kept.dtype)).expand(broadcast_shapes(grad.shape, mask.shape))
