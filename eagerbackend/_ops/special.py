"""The functions of ``torch.special``: one row an op."""

import functools
import math
from collections.abc import Callable

from eagerbackend._core.dtypes import FLOATS, HALVES
from eagerbackend._ir.trace import GPU_HIGHEST_DEGREE
from eagerbackend._ir.value import Value, apply, broadcast_shapes, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.rule import Call, pointwise, require, require_dtype, rule

_WIDE = FLOATS - HALVES
_MOST_GAMMAS = 16


def _primitive(name: str) -> Callable[..., Value]:
    return functools.partial(apply, name)


def _zeta(s: Value, q: Value) -> Value:
    return apply("zeta", s.to("f64"), q.to("f64"))


@rule("polygamma", pointwise=True)
def _polygamma(call: Call, *arguments: Value | int) -> Value:
    n, x = arguments[:: -1 if isinstance(arguments[0], Value) else 1]  # in place, `x` is first
    assert isinstance(n, int) and isinstance(x, Value)
    require_dtype(call.dtype, _WIDE if n else FLOATS)
    x = x.to(call.dtype).widened()
    if n < 2:
        return apply("trigamma" if n else "digamma", x)
    require(n < 30, "its order is high")
    factor = call.number(float((-1) ** (n + 1) * math.factorial(n)), x.dtype)
    return factor * _zeta(call.number(n + 1.0, "f64"), x).to(x.dtype)


@rule("mvlgamma", pointwise=True)
def _multivariate_lgamma(call: Call, x: Value, p: int) -> Value:
    require(p <= _MOST_GAMMAS and x.dtype not in HALVES, "it has many terms, or rounds each")
    terms = (apply("lgamma", x.to(call.dtype) - j / 2) for j in reversed(range(p)))
    return functools.reduce(Value.__add__, terms) + p * (p - 1) * math.log(math.pi) / 4


def _log_ndtr(x: Value) -> Value:
    t = x * math.sqrt(0.5)
    scaled = apply("erfcx", abs(t)) * 0.5
    return where(x < -1, f.log(scaled) - t * t, f.log1p(apply("erfc", t) * -0.5))


def _growing(name: str) -> Callable[[Value], Value]:
    return lambda x: f.exp(abs(x)) * apply(name, x)


def _recurred(name: str, x: Value, first: Value, n: Value) -> Value:
    shape = broadcast_shapes(x.shape, n.shape)
    return Value(f"recur_{name}", x.dtype, shape, (x, first, n))


def _alternating(n: Value, x: Value) -> Value:
    return where((n & 1).eq(0), x, -x)


# For each kind: that of degree 1; the value at 1 and, but for its sign, at -1; and at a cosine.
_CHEBYSHEV: dict[str, tuple[Callable[..., Value], ...]] = {
    "t": (lambda x: x, lambda n, x: n.like(1), lambda n, a: apply("cos", n * a)),
    "u": (lambda x: x + x, lambda n, x: n + 1, lambda n, a: f.sin((n + 1) * a) / f.sin(a)),
    "v": (
        lambda x: x + x - 1,
        lambda n, x: where(x > 0, 1, n + n + 1),
        lambda n, a: apply("cos", (n + 0.5) * a) / apply("cos", a * 0.5),
    ),
    "w": (
        lambda x: x + x + 1,
        lambda n, x: where(x > 0, n + n + 1, 1),
        lambda n, a: f.sin((n + 0.5) * a) / f.sin(a * 0.5),
    ),
}


def _chebyshev(kind: str, x: Value, n: Value, *, shifted: bool = False) -> Value:
    x = x + x - 1 if shifted else x
    first, at_an_end, at_a_cosine = _CHEBYSHEV[kind]
    is_wave, is_end = (n > 8) & (abs(x) < 1), abs(x).eq(1) & (n >= 0)
    wide = x.to("f64")
    wave = at_a_cosine(n.to("f64"), 2 * f.atan(f.sqrt((1 - wide) / (1 + wide)))).to(x.dtype)
    end = at_an_end(n.to(x.dtype), x)
    recurred = _recurred("chebyshev", x, first(x), where(is_wave | is_end, 0, n))
    return where(is_end, where(x > 0, end, _alternating(n, end)), where(is_wave, wave, recurred))


def _hermite(name: str, x: Value, n: Value) -> Value:
    is_high = n > (128 if x.dtype == "f32" else 512)  # where torch gives up
    recurred = _recurred(name, x, x + x if name == "hermite_h" else x, where(is_high, 0, n))
    return where(is_high, math.nan, recurred)


def _legendre(x: Value, n: Value) -> Value:
    is_end = abs(x).eq(1) & (n > 0)
    return _recurred("legendre", x, x, where(is_end, n & 1, n))


def _polynomial(name: str, formula: Callable[[Value, Value], Value]) -> None:
    def lower(call: Call, x: Value, n: Value) -> Value:
        if call.target.is_gpu:  # with `x`, so that a degree that is a number is checked too
            call.forbid((n > GPU_HIGHEST_DEGREE) & x.eq(x))
        return formula(x, n.to("i64"))

    pointwise(f"special_{name}", _WIDE, lower, with_call=True)


for _name in ("lgamma", "digamma", "special_erfcx", "special_i0e", "special_i1e"):
    pointwise(_name, FLOATS, _primitive(_name.removeprefix("special_")))
rule("frexp", pointwise=True)(lambda call, x: f.frexp(x.widened()))
pointwise("special_zeta", _WIDE, _zeta)
pointwise("erfinv", FLOATS, lambda x: apply("erfinv", x, (1 - x) * (1 + x)))
pointwise("special_ndtri", _WIDE, lambda p: apply("erfinv", p + p - 1, 4 * p * (1 - p)) * 2**0.5)
pointwise("special_log_ndtr", _WIDE, _log_ndtr)
pointwise("i0 special_modified_bessel_i0", FLOATS, _growing("i0e"))
pointwise("special_i1 special_modified_bessel_i1", FLOATS, _growing("i1e"))
for _order in "01":
    pointwise(f"special_modified_bessel_k{_order}", _WIDE, _primitive(f"k{_order}"))
    pointwise(f"special_scaled_modified_bessel_k{_order}", _WIDE, _primitive(f"k{_order}e"))
    pointwise(f"special_bessel_j{_order}", _WIDE, _primitive(f"j{_order}"))
    pointwise(f"special_bessel_y{_order}", _WIDE, _primitive(f"y{_order}"))
pointwise(
    "special_spherical_bessel_j0",
    _WIDE,
    lambda x: where(x.eq(0), 1, where(f.isinf(x), 0, f.sin(x) / x)),
)


for _kind in _CHEBYSHEV:
    _formula = functools.partial(_chebyshev, _kind)
    _polynomial(f"chebyshev_polynomial_{_kind}", _formula)
    _polynomial(f"shifted_chebyshev_polynomial_{_kind}", functools.partial(_formula, shifted=True))
for _kind in ("h", "he"):
    _polynomial(f"hermite_polynomial_{_kind}", functools.partial(_hermite, f"hermite_{_kind}"))
_polynomial("legendre_polynomial_p", _legendre)
_polynomial(
    "laguerre_polynomial_l",
    lambda x, n: _recurred("laguerre", x, 1 - x, where(x.eq(0) & (n > 0), 0, n)),
)
