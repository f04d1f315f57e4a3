"""The ops that all draws in kernels are made of. An element's number follows from a key of two
words and from its place in the flattened tensor. These are their forms for plain tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from eagerbackend._core.threefry import threefry
from eagerbackend._frontend.composed.own_ops import own_op
from eagerbackend._frontend.composed.widening import widened

DIGITS = {torch.float16: 11, torch.bfloat16: 8, torch.float32: 24, torch.float64: 53}
_KEY = "Scalar key, Scalar other_key"


def _words(x: Tensor, *key: int) -> tuple[Any, Any]:
    place = torch.arange(x.numel(), device="cpu").view(x.shape)
    keys = torch.tensor(key, dtype=torch.int32, device="cpu")
    return threefry(place.int(), (place >> 32).int(), *keys)


def _share(word: Tensor) -> Tensor:
    """Above 0, and up to 1."""
    return ((word & 2**31 - 1).float() + 0.5) * 2.0**-31


def box_muller(share: Tensor, half_turns: Tensor) -> Tensor:
    """From -1/2 to 1/2, the sine has the same distribution as around the whole circle."""
    return (share.log() * -2).sqrt() * (half_turns * math.pi).sin()


@own_op(f"random_bits_(Tensor(a!) self, {_KEY}) -> Tensor(a!)")
def bits_(x: Tensor, *key: int) -> Tensor:
    """For int64."""
    high, low = _words(x, *key)
    return x.copy_(high.long() << 32 | low.long() & 2**32 - 1)


@own_op(f"random_integers_(Tensor(a!) self, {_KEY}, Scalar low, Scalar count) -> Tensor(a!)")
def integers_(x: Tensor, key: int, other_key: int, low: int, count: int) -> Tensor:
    return x.copy_(bits_(torch.empty_like(x, dtype=torch.int64), key, other_key) % count + low)


@own_op(f"random_uniform_(Tensor(a!) self, {_KEY}) -> Tensor(a!)")
def uniform_(x: Tensor, *key: int) -> Tensor:
    """From 0 to below 1, for floats of up to 32 bits."""
    count = 2 ** DIGITS[x.dtype]
    return x.copy_((_words(x, *key)[0] & count - 1).float() * (1 / count))


@own_op(f"random_normal_(Tensor(a!) self, {_KEY}) -> Tensor(a!)")
def normal_(x: Tensor, *key: int) -> Tensor:
    """For floats of up to 32 bits."""
    first, second = _words(x, *key)
    return x.copy_(box_muller(_share(first), second.float() * 2.0**-32))


@own_op(f"random_bernoulli_(Tensor(a!) self, {_KEY}, float p) -> Tensor(a!)")
def bernoulli_(x: Tensor, key: int, other_key: int, p: float) -> Tensor:
    return x.copy_(_share(_words(x, key, other_key)[0]) <= p)


@own_op(f"random_dropout(Tensor input, {_KEY}, float kept, float scale) -> (Tensor, Tensor)")
def dropout(x: Tensor, key: int, other_key: int, kept: float, scale: float) -> Any:
    mask = bernoulli_(torch.empty_like(x, dtype=torch.bool), key, other_key, kept)
    return torch.empty_like(x).copy_(widened(x) * mask * scale), mask


# The commonest draws, which the matcher turns into these by itself: see `csrc/matcher/draws.h`.
FOR_MATCHER = {
    **dict.fromkeys(("aten::rand", "aten::rand_like", "aten::uniform_"), uniform_),
    **dict.fromkeys(("aten::randn", "aten::randn_like", "aten::normal_"), normal_),
    "aten::randint": integers_,
    "aten::bernoulli_": bernoulli_,
    "aten::native_dropout": dropout,
}
