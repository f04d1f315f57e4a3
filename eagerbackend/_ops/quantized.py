"""Torch's products with quantized weights.

A rule writes its weight out as floats. The planner then has the product decode it instead.
"""

import math
from typing import Any

from eagerbackend._core.quantization import (
    DYNAMIC_LEVELS,
    LEAST_DYNAMIC_SCALE,
    ROUNDS_BEFORE_ZERO,
    nibble_block,
)
from eagerbackend._core.target import Target
from eagerbackend._ir.step import contiguous_strides
from eagerbackend._ir.value import Value, apply, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops.matmul import byte_matmul, matmul, transposed
from eagerbackend._ops.rule import Call, gpu_rule, require, rule

_ROWS_FOR_NIBBLES = 96  # torch's kernel reads them as they lie too, and is faster for fewer


def _has_tiles(target: Target, *_: Any) -> bool:
    return target.has_tiles


@gpu_rule("_weight_int8pack_mm", beats_native=_has_tiles, exact_probe=True)
def _with_byte_weights(call: Call, x: Value, weight: Value, scales: Value) -> Value:
    _require_contiguous(scales)
    product = matmul(call, x, transposed(call.materialize(weight.to(x.dtype))))
    return product * scales.to(product.dtype)


def _nibbles_beat_native(target: Target, x: Any, weight: Any, *_: Any) -> bool:
    block = nibble_block()
    if not (block and _has_tiles(target) and len(x.shape) == len(weight.shape) == 2):
        return False
    return bool(x.shape[0] >= _ROWS_FOR_NIBBLES and weight.shape[0] % block == 0)


@gpu_rule("_weight_int4pack_mm_for_cpu", beats_native=_nibbles_beat_native, exact_probe=True)
def _with_nibble_weights(call: Call, x: Value, packed: Value, group: int, affine: Value) -> Value:
    """The columns lie in blocks, each with a row of bytes for each depth. In a whole block the low
    nibbles are its first half. In what is left over they are the even columns."""
    block, depth, columns = nibble_block(), x.shape[1], packed.shape[0]
    require(block, "there is no kernel for the order in which torch packs nibbles here")
    fits = 2 * packed.shape[1] == depth and affine.shape == (depth // group, columns, 2)
    require(fits and depth % group == 0, "its operands do not fit together")
    _require_contiguous(affine)
    whole, result = columns // block * block, call.result(0, call.shapes[0])
    for start, width, count in (0, block, columns // block), (whole, columns - whole, 1):
        if not width or not count:
            continue
        # By group, depth in it, block, nibble and byte.
        shape = depth // group, group, count, 2, width // 2
        strides = group * width // 2, width // 2, depth * width // 2, 0, 1
        steps = width, *((width // 2, 1) if width == block else (1, 2))
        pairs = _flat(packed).windows(0, start * depth // 2, shape, strides).to("i32")
        nibbles = apply("shr", pairs, call.coordinate(shape, 3).to("i32") * 4) & 15
        own = affine.windows(1, start, shape[2:], steps).unsqueeze(1).widened()
        scale, zero = (own.narrow(5, i, 1).squeeze([5]) for i in (0, 1))
        weight = call.temporary("f32", (depth, count * width))
        places = weight.windows(1, 0, shape[2:], steps).unflatten(0, shape[:2])
        call.write(places, f.fma((nibbles - 8).to("f32"), scale, zero))
        call.write(result.narrow(1, start, count * width), matmul(call, x, weight))
    return result


def _require_contiguous(x: Value) -> None:
    """Torch's kernel would not notice, and would read other elements."""
    strides = zip(x.shape, x.attr.strides, contiguous_strides(x.shape), strict=True)
    require(all(n == 1 or a == b for n, a, b in strides), "there is no kernel for scales with gaps")


def _flat(x: Value) -> Value:
    """For a contiguous tensor."""
    return x.viewed([math.prod(x.shape)], lambda access: access._replace(strides=(1,)))


@rule("dynamic_linear")
def _dynamic_linear(
    call: Call, x: Value, weight: Value, scales: Value, sums: Value, zeros: Value | None
) -> Value:
    """`sums` are those of the weight's rows, less their zero points, which are `zeros`."""
    *outer, depth = x.shape
    scale, zero = _scale_and_zero(call, x)
    levels = call.temporary("u8", (math.prod(outer), depth))
    if ROUNDS_BEFORE_ZERO:
        nearest = apply("round", x * (1 / scale)) + zero.to("f32")
    else:
        nearest = apply("round", f.fma(x, 1 / scale, zero.to("f32")))
    call.write(levels.unflatten(0, outer), where(nearest > 0, nearest, 0).to("i32"))
    total = byte_matmul(call, levels, transposed(weight)) - zero * sums
    if zeros is not None:
        total = total - zeros * call.sum(levels.promoted(), [1])
    return (total.to("f32") * (scale * scales)).unflatten(0, outer)


def _scale_and_zero(call: Call, x: Value) -> tuple[Value, Value]:
    """As FBGEMM chooses them: in float64, for a range that holds zero."""
    extremes = call.reduce_together("max", [-x, x], range(x.rank))
    below, above = (where(one < 0, 0, one).permute() for one in extremes)
    exact = (above.to("f64") + below.to("f64")) / DYNAMIC_LEVELS
    exact = where(f.isinf(1 / exact.to("f32")), 0.1, exact)
    least = exact.to("f32").like(LEAST_DYNAMIC_SCALE)
    is_small = exact < least.to("f64")
    stretched = where(above.eq(0), least * DYNAMIC_LEVELS, below * (least / exact.to("f32")))
    scale = where(is_small, least.to("f64"), exact)
    zero = apply("round", where(is_small, stretched, below).to("f64") / scale).to("f32")
    return call.materialize(scale.to("f32")), call.materialize(zero.to("i32"))
