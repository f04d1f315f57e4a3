"""Sums, extremes, moments, vector norms and softmax."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from eagerbackend._core.dtypes import FLOATS, finite_range, widened
from eagerbackend._ir.step import contiguous_strides
from eagerbackend._ir.value import Value, apply, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.rule import Call, dims_of, gpu_rule, require, require_dtype, rule

Dims = int | Sequence[int] | None
FEW_TESTS = 16
_NOISE = {"f32": 2.0**-20, "f64": 2.0**-40}  # a share of a sum that its roundings can make up


def count(x: Value, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def mean(call: Call, x: Value, dims: Sequence[int]) -> Value:
    total = call.sum(x, dims)
    return total / call.number(count(x, dims), total.dtype)


def centred_squares(call: Call, x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """(mean, sum of squared deviations), in two passes so that nothing cancels."""
    if call.accumulator(x.dtype) == "f64":
        return _about(call, x, mean(call, x, dims), dims)
    # Torch's mean, a running one or in float64, holds where a plain sum overflows.
    n = call.number(count(x, dims), "f32")
    _, shrink = f.power_of_two_below(n + n)
    return _about(call, x.widened(), call.sum(x.widened() * shrink, dims) / (n * shrink), dims)


def _about(call: Call, x: Value, centre: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """The second pass. A `centre` that was summed in the type of `x` can be some places off, which
    is all the spread that equal values have. The deviations' own mean says by how much."""
    deviation = x.to(centre.dtype) - centre
    if x.dtype != centre.dtype:
        return centre, call.sum(deviation * deviation, dims)
    total, squares = call.reduce_together("sum", [deviation, deviation * deviation], dims)
    drift = where(f.isfinite(total), total, 0) / call.number(count(x, dims), x.dtype)
    rest = squares - total * drift
    is_noise = rest < squares * _NOISE[x.dtype]
    return centre + drift, where(squares < math.inf, where(is_noise, 0, rest), squares)


def wide_moments(call: Call, x: Value, dims: Sequence[int]) -> tuple[Value, Value, Value]:
    """(mean, squares, unit), as good as from float64. The deviations are measured in `unit`."""
    if call.accumulator(x.dtype) == "f64":
        centre, squares = centred_squares(call, x, dims)
        return centre, squares, squares.like(1)
    x = x.widened()
    unit, scale = f.power_of_two_below(call.extreme("max", abs(x), dims))
    centre, squares = _about(call, x * scale, mean(call, x * scale, dims), dims)
    return centre * unit, squares, unit


def first_position_of(call: Call, x: Value, best: Value, dims: Sequence[int]) -> Value:
    """The flat position among `dims` of the first element that equals `best` or is NaN."""
    strides = dict(zip(dims, contiguous_strides([x.shape[d] for d in dims]), strict=True))
    positions = call.positions(x.shape, [strides.get(dim, 0) for dim in range(x.rank)])
    require(count(x, dims) < finite_range(positions.dtype)[1], "its positions need over 32 bits")
    positions = positions.to("i32") if count(x, dims) < 2**31 else positions
    x = x.to(best.dtype)
    last = call.number(count(x, dims) - 1, positions.dtype)  # so the result is known to be in range
    return call.reduce("min", where(x.eq(best) | f.isnan(x), positions, last), dims)


def _shaped(value: Value, dims: Sequence[int], keepdim: bool) -> Value:
    return value if keepdim else value.squeeze(dims)


