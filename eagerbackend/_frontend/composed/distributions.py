"""Torch's random ops, computed from those of `counter_random`.

Each function gives None for a call that it leaves to torch, to draw or to refuse.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._frontend.composed import counter_random
from eagerbackend._frontend.composed.counter_random import DIGITS
from eagerbackend._frontend.schema import Schema
from eagerbackend._frontend.tensor import Tensor

Keys = Callable[[], tuple[int, int]]  # gives a new key at each call
Drawn = torch.Tensor | None

_WHOLE = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_MOST_CATEGORIES = 2**24  # torch's limit
_UNUSED_GENERATOR = torch.Generator()


def _blank(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A pending fill, which unlike an empty tensor takes no memory."""
    return torch.zeros_like(x, dtype=dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def _bits(keys: Keys, like: torch.Tensor) -> Any:
    return counter_random.bits_(_blank(like, torch.int64), *keys())


def _unit_uniform(keys: Keys, like: torch.Tensor, dtype: torch.dtype) -> Any:
    """From 0 to below 1, in float32 or float64."""
    if dtype is torch.float64:
        return (_bits(keys, like) & 2**53 - 1).double() * 2.0**-53
    return counter_random.uniform_(_blank(like, dtype), *keys())


def _open_uniform(keys: Keys, like: torch.Tensor, dtype: torch.dtype) -> Any:
    """Neither 0 nor 1, and finer near 0, where it decides the tail of a distribution."""
    share = ((_bits(keys, like) & 2**62 - 1).to(dtype) + 0.5) * 2.0**-62
    return share.clamp_max(1 - 2.0 ** -DIGITS[dtype])


def _unit_normal(keys: Keys, like: torch.Tensor) -> Any:
    if like.dtype is not torch.float64:
        return counter_random.normal_(_blank(like, torch.float32), *keys())
    share, turn = (_unit_uniform(keys, like, torch.float64) for _ in range(2))
    return counter_random.box_muller(1 - share, turn - 0.5)


def _unit_exponential(keys: Keys, like: torch.Tensor) -> Any:
    return -torch.log1p(-_open_uniform(keys, like, _wide(like.dtype)))


def _uniform_(keys: Keys, x: torch.Tensor, low: float = 0, high: float = 1) -> Drawn:
    if x.is_complex():
        _uniform_(keys, torch.view_as_real(x), low, high)
        return x
    if (low, high) == (0, 1) and DIGITS.get(x.dtype, math.inf) <= 24:
        return counter_random.uniform_(x, *keys())
    drawn = (_unit_uniform(keys, x, _wide(x.dtype)) * (high - low) + low).to(x.dtype)
    return x.copy_(drawn.masked_fill(drawn == high, low))  # rounding may reach it


def _normal_(keys: Keys, x: torch.Tensor, mean: float = 0, std: float = 1) -> Drawn:
    if x.is_complex():
        _normal_(keys, torch.view_as_real(x), mean, std / math.sqrt(2))
        return x
    if (mean, std) == (0, 1) and DIGITS.get(x.dtype, math.inf) <= 24:
        return counter_random.normal_(x, *keys())
    return x.copy_(_unit_normal(keys, x) * std + mean)


def _bernoulli_(keys: Keys, x: torch.Tensor, p: Any = 0.5) -> Drawn:
    if not isinstance(p, torch.Tensor):
        return counter_random.bernoulli_(x, *keys(), p)
    if not (p.is_floating_point() and ((p >= 0) & (p <= 1)).all()):
        return None
    return x.copy_(_unit_uniform(keys, x, _wide(p.dtype)) < p.expand(x.shape))


def _whole_numbers(dtype: torch.dtype) -> range:
    """Those that it holds with no gap."""
    if dtype in _WHOLE:
        return range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
    if dtype in DIGITS:
        return range(-(2 ** DIGITS[dtype]), 2 ** DIGITS[dtype] + 1)
    return range(2 if dtype is torch.bool else 0)


def _random_(keys: Keys, x: torch.Tensor, *ends: Any) -> Drawn:
    held = _whole_numbers(x.dtype)
    low, high = (0, *ends)[-2:] if ends else (0, None)
    high = held.stop if high is None else high
    if low not in held or high - 1 not in held:
        return None
    if (count := high - low) < 2**63:
        return counter_random.integers_(x, *keys(), low, count)
    bits = _bits(keys, x)
    # No int64 holds that count. Taking it away once, with a wrap, gives the remainder.
    is_inside = (bits >= low) & (bits <= high - 1)
    return x.copy_(torch.where(is_inside, bits, bits - (count - 2**64)))


def _exponential_(keys: Keys, x: torch.Tensor, rate: float = 1) -> Drawn:
    """Never rounded to 0, since `gumbel_softmax` takes its logarithm."""
    least = torch.finfo(x.dtype).tiny * torch.finfo(x.dtype).eps if rate < math.inf else 0
    return x.copy_((_unit_exponential(keys, x) / rate).clamp_min(least))


def _cauchy_(keys: Keys, x: torch.Tensor, median: float = 0, sigma: float = 1) -> Drawn:
    angle = (_open_uniform(keys, x, _wide(x.dtype)) - 0.5) * math.pi
    return x.copy_(angle.tan() * sigma + median)


def _log_normal_(keys: Keys, x: torch.Tensor, mean: float = 1, std: float = 2) -> Drawn:
    return x.copy_((_unit_normal(keys, x) * std + mean).exp())


def _geometric_(keys: Keys, x: torch.Tensor, p: float) -> Drawn:
    return x.copy_((_open_uniform(keys, x, _wide(x.dtype)).log() / math.log1p(-p)).ceil())


_FILLS: dict[str, Callable[..., Drawn]] = {
    "uniform": _uniform_,
    "normal": _normal_,
    "bernoulli": _bernoulli_,
    "random": _random_,
    "exponential": _exponential_,
    "cauchy": _cauchy_,
    "log_normal": _log_normal_,
    "geometric": _geometric_,
}


def _fill(kind: str, keys: Keys, x: torch.Tensor, *args: Any) -> Drawn:
    if type(x) is not Tensor or x.is_conj() or x.is_neg():
        return None
    numbers = [] if any(isinstance(arg, torch.Tensor) for arg in args) else args
    with torch_internals.native():  # torch judges the dtype and the numbers
        sample = torch.empty(min(x.numel(), 1), dtype=x.dtype, device="cpu")
        getattr(sample, f"{kind}_")(*numbers, generator=_UNUSED_GENERATOR)
    return _FILLS[kind](keys, x, *args) if x.numel() else x


def _bernoulli(keys: Keys, x: torch.Tensor, p: Any = None, *, out: Drawn = None) -> Drawn:
    """Without `p`, `x` holds the probabilities."""
    dtype = x.dtype if out is None else out.dtype
    blank = torch.zeros_like(x, dtype=dtype, memory_format=torch.contiguous_format)
    return _fill("bernoulli", keys, blank, x if p is None else p)


def _normal(keys: Keys, mean: Any, std: Any = 1.0, *, out: Drawn = None) -> Drawn:
    given = [x for x in (mean, std) if isinstance(x, torch.Tensor)]
    if std is given[-1] and std.is_complex():
        return None
    if not ((std >= 0).all() if std is given[-1] else std >= 0):
        return None
    shape, place = torch.broadcast_tensors(*given)[0].shape, max(given, key=torch.Tensor.dim).device
    drawn = _fill("normal", keys, (given[0] if out is None else out).new_zeros(shape, device=place))
    return None if drawn is None else drawn.mul_(std).add_(mean)


def _multinomial(
    keys: Keys, x: torch.Tensor, count: int, replacement: bool = False, *, out: Drawn = None
) -> Drawn:
    if x.dim() not in (1, 2) or x.dtype not in DIGITS or not 0 < x.size(-1) <= _MOST_CATEGORIES:
        return None
    if not 0 < count <= (math.inf if replacement else x.size(-1)):
        return None
    if out is not None and out.dtype is not torch.int64:
        return None
    least, most = x.aminmax(dim=-1, keepdim=True)
    if not ((least >= 0) & (most > 0) & (most < math.inf)).all():
        return None
    weights = (x.to(_wide(x.dtype)) / most).contiguous()  # so that nothing below overflows
    if replacement and count > 1:
        totals = weights.cumsum(-1)
        shares = _unit_uniform(keys, x.new_zeros(*x.shape[:-1], count), totals.dtype)
        return torch.searchsorted(totals, shares * totals[..., -1:], right=True)
    # Of exponential waits with these rates, each is the shortest in proportion to its rate.
    speeds = weights / _unit_exponential(keys, weights)
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


def _randperm(keys: Keys, count: int, *, out: torch.Tensor) -> Drawn:
    if count < 0 or out.dtype is torch.bool or count - 1 not in _whole_numbers(out.dtype):
        return None
    return _bits(keys, out.new_zeros(count)).argsort(stable=True)


def _native_dropout(keys: Keys, x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False or not x.numel():
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if x.dtype not in DIGITS or not 0 <= p <= 1:
        return None
    return counter_random.dropout(x, *keys(), 1.0 - p, 1 / (1 - p) if p < 1 else 0.0)


def _rrelu(
    keys: Keys, x: torch.Tensor, noise: torch.Tensor, low: float = 1 / 8, high: float = 1 / 3,
    training: bool = False, *, out: Drawn = None,
) -> Drawn:  # fmt: skip
    if x.dtype not in DIGITS or noise.shape != x.shape or low > high:
        return None
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2).contiguous()
    slopes = _fill("uniform", keys, torch.zeros_like(x), low, high)
    if slopes is None:
        return None
    return (x * noise.copy_(torch.where(x <= 0, slopes, 1))).contiguous()


# Each gives a new tensor. One that is told of an `out` only looks at its dtype and device.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "bernoulli": _bernoulli,
    "normal": _normal,
    "multinomial": _multinomial,
    "randperm": _randperm,
    "native_dropout": _native_dropout,
    "rrelu_with_noise": _rrelu,
}
_FACTORIES = {"rand": "uniform", "randn": "normal", "randint": "random"}


