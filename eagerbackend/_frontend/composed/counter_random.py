"""Random draws as kernels. Each takes a key from torch's generator, and an element's numbers follow
from that key and its place in the flattened result."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.threefry import threefry
from eagerbackend._frontend.composed.own_ops import own_op
from eagerbackend._frontend.schema import Schema
from eagerbackend._frontend.tensor import Tensor

_DIGITS = {torch.float16: 11, torch.bfloat16: 8, torch.float32: 24, torch.float64: 53}
_WHOLE = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_LOW_31, _WIDEST_RANGE = 2**31 - 1, 2**40

# The draw that fills each new tensor, with its bounds or moments if they are fixed.
_FACTORIES: dict[str, tuple[Any, ...]] = {
    "rand": ("uniform", 0, 1),
    "randn": ("normal", 0, 1),
    "randint": ("random",),
}


@own_op("random_words(int[] size, Scalar key, Scalar other_key) -> (Tensor, Tensor)")
def _words(size: Sequence[int], key: int, other_key: int) -> tuple[Any, Any]:
    place = torch.arange(math.prod(size), device="cpu").view(size)
    keys = torch.tensor([key, other_key], dtype=torch.int32, device="cpu")
    return threefry(place.int(), (place >> 32).int(), *keys)


@own_op("random_uniform(int[] size, Scalar key, Scalar other_key) -> Tensor")
def _uniform_float32(size: Sequence[int], key: int, other_key: int) -> torch.Tensor:
    return _fraction(_words(size, key, other_key)[0], torch.float32)


@own_op("random_normal(int[] size, Scalar key, Scalar other_key) -> Tensor")
def _normal_float32(size: Sequence[int], key: int, other_key: int) -> torch.Tensor:
    first, second = _words(size, key, other_key)
    return _box_muller(((first & _LOW_31).float() + 0.5) * 2.0**-31, second.float() * 2.0**-32)


# The commonest draws are one op each, which the matcher records by itself.
IN_FLOAT32 = {"rand": _uniform_float32, "randn": _normal_float32}


def _fraction(bits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """From 0 to below 1, also once it is rounded to `dtype`."""
    unit = 2.0 ** -_DIGITS[dtype]
    return (bits & 2 ** _DIGITS[dtype] - 1).to(torch.promote_types(dtype, torch.float32)) * unit


def _box_muller(share: torch.Tensor, half_turns: torch.Tensor) -> torch.Tensor:
    """From -1/2 to 1/2, the sine has the same distribution as around the whole circle."""
    return (share.log() * -2).sqrt() * (half_turns * math.pi).sin()


class _Source:
    def __init__(self, size: Sequence[int], generator: Any) -> None:
        self._size, self._generator = list(size), generator

    def _key(self) -> list[int]:
        with torch_internals.native():
            halves = torch.randint(-(2**31), 2**31, (2,), generator=self._generator, device="cpu")
            return halves.tolist()

    def words(self) -> tuple[torch.Tensor, torch.Tensor]:
        words: tuple[torch.Tensor, torch.Tensor] = _words(self._size, *self._key())
        return words

    def whole(self) -> torch.Tensor:
        """Of 63 bits."""
        high, low = self.words()
        return (high & _LOW_31).long() << 32 | low.long() & 2**32 - 1

    def uniform(self, dtype: torch.dtype) -> torch.Tensor:
        return _fraction(self.whole() if dtype is torch.float64 else self.words()[0], dtype)

    def normal(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype is torch.float64:
            return _box_muller(1 - self.uniform(dtype), self.uniform(dtype) - 0.5)
        drawn: torch.Tensor = _normal_float32(self._size, *self._key())
        return drawn


def _uniform(source: _Source, x: torch.Tensor, low: float, high: float) -> torch.Tensor | None:
    most = torch.finfo(x.dtype).max if x.dtype in _DIGITS else math.nan
    if not (-most <= low <= high <= most and high - low <= most):
        return None
    if (low, high) == (0, 1):
        return source.uniform(x.dtype)
    drawn = (source.uniform(x.dtype) * (high - low) + low).to(x.dtype)
    return drawn.masked_fill(drawn == high, low)


def _normal(source: _Source, x: torch.Tensor, mean: float, std: float) -> torch.Tensor | None:
    if not (x.dtype in _DIGITS and std >= 0):
        return None
    drawn = source.normal(x.dtype)
    return drawn if (mean, std) == (0, 1) else drawn * std + mean


def _bernoulli(source: _Source, x: torch.Tensor, p: Any) -> torch.Tensor | None:
    if x.is_complex():
        return None
    if not isinstance(p, torch.Tensor):
        return (source.words()[0] & _LOW_31) <= round(p * 2**31) - 1 if 0 <= p <= 1 else None
    if not (p.dtype in _DIGITS and p.shape in (x.shape, ()) and ((p >= 0) & (p <= 1)).all()):
        return None
    return source.uniform(torch.promote_types(p.dtype, torch.float32)) < p


def _integers(source: _Source, x: torch.Tensor, *ends: int | None) -> torch.Tensor | None:
    low, high = (0, *ends)[-2:] if ends else (0, None)
    if low is None or high is None or x.dtype not in _WHOLE or not 0 < high - low <= _WIDEST_RANGE:
        return None
    fits = torch.iinfo(x.dtype).min <= low and high - 1 <= torch.iinfo(x.dtype).max
    return source.whole() % (high - low) + low if fits else None


# Each gives the values, or None for a call that is left to torch, to draw or to refuse.
_IN_PLACE: dict[str, Callable[..., torch.Tensor | None]] = {
    "uniform": _uniform,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "random": _integers,
}


def draw(schema: Schema, *args: Any, generator: Any = None, **options: Any) -> Any:
    """The op's result, or None if it is left to torch. A new one starts as a pending fill, which
    unlike an empty tensor takes no memory."""
    base, (*ends, last) = schema.base, args
    if schema.in_place and base in _IN_PLACE:
        return _draw_into(base, generator, *schema.with_defaults(args))
    if any(isinstance(x, torch.Tensor) for x in args[1:]):
        return None
    if base in _FACTORIES:
        options["dtype"] = options.get("dtype") or (torch.int64 if ends else None)
        blank = torch.zeros(last, **options)
    elif base.removesuffix("_like") in _FACTORIES:
        blank, ends = torch.zeros_like(args[0], **options), list(args[1:])
    elif base == "bernoulli":
        blank = torch.zeros_like(args[0], memory_format=torch.contiguous_format)
        return blank.bernoulli_(last.detach() if last is args[0] else last, generator=generator)
    else:
        return None
    kind, *fixed = _FACTORIES[base.removesuffix("_like")]
    return _draw_into(kind, generator, blank, *fixed, *ends)


def _draw_into(base: str, generator: Any, x: torch.Tensor, *args: Any) -> torch.Tensor | None:
    if type(x) is not Tensor or not x.numel() or 0 in x.stride():
        return None
    values = _IN_PLACE[base](_Source(x.shape, generator), x, *args)
    return None if values is None else x.copy_(values)
