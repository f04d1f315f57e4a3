"""The calls that are tried for one entry of the operator database, in one dtype."""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map_only

ENTRIES = {op.full_name: op for op in op_db}
# Torch searches the stack for its own kind of test, at length, whenever samples are asked for.
common_utils.extract_test_fn = core.extract_test_fn = lambda: None


def _set_seed(seed=None):
    """`torch.manual_seed` formats a stack trace for each absent accelerator, at every sample."""
    seed = common_utils.SEED if seed is None else seed
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)


common_utils.set_rng_seed = _set_seed


def dtypes_of(op):
    return sorted(op.supported_dtypes("cpu"), key=str)


def is_ufunc(op):
    excluded = "jiterator" in op.name or "rrelu" in op.name
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo) and not excluded


@dataclass
class Trial:
    """`run(*operands)` is called once on plain tensors and once on backend tensors."""

    kind: str
    run: Callable
    operands: tuple
    label: str = ""  # for a module or an optimizer


def seeded(make):
    torch.default_generator.manual_seed(0)
    return list(make())


def _operands(sample):
    return sample.input, sample.args, sample.kwargs


def _plain_call(function):
    return lambda x, args, kwargs: function(x, *args, **kwargs)


def float_tensors(tree):
    tensors = (t for t in tree_leaves(tree) if isinstance(t, torch.Tensor))
    return [t for t in tensors if t.is_floating_point() or t.is_complex()]


def spread(items, count):
    return items[:: max(len(items) // count, 1)][:count]


def _with_gradients(op, process):
    def run(x, args, kwargs):
        leaves = [t for t in float_tensors((x, args, kwargs)) if t.requires_grad]
        outputs = [t for t in float_tensors(process(op(x, *args, **kwargs))) if t.requires_grad]
        outputs = [t for t in outputs if t.layout is torch.strided]
        if not outputs:
            return []
        seeds = [gradient_seed(t.shape, t.dtype) for t in outputs]
        return torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)

    return run


def gradient_seed(shape, dtype):
    values = [(7 * i % 11 - 4) / 8 for i in range(11)]
    count = math.prod(shape)
    return torch.tensor((values * (count // 11 + 1))[:count], dtype=dtype).view(shape)


def _in_place(op, x, args, kwargs):
    return op.inplace_variant(x, *args, **kwargs), x


def _with_out(op, x, args, kwargs, out):
    return op(x, *args, **kwargs, out=out), out


def _outs_for(op, sample):
    """An empty `out`, and a strided one of the right shape."""
    try:
        result = op(sample.input, *sample.args, **sample.kwargs)
    except Exception:
        return []
    result = tuple(result) if isinstance(result, tuple) else result
    tensors = tree_leaves(result)
    if not all(isinstance(t, torch.Tensor) and t.layout is torch.strided for t in tensors):
        return []
    empty = tree_map_only(torch.Tensor, lambda t: t.new_empty(0), result)
    strided = tree_map_only(torch.Tensor, lambda t: t.new_zeros(*t.shape, 2)[..., 1], result)
    return [empty, strided]


def extremal_values(dtype):
    if dtype is torch.bool:
        return [False, True]
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        values = [0, 1, 2, 7, -1, -3, 100, info.max, info.max - 1, info.min, info.min + 1]
        return [v for v in values if v >= info.min]
    info = torch.finfo(dtype)
    sizes = [
        0.0,
        info.tiny / 4,
        1e-4,
        0.5,
        1.0,
        2.5,
        3.0,
        20.0,
        87.0,
        501.0,
        3e4,
        info.max,
        math.inf,
    ]
    return [sign * size for size in sizes for sign in (1, -1)] + [math.nan]


def _extremal_operands(op, dtype, samples):
    """Every pair of extremal values, in lengths that reach both a vector loop and its tail."""
    usual = torch.float16, torch.bfloat16, torch.float32, torch.float64
    if dtype not in (
        *usual,
        torch.bool,
        torch.uint8,
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
    ):
        return
    values = torch.tensor(extremal_values(dtype), dtype=dtype)
    divides = op.name in ("div", "floor_divide", "fmod", "remainder", "__rmod__", "gcd", "lcm")
    if divides and dtype in (torch.int32, torch.int64):  # native torch dies of minimum / -1
        values = values[values != torch.iinfo(dtype).min]
    if isinstance(op, UnaryUfuncInfo):
        x = values.repeat(3)
        yield x, (), op.sample_kwargs("cpu", dtype, x)[0]
    elif isinstance(op, BinaryUfuncInfo):
        a, b = torch.cartesian_prod(values, values).t().contiguous()
        yield a, (b,), op.sample_kwargs("cpu", dtype, a)[0]
    elif isinstance(op, ReductionOpInfo) and dtype.is_floating_point:
        for sample in spread([s for s in samples if s.input.numel() > 3], 3):
            for special in (math.nan, math.inf, -math.inf):
                x = sample.input.contiguous().clone()
                x.view(-1)[2] = special
                yield x, sample.args, sample.kwargs


def _is_dense(sample):
    tensors = [t for t in tree_leaves(_operands(sample)) if isinstance(t, torch.Tensor)]
    return all(t.layout is torch.strided for t in tensors)


def trials(op, dtype):
    samples = seeded(lambda: op.sample_inputs("cpu", dtype))
    for sample in samples:
        yield Trial("forward", _plain_call(op), _operands(sample))
    for sample in spread([s for s in samples if _is_dense(s)], 4):
        yield Trial("non-contiguous", _plain_call(op), _operands(sample.noncontiguous()))
    for operands in _extremal_operands(op, dtype, samples):
        yield Trial("extremal", _plain_call(op), operands)
    if op.inplace_variant is not None:
        for sample in spread(samples, 4):
            yield Trial("in-place", functools.partial(_in_place, op), _operands(sample))
    if op.supports_out:
        for sample in spread(samples[len(samples) // 2 :], 2):
            for out in _outs_for(op, sample):
                yield Trial("out", functools.partial(_with_out, op), (*_operands(sample), out))
    if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu"):
        for sample in seeded(lambda: op.sample_inputs("cpu", dtype, requires_grad=True)):
            run = _with_gradients(op, sample.output_process_fn_grad)
            yield Trial("backward", run, _operands(sample))
    if op.error_inputs_func is not None and dtype is _error_dtype(op):
        for case in seeded(lambda: op.error_inputs("cpu")):
            yield Trial("error", _plain_call(op), _operands(case.sample_input))


def _error_dtype(op):
    return torch.float32 if torch.float32 in dtypes_of(op) else dtypes_of(op)[0]
