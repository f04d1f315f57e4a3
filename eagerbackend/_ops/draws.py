"""The package's own random ops. `_frontend/composed/counter_random.py` says what they compute."""

from eagerbackend._core.dtypes import widened
from eagerbackend._ir.step import contiguous_strides
from eagerbackend._ir.value import Value, apply
from eagerbackend._ops.formulas import remainder
from eagerbackend._ops.rule import Call, rule

_DIGITS = {"f16": 11, "bf16": 8, "f32": 24}


def _words(call: Call, x: Value, *keys: Value) -> tuple[Value, ...]:
    call.takes_any_scalars = True  # a key need not fit the result's dtype
    place = call.positions(x.shape, contiguous_strides(x.shape))
    high = apply("shr", place, 32) if place.dtype == "i64" else place.like(0)
    operands = [value.to("i32") for value in (place, high, *keys)]
    return tuple(apply(f"threefry_{word}", *operands) for word in (0, 1))


def _share(word: Value) -> Value:
    return ((word & 2**31 - 1).to("f32") + 0.5) * 2.0**-31


@rule("random_bits")
def _bits(call: Call, x: Value, *keys: Value) -> Value:
    high, low = (word.to("i64") for word in _words(call, x, *keys))
    return apply("shl", high, 32) | low & 2**32 - 1


@rule("random_integers")
def _integers(
    call: Call, x: Value, key: Value, other_key: Value, low: Value, count: Value
) -> Value:
    return remainder(_bits(call, x, key, other_key), count.to("i64")) + low.to("i64")


@rule("random_uniform")
def _uniform(call: Call, x: Value, *keys: Value) -> Value:
    count = 2 ** _DIGITS[x.dtype]
    return (_words(call, x, *keys)[0] & count - 1).to("f32") * (1 / count)


@rule("random_normal")
def _normal(call: Call, x: Value, *keys: Value) -> Value:
    first, second = _words(call, x, *keys)
    radius = apply("sqrt", apply("log", _share(first)) * -2.0)
    return radius * apply("central_sin_pi", second.to("f32") * 2.0**-32)


@rule("random_bernoulli")
def _bernoulli(call: Call, x: Value, key: Value, other_key: Value, p: Value) -> Value:
    return _share(_words(call, x, key, other_key)[0]) <= p.to("f32")


@rule("random_dropout")
def _dropout(
    call: Call, x: Value, key: Value, other_key: Value, kept: Value, scale: Value
) -> tuple[Value, Value]:
    mask, work = call.result(1, x.shape), widened(x.dtype)
    call.write(mask, _bernoulli(call, x, key, other_key, kept))  # so that it is drawn once
    return x.to(work) * mask.to(work) * scale.to(work), mask
