"""Copies nested containers, with their classes, and with other tensors and modules in them."""

import copy
import dataclasses
import types
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch
from torch import nn

from eagerbackend._core import nn_internals

_Rebuild = Callable[[list[Any]], Any]


def is_container(x: object) -> bool:
    return _open(x) is not None


def map_contents(change: Callable[[Any], Any], root: Any) -> Any:
    """`change` sees each tensor and module once. A container with nothing changed is not copied."""
    return _visit(change, {}, set(), root)


def _visit(
    change: Callable[[Any], Any], done: dict[int, tuple[Any, Any]], entered: set[int], x: Any
) -> Any:
    """The first of each pair in `done` keeps its id in use."""
    if id(x) in done:
        return done[id(x)][1]
    if isinstance(x, torch.Tensor | nn.Module):
        result = change(x)
    elif (opened := _open(x)) is None:
        return x
    elif id(x) in entered:
        raise ValueError(f"a {type(x).__name__} that contains itself cannot be moved")
    else:
        entered.add(id(x))
        old, rebuild = opened
        new = [_visit(change, done, entered, part) for part in old]
        result = x if all(a is b for a, b in zip(old, new, strict=True)) else rebuild(new)
    done[id(x)] = x, result
    return result


def _open(x: Any) -> tuple[list[Any], _Rebuild] | None:
    """The parts of a container, and what makes a like one from others."""
    kind = type(x)
    if isinstance(x, str | bytes | bytearray | int | float | type):
        return None
    if isinstance(x, tuple) and hasattr(kind, "_make"):
        return list(x), kind._make
    if isinstance(x, tuple | set | frozenset):
        return list(x), kind
    if isinstance(x, Mapping) and not isinstance(x, MutableMapping):
        return list(x.values()), lambda values: kind(dict(zip(x, values, strict=True)))
    if isinstance(x, MutableMapping):
        return _open_mutable(x, list(x))
    if isinstance(x, list | deque) or (isinstance(x, MutableSequence) and hasattr(x, "__dict__")):
        return _open_mutable(x, list(range(len(x))))
    if dataclasses.is_dataclass(x) or isinstance(x, types.SimpleNamespace):
        return _open_mutable(x, [])
    leaves, rebuild = nn_internals.flatten_nested(x)  # classes that are registered with torch
    return None if len(leaves) == 1 and leaves[0] is x else (leaves, rebuild)


def _open_mutable(x: Any, keys: list[Any]) -> tuple[list[Any], _Rebuild]:
    """Constructors of subclasses take anything, so a shallow copy is written to."""
    attributes = dict(getattr(x, "__dict__", {}))
    if dataclasses.is_dataclass(x):  # it may have slots
        attributes |= {f.name: getattr(x, f.name, None) for f in dataclasses.fields(x)}

    def rebuild(parts: list[Any]) -> Any:
        twin = copy.copy(x)
        # Attributes come first: where the items live in one, the copy still shares it with `x`.
        for (name, old), new in zip(attributes.items(), parts[len(keys) :], strict=True):
            if new is not old:
                object.__setattr__(twin, name, new)
        for key, new in zip(keys, parts, strict=False):
            if twin[key] is not new:
                twin[key] = new
        return twin

    return [*(x[key] for key in keys), *attributes.values()], rebuild
