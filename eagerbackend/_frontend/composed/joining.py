"""Joins of long or ragged lists. One recorded op would cost a binding, a program and a plan of the
list's length, and a list that grows or varies would need new ones at each step.

A host leaves such a list to torch's own kernel. A GPU copies it in batches of a fixed size, which
share their plans and their kernels, whatever the length.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.sizes import Guards
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._devices.device import Device
from eagerbackend._frontend import fallback, handlers, named, packing, placement
from eagerbackend._frontend.binding import gpu_limits
from eagerbackend._frontend.binding.builder import NATIVE_IS_FAST, NeedsResize
from eagerbackend._frontend.binding.stand_ins import StandIns
from eagerbackend._frontend.composed import composing
from eagerbackend._frontend.recording import record
from eagerbackend._frontend.schema import MOST_CHANGES, MOST_PIECES, Args, Kwargs, Schema
from eagerbackend._frontend.tensor import Tensor, is_ordinary, pending
from eagerbackend._ir.overlap import overlaps_itself
from eagerbackend._ir.recipe import Layout
from eagerbackend._ops.rule import require
from eagerbackend._runtime import storage as storages

_BATCH = 16
_BATCHES_A_PROGRAM = 256  # or each length of a list would keep a program of that length
_REASON = "long list"
_aten = torch.ops.aten


def join(short: Any, schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """For an op whose first argument is a list. `short` handles the ordinary ones."""
    pieces = args[0]
    if not _is_long(pieces):
        return short(schema, args, kwargs, default)
    device = placement.choose(schema, args, kwargs, default)
    ours = [piece for piece in pieces if type(piece) is Tensor]
    if device.target.is_host or not _are_worth_keeping(ours, device):
        for piece in ours:
            storages.compute(piece, _REASON)
        return fallback.run(schema, args, kwargs, default, NATIVE_IS_FAST)
    if schema.base != "cat":  # torch's own code comes back with `cat`, or with copies
        kernel = torch_internals.composite_kernel(schema.op, implicit=False)
        assert kernel is not None
        return composing.composed(kernel, schema, args, kwargs, device)
    dim = schema.with_defaults(args)[1]
    try:
        result = _target(pieces, dim, kwargs.get("out"), device)
        _copy_all(result, [piece for piece in pieces if piece.numel()], dim % result.dim(), device)
    except NoKernel as why:
        return fallback.run(schema, args, kwargs, default, str(why) or None)
    return result


def _is_long(pieces: Sequence[torch.Tensor]) -> bool:
    if not MOST_CHANGES < len(pieces) <= MOST_PIECES or any(x.is_nested for x in pieces):
        return len(pieces) > MOST_PIECES
    return sum(a.shape != b.shape for a, b in itertools.pairwise(pieces)) > MOST_CHANGES


def _are_worth_keeping(ours: Sequence[torch.Tensor], device: Device) -> bool:
    """Whether they are all on the GPU, and the host lacks the values of some."""
    cells = [*filter(None, map(storages.cell_of, ours))]
    return all(c.device is device for c in cells) and not all(c.attached for c in cells)


def _target(
    pieces: Sequence[torch.Tensor], dim: int, out: torch.Tensor | None, device: Device
) -> torch.Tensor:
    layout = _joined_layout(pieces, dim)
    gpu_limits.check_fits(device, [layout.nbytes])
    if out is None:
        return pending(device, named.place_of(device, (pieces,), {}), *layout)
    require(out.dtype == layout.dtype, "the dtype of out changes the computation")
    is_apart = all(storage_of(piece) is not storage_of(out) for piece in pieces)
    require(is_apart, "its target overlaps another operand")
    if out.shape != layout.shape:
        require(not out.numel(), "out is resized")
        record.resize_out(NeedsResize(0, layout), (out,), {})
    require(not overlaps_itself(storages.layout_of(out)), "its target overlaps itself")
    return out


def _joined_layout(pieces: Sequence[torch.Tensor], dim: int) -> Layout:
    """Torch joins stand-ins for one piece of each kind."""
    require(all(map(is_ordinary, pieces)), "an operand is not a dense CPU tensor")
    guards = Guards()
    kinds = [x.with_sizes(guards.input) for x in dict.fromkeys(map(storages.layout_of, pieces))]
    stand_ins = StandIns(kinds, (), indexes=False)
    try:
        with torch_internals.native():
            small = torch.cat(stand_ins.tensors() * 2, dim)
    except (RuntimeError, IndexError, TypeError, ValueError):
        raise NoKernel("its operands do not fit together") from None
    require(small.numel(), "")
    shapes = [piece.shape for piece in pieces if piece.shape != (0,)]  # torch skips those
    shape = list(shapes[0])
    shape[dim] = sum(one[dim] for one in shapes)
    return Layout(small.dtype, tuple(shape), stand_ins.strides_for(shape, small))


def _copy_all(result: torch.Tensor, pieces: list[torch.Tensor], dim: int, device: Device) -> None:
    start = 0
    for done, batch in enumerate(_batches(pieces, result.dtype), 1):
        count, length = len(batch), batch[0].shape[dim]
        place = _places(result, dim, start, count, length)
        if (source := _as_one_view(batch)) is not None:
            packing.recorded(_schema(_aten.copy_.default), (place, source), {}, device)
        else:
            packing.recorded(_schema(_aten.stack.out), (batch,), {"out": place}, device)
        if done % _BATCHES_A_PROGRAM == 0:
            storages.compute(result, _REASON)
        start += count * length


_schema = functools.cache(Schema)


def _batches(pieces: list[torch.Tensor], dtype: torch.dtype) -> Iterator[list[torch.Tensor]]:
    """Each is of one layout: `_BATCH` pieces, or any number that make up one view."""
    for layout, alike in itertools.groupby(pieces, storages.layout_of):
        run = list(alike)
        if _spacing(run) is not None:
            yield run
            continue
        whole = len(run) - len(run) % _BATCH if layout.dtype == dtype else 0
        yield from (run[start : start + _BATCH] for start in range(0, whole, _BATCH))
        yield from ([piece] for piece in run[whole:])


def _spacing(alike: Sequence[torch.Tensor]) -> int | None:
    """How many elements apart they start, if they are evenly spaced views of one storage."""
    first = alike[0]
    if any(type(x) is not type(first) or storage_of(x) is not storage_of(first) for x in alike):
        return None
    offsets = [int(piece.storage_offset()) for piece in alike]
    step, *others = {*map(operator.sub, offsets[1:], offsets)} or [0]
    return None if others or step < 0 else step


def _as_one_view(alike: Sequence[torch.Tensor]) -> torch.Tensor | None:
    if (step := _spacing(alike)) is None:
        return None
    first = alike[0]
    return _view(first, (len(alike), *first.shape), (step, *first.stride()), 0)


def _places(result: torch.Tensor, dim: int, start: int, count: int, length: int) -> torch.Tensor:
    """Where `count` pieces go, stacked along a new first dimension."""
    shape, strides = list(result.shape), result.stride()
    shape[dim] = length
    return _view(result, (count, *shape), (length * strides[dim], *strides), start * strides[dim])


def _view(base: torch.Tensor, shape: Any, strides: Any, shift: int) -> Any:
    arguments = base, shape, strides, base.storage_offset() + shift
    return handlers.view(_schema(_aten.as_strided.default), arguments, {}, None)