def _from_factory(base: str, keys: Keys, *args: Any, **options: Any) -> Drawn:
    if any(isinstance(x, torch.Tensor) for x in args[1:]):
        return None
    if base in _FACTORIES:
        *ends, size = args
        options["dtype"] = options.get("dtype") or (torch.int64 if ends else None)
        blank = torch.zeros(size, **options)
    else:
        like, *ends = args
        blank = torch.zeros_like(like, **options)
    return _fill(_FACTORIES[base.removesuffix("_like")], keys, blank, *ends)


def draw(schema: Schema, keys: Keys, *args: Any, **options: Any) -> Any:
    """The result of a call, which is given without its generator."""
    base = schema.base
    if schema.in_place and base in _FILLS:
        return _fill(base, keys, *args)
    if base.removesuffix("_like") in _FACTORIES and not schema.outs:
        return _from_factory(base, keys, *args, **options)
    is_composite = torch_internals.composite_kernel(schema.op, implicit=False) is not None
    if base not in _FUNCTIONS or (is_composite and (base != "bernoulli" or schema.outs)):
        return None
    target = args[0] if schema.in_place else options.get("out")
    if target is not None and type(target) is not Tensor:
        return None
    result = _FUNCTIONS[base](keys, *args, **options)
    if result is None or target is None:
        return result
    return (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
