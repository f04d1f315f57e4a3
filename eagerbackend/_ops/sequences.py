"""Evenly spaced numbers, rounded as torch's CPU kernels round them."""

import functools
from typing import Any

import numpy as np

from eagerbackend._core.dtypes import FLOATS, HALVES
from eagerbackend._ir.value import Number, Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.rule import Call, require, rule

_LANES = 8  # of torch's vectors of float32, of which its loop takes two at a time
_sequence = functools.partial(
    rule, exact_probe=True, constants=dict.fromkeys(("start", "end", "step"))
)


def _work_dtype(call: Call, count: int) -> str:
    """A GPU may lack float64."""
    is_narrow = call.dtype in ("f32", *HALVES) and count <= 1 << 24
    return "f32" if call.target.is_gpu and is_narrow else "f64"


def _line(call: Call, start: float | Value, step: float, places: Value) -> Value:
    """``start + step * places``, as good as rounded once from float64."""
    work = places.dtype

    def head_and_rest(x: float | Value) -> tuple[Value, Value]:
        if isinstance(x, Value):
            return x.to(work), places.like(0)
        return call.number(x, work), call.number(x - float(np.float32(x)), work)

    if work == "f64":
        origin = start.to(work) if isinstance(start, Value) else call.number(start, work)
        return f.fma(call.number(step, work), places, origin)
    (origin, origin_rest), (slope, slope_rest) = head_and_rest(start), head_and_rest(step)
    product, product_error = f.product_and_error(slope, places)
    total, error = f.sum_and_error(origin, product)
    return total + (error + product_error + (slope_rest * places + origin_rest))


def _fractions(call: Call, start: float, step: float) -> Value:
    """Torch rounds the first number of each vector, and goes on from that."""
    (count,), places = call.shapes[0], call.coordinate(call.shapes[0], 0)
    work = _work_dtype(call, count)
    if call.dtype != "f32":
        return _line(call, start, step, places.to(work))
    is_in_vector = places < call.number(count - count % (2 * _LANES), places.dtype)
    lanes = where(is_in_vector, places & _LANES - 1, 0)
    first = _line(call, start, step, (places - lanes).to(work)).to("f32")
    return _line(call, first, step, lanes.to(work))


@_sequence("arange")
def _arange(call: Call, *bounds: Number, **_: Any) -> Value:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    work = call.accumulator(call.dtype) if call.dtype in FLOATS else "i64"
    whole, reach = start % 1 == step % 1 == 0, abs(start) + abs(end)
    require(work != "i64" or whole, "its bounds are fractions")
    if not whole:
        require(work == "f64" or reach < 1e38, "a scalar is outside the range of its dtype")
        return _fractions(call, float(start), float(step))
    if work == "f32" and reach < 2**62:  # torch rounds only the results
        work = "i32" if reach < 2**31 else "i64"
    start, step = (int(x) if type(x) is float and work not in FLOATS else x for x in (start, step))
    count = call.coordinate(call.shapes[0], 0).to(work)
    return count * call.number(step, work) + call.number(start, work)


@_sequence("linspace.default linspace.out")
def _linspace(call: Call, start: float, end: float, steps: int, **_: Any) -> Value:
    """The first half goes up from `start`, and the second down from `end`."""
    places, gaps = call.coordinate([steps], 0), max(steps - 1, 1)
    is_early = places < call.number(max(steps // 2, 1), places.dtype)
    places = where(is_early, places, places - call.number(gaps, places.dtype))
    if call.dtype in HALVES:  # each operation rounds
        first, last, count = (call.number(float(x), call.dtype) for x in (start, end, gaps))
        return where(is_early, first, last) + (last - first) / count * places.to(call.dtype)
    require(abs(start) + abs(end) < 1e38, "a scalar is outside the range of its dtype")
    real = np.float32 if call.dtype == "f32" else np.float64
    ends = [real(x if call.dtype in FLOATS else int(x)) for x in (start, end)]
    work = _work_dtype(call, steps)
    origin = where(is_early, *(call.number(float(x), work) for x in ends))
    return _line(call, origin, float((ends[1] - ends[0]) / real(gaps)), places.to(work))
