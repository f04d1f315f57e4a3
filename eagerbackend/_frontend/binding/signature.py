"""Takes a call apart into its structure, which is looked up, and the numbers that may vary."""

from typing import Any, NamedTuple

import torch

from eagerbackend._core.errors import NoKernel
from eagerbackend._frontend.schema import Args, Kwargs, Schema
from eagerbackend._frontend.tensor import Tensor, is_ordinary

NUMBER_DTYPES = {bool: "bool", int: "i64", float: "f64"}


class Signature(NamedTuple):
    """`sizes` are an `Op`'s inputs, up to its offsets."""

    key: tuple[Any, ...]
    tensors: list[torch.Tensor]
    sizes: tuple[int, ...]
    scalars: tuple[Any, ...]


def describe(schema: Schema, args: Args, kwargs: Kwargs) -> Signature:
    key: list[Any] = [schema, torch.get_default_dtype(), *kwargs]
    tensors: list[torch.Tensor] = []
    sizes: list[int] = []
    scalars = []

    waiting = list(schema.named(args, kwargs))[::-1]
    while waiting:  # a closure that called itself would keep the tensors alive
        name, value = waiting.pop()
        kind = type(value)
        if isinstance(value, torch.Tensor):
            if kind is not Tensor and not is_ordinary(value):
                raise NoKernel("an operand is not a dense CPU tensor")
            if value.is_conj() or value.is_neg():
                raise NoKernel("an operand is lazily negated")
            tensors.append(value)
            sizes.extend(value.shape + value.stride())
            key.append((value.dtype, value.dim()))
        elif isinstance(value, list | tuple):
            key.append((list, len(value)))
            waiting += [(name if name in schema.sizes else "", item) for item in reversed(value)]
        elif kind is int and name in schema.sizes:
            sizes.append(value)
            key.append(...)
        elif kind in NUMBER_DTYPES and schema.is_scalar(name, value):
            scalars.append(value)
            key.append(kind)
        elif kind is complex and name in schema.scalars:
            scalars += value.real, value.imag
            key.append(kind)
        else:
            key.append((kind, value))
    return Signature(tuple(key), tensors, tuple(sizes), tuple(scalars))