@rule("sum")
def _sum(call: Call, x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    dims = dims_of(x, dim)
    return _shaped(call.sum(x.to(call.dtype).promoted(), dims), dims, keepdim)


@rule("nansum")
def _nansum(call: Call, x: Value, *args: Any, **_: Any) -> Value:
    return _sum(call, where(f.isnan(x), 0, x), *args)


@rule("mean")
def _mean(call: Call, x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    dims = dims_of(x, dim)
    work = widened(call.dtype)  # unlike a sum, it does not round its input to a half `dtype`
    total = call.sum(x.to(work), dims).to(work)
    return _shaped(total / call.number(count(x, dims), total.dtype), dims, keepdim)


@rule("prod")
def _prod(call: Call, x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    require(call.dtype not in ("f16", "bf16", "bool"), "torch rounds each partial product")
    dims = dims_of(x, dim)
    return _shaped(call.reduce("prod", x.to(call.dtype).promoted(), dims), dims, keepdim)


def _extreme(kind: str, call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    dims = dims_of(x, dim)
    return _shaped(call.extreme(kind, x, dims), dims, keepdim)


def _extreme_and_position(
    kind: str, call: Call, x: Value, dim: Dims = None, keepdim: bool = False
) -> tuple[Value, Value]:
    dims = dims_of(x, dim)
    best = call.extreme(kind, x, dims)
    position = first_position_of(call, x, best, dims)
    return _shaped(best, dims, keepdim), _shaped(position, dims, keepdim)


def _only(position: int, lower: Callable[..., tuple[Value, Value]]) -> Callable[..., Value]:
    return lambda *args, **kwargs: lower(*args, **kwargs)[position]


for _kind in ("max", "min"):
    rule(f"a{_kind} {_kind}.default {_kind}.unary_out")(functools.partial(_extreme, _kind))
    rule(f"{_kind}.dim {_kind}.dim_{_kind}")(functools.partial(_extreme_and_position, _kind))
    rule(f"arg{_kind}")(_only(1, functools.partial(_extreme_and_position, _kind)))


@rule("aminmax")
def _aminmax(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> tuple[Value, Value]:
    return _extreme("min", call, x, dim, keepdim), _extreme("max", call, x, dim, keepdim)


def _any(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    dims = [] if dim == [] else dims_of(x, dim)
    if count(x, dims) == 0:
        return _shaped(call.sum(x.to("i32"), dims), dims, keepdim).ne(0)
    return _shaped(call.extreme("max", x.to("bool"), dims), dims, keepdim).ne(0)


rule("any _is_any_true")(_any)
rule("all _is_all_true")(lambda call, x, *args: ~_any(call, x.eq(0), *args))


@gpu_rule("isin.Tensor_Tensor", beats_native=lambda _, x, y: 0 < math.prod(y.shape) <= FEW_TESTS)
def _isin(call: Call, x: Value, tests: Value, invert: bool = False, **_: Any) -> Value:
    require(0 < math.prod(tests.shape) <= FEW_TESTS, "it looks among many values")
    x, tests = x.to(call.common), tests.to(call.common)
    dims = list(range(x.rank, x.rank + tests.rank))
    found = _any(call, x.unsqueeze(*dims).eq(tests), dims)
    return ~found if invert else found


@rule("count_nonzero")
def _count_nonzero(call: Call, x: Value, dim: Dims = None) -> Value:
    return _sum(call, x.ne(0), dim)


def _spread_and_mean(
    call: Call,
    x: Value,
    dim: Dims = None,
    *,
    root: bool,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Value, Value]:
    require_dtype(x.dtype, FLOATS)
    dims = dims_of(x, dim)
    freedom = count(x, dims) - (1 if correction is None else correction)
    require(freedom > 0 and count(x, dims), "torch warns that there are no degrees of freedom")
    centre, squares, unit = wide_moments(call, x, dims)
    variance = squares / call.number(freedom, squares.dtype)
    spread = (f.sqrt(variance) if root else variance * unit) * unit
    return _shaped(spread, dims, keepdim), _shaped(centre, dims, keepdim)


_moment = functools.partial(rule, constants={"correction": None})
for _name in ("var", "std"):
    _moment(f"{_name}_mean")(functools.partial(_spread_and_mean, root=_name == "std"))
    _moment(_name)(_only(0, functools.partial(_spread_and_mean, root=_name == "std")))


@rule("linalg_vector_norm", constants={"ord": None})
def vector_norm(call: Call, x: Value, order: float, dim: Dims, keepdim: bool, **_: Any) -> Value:
    dims = dims_of(x, dim)
    size = abs(x.to(call.dtype).widened())
    if order == 0:
        norm = call.sum(size.ne(0).to(size.dtype), dims)
    elif math.isinf(order) or count(x, dims) == 1:
        norm = call.extreme("max" if order > 0 else "min", size, dims)
    elif order in (1, 2):
        norm = call.sum(size if order == 1 else size * size, dims).to(size.dtype)
        norm = norm if order == 1 else f.sqrt(norm)
    else:
        total = call.sum(apply("pow", size, call.number(order, size.dtype)), dims).to(size.dtype)
        norm = apply("pow", total, call.number(1 / order, size.dtype))
    return _shaped(norm, dims, keepdim)


@rule("norm.Scalar norm.ScalarOpt_dim", constants={"p": None})
def _norm(call: Call, x: Value, p: float | None, dim: Dims = None, keepdim: bool = False) -> Value:
    return vector_norm(call, x, 2 if p is None else p, dim, keepdim)


@rule("renorm", constants={"p": None})
def _renorm(call: Call, x: Value, p: float, dim: int, most: Value) -> Value:
    call.doubt_nonpositive_scalars()
    others = [d for d in range(x.rank) if d != dim % x.rank]
    norm = vector_norm(call, x, p, others, True)
    most = most.to(norm.dtype)
    return x * where(norm > most, most / (norm + 1e-7), 1).to(x.dtype)


@rule("logsumexp")
def _logsumexp(call: Call, x: Value, dim: Dims, keepdim: bool) -> Value:
    dims, x = dims_of(x, dim), x.to(call.dtype)
    top = call.extreme("max", x, dims).to(x.dtype)
    top = where(f.isinf(top), 0, top)
    return _shaped(f.log(call.sum(f.exp(x - top), dims).to(x.dtype)) + top, dims, keepdim)


def softmax_terms(call: Call, x: Value, dims: Sequence[int]) -> tuple[Value, Value, Value]:
    """(the largest, exp(x - largest), the sum of those)."""
    top = call.extreme("max", x, dims)
    grown = f.exp(x - top)
    return top, grown, call.sum(grown, dims).to(x.dtype)


@rule("_softmax")
def _softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    _, grown, total = softmax_terms(call, x.widened(), dims_of(x, dim))
    return grown * (1 / total)


@rule("_safe_softmax")
def _safe_softmax(call: Call, x: Value, dim: int, dtype: Any) -> Value:
    top, grown, total = softmax_terms(call, x.to(call.dtype).widened(), dims_of(x, dim))
    return where(top.eq(-math.inf), 0, grown * (1 / total))


@rule("_log_softmax")
def _log_softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    top, _, total = softmax_terms(call, x.widened(), dims_of(x, dim))
    return x.widened() - top - f.log(total)


@rule("_softmax_backward_data")
def _softmax_backward(call: Call, grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    grad, y = grad.widened(), y.widened()
    return (grad - call.sum(grad * y, dims_of(y, dim)).to(y.dtype)) * y


@rule("_log_softmax_backward_data")
def _log_softmax_backward(call: Call, grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    grad, y = grad.widened(), y.widened()
    return grad - f.exp(y) * call.sum(grad, dims_of(y, dim)).to(y.dtype)
