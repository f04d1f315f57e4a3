"""One call for each compiled elementwise op: a function of tensors, and the dtypes it takes."""

import functools
import inspect
from typing import NamedTuple

import torch
import torch.nn.functional as F

aten = torch.ops.aten

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64, torch.int8, torch.int16, torch.uint8)
REALS = FLOATS + INTEGERS
BITS = (*INTEGERS, torch.bool)
ALL = (*REALS, torch.bool)


class Case(NamedTuple):
    function: object
    arity: int
    dtypes: tuple


def _named(arity, dtypes, names, namespace=torch):
    return {name: Case(getattr(namespace, name), arity, dtypes) for name in names.split()}


def _written(dtypes, **functions):
    arity = {name: len(inspect.signature(f).parameters) for name, f in functions.items()}
    return {name: Case(f, arity[name], dtypes) for name, f in functions.items()}


def _nonzero(x):
    return x if x.is_floating_point() else x | 1


CASES = {
    **_named(1, ALL, "sign sgn isnan isinf isposinf isneginf signbit logical_not nan_to_num clone"),
    **_named(1, REALS, "neg abs floor ceil trunc round relu"),
    **_named(1, (*FLOATS, torch.int32), "sqrt rsqrt reciprocal exp sin sigmoid"),
    **_named(1, FLOATS, "exp2 expm1 log log1p log2 log10 cos tan asin acos atan sinh cosh tanh"),
    **_named(1, FLOATS, "asinh acosh atanh erf erfc frac sinc deg2rad rad2deg angle logit"),
    **_named(1, FLOATS, "silu gelu mish elu celu selu softplus hardsigmoid hardswish hardtanh", F),
    **_named(1, FLOATS, "leaky_relu hardshrink softshrink logsigmoid", F),
    **_named(1, FLOATS, "entr", torch.special),
    **_named(1, BITS, "bitwise_not"),
    **_named(2, ALL, "add mul div eq ne lt le gt ge maximum minimum fmax fmin heaviside"),
    **_named(2, ALL, "logical_and logical_or logical_xor clamp_min clamp_max"),
    **_named(2, REALS, "sub rsub pow"),
    **_named(2, FLOATS, "atan2 hypot copysign nextafter logaddexp logaddexp2 xlogy"),
    **_named(2, FLOATS, "xlog1py", torch.special),
    **_named(2, BITS, "bitwise_and bitwise_or bitwise_xor"),
    **_named(2, INTEGERS, "gcd lcm bitwise_left_shift bitwise_right_shift"),
    **_named(2, FLOATS, "sigmoid_backward tanh_backward silu_backward gelu_backward", aten),
    **_named(2, FLOATS, "mish_backward hardsigmoid_backward hardswish_backward", aten),
    **_named(2, FLOATS, "logit_backward _prelu_kernel", aten),
    **_named(3, REALS, "addcmul clamp"),
    **_named(3, FLOATS, "addcdiv lerp _prelu_kernel_backward", aten),
    **_written(
        ALL,
        where=lambda a, b: torch.where(a > b, a, b),
        masked_fill=lambda a, b: a.masked_fill(b > a, 1),
        fill=lambda a: a.clone().fill_(1),
        zero=lambda a: a.clone().zero_(),
        full_like=lambda a: torch.full_like(a, 1),
        new_ones=lambda a: a.new_ones(a.shape),
    ),
    **_written(
        REALS,
        add_number=lambda a: a + 3,
        add_fraction=lambda a: a + 0.1,
        number_minus=lambda a: 0.1 - a,
        times_fraction=lambda a: a * 0.1,
        over_fraction=lambda a: a / 0.3,
        add_alpha=lambda a, b: a.add(b, alpha=3),
        sub_alpha=lambda a, b: a.sub(b, alpha=3),
        above_fraction=lambda a: a > 0.1,
        clamp_numbers=lambda a: a.clamp(0.1, 2.3),
        floor_divide=lambda a, b: a // _nonzero(b),
        floor_divide_number=lambda a: a // 3,
        trunc_divide=lambda a, b: a.div(_nonzero(b), rounding_mode="trunc"),
        remainder=lambda a, b: a % _nonzero(b),
        remainder_number=lambda a: a % 3,
        fmod=lambda a, b: a.fmod(_nonzero(b)),
        square=lambda a: a**2,
        cube=lambda a: a**3,
        fifth_power=lambda a: a**5,
        power_of_two=lambda a: 2**a,
        threshold=lambda a: F.threshold(a, 1, 5),
        threshold_backward=lambda g, a: aten.threshold_backward(g, a, 1),
    ),
    **_written(
        FLOATS,
        root=lambda a: a**0.5,
        inverse_root=lambda a: a**-0.5,
        inverse_square=lambda a: a**-2,
        fractional_power=lambda a: a**1.7,
        round_decimals=lambda a: a.round(decimals=1),
        logit_clamped=lambda a: a.logit(0.1),
        lerp_number=lambda a, b: a.lerp(b, 0.3),
        addcmul_value=lambda a, b, c: a.addcmul(b, c, value=0.3),
        addcdiv_value=lambda a, b, c: a.addcdiv(b, c, value=0.3),
        gelu_tanh=lambda a: F.gelu(a, approximate="tanh"),
        gelu_tanh_backward=lambda g, a: aten.gelu_backward(g, a, approximate="tanh"),
        elu_backward=lambda g, a: aten.elu_backward(g, 1.1, 1.2, 0.7, False, a),
        elu_result_backward=lambda g, a: aten.elu_backward(g, 1.1, 1.2, 0.7, True, a),
        leaky_relu_backward=lambda g, a: aten.leaky_relu_backward(g, a, 0.2, False),
        softplus_backward=lambda g, a: aten.softplus_backward(g, a, 2, 20),
        hardtanh_backward=lambda g, a: aten.hardtanh_backward(g, a, -0.3, 1.1),
        hardshrink_backward=lambda g, a: aten.hardshrink_backward(g, a, 0.3),
        softshrink_backward=lambda g, a: aten.softshrink_backward(g, a, 0.3),
        log_sigmoid_backward=lambda g, a: aten.log_sigmoid_backward(g, a, (-a.abs()).exp()),
        dropout_backward=lambda g, a: aten.native_dropout_backward(g, a > 0, 1.1),
        mse_loss=lambda a, b: F.mse_loss(a, b, reduction="none"),
        mse_loss_backward=lambda g, a, b: aten.mse_loss_backward(g, a, b, 0),
        smooth_l1_loss=lambda a, b: F.smooth_l1_loss(a, b, reduction="none", beta=0.7),
        smooth_l1_loss_backward=lambda g, a, b: aten.smooth_l1_loss_backward(g, a, b, 0, 0.7),
        huber_loss=lambda a, b: F.huber_loss(a, b, reduction="none", delta=0.7),
        huber_loss_backward=lambda g, a, b: aten.huber_loss_backward(g, a, b, 0, 0.7),
        soft_margin_loss=lambda a, b: F.soft_margin_loss(a, b, reduction="none"),
        soft_margin_loss_backward=lambda g, a, b: aten.soft_margin_loss_backward(g, a, b, 0),
    ),
    **{
        f"to_{str(dtype).removeprefix('torch.')}": Case(
            functools.partial(torch.Tensor.to, dtype=dtype, copy=True), 1, ALL
        )
        for dtype in ALL
    },
}


def ordinary_operands(case, dtype, count=1031):
    generator = torch.Generator().manual_seed(0)
    spread = 3 if dtype.is_floating_point else 20
    draws = [torch.randn(count, generator=generator) * spread for _ in range(case.arity)]
    if dtype is torch.bool:
        return [draw > 0 for draw in draws]
    return [(draw if dtype.is_floating_point else draw.long()).to(dtype) for draw in draws]
