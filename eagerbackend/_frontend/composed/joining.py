"""Joins of long or ragged lists. One recorded op would cost a binding, a program and a plan of the
list's length, and a list that grows or varies would need new ones at each step.

A host leaves such a list to torch's own kernel. A GPU copies it in batches of a fixed size, which
share their plans and their kernels, whatever the length.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.sizes import Guards
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._devices.device import Device
from eagerbackend._frontend import fallback, handlers
from eagerbackend._frontend.binding import gpu_limits
from eagerbackend._frontend.binding.builder import NATIVE_IS_FAST
from eagerbackend._frontend.binding.lowering import short_dtype
from eagerbackend._frontend.binding.stand_ins import StandIns
from eagerbackend._frontend.call import AtenCall, Handler
from eagerbackend._frontend.composed import composing
from eagerbackend._frontend.schema import MOST_CHANGES, MOST_PIECES
from eagerbackend._frontend.tensor import Tensor, is_ordinary, pending
from eagerbackend._ir.overlap import overlaps_itself
from eagerbackend._ir.recipe import Layout
from eagerbackend._ops.rule import require
from eagerbackend._runtime import storage as storages

_BATCH = 16
_BATCHES_A_PROGRAM = 256  # or each length of a list would keep a program of that length
_REASON = "long list"


def join(short: Handler, call: AtenCall) -> Any:
    """For an op whose first argument is a list. `short` handles the ordinary ones."""
    schema, pieces = call.schema, call.args[0]
    if not _is_long(pieces):
        return short(call)
    ours = [piece for piece in pieces if type(piece) is Tensor]
    cells = [*filter(None, map(storages.cell_of, ours))]
    device = next((cell.device for cell in cells if not cell.attached), None)  # the host lacks some
    if device is None or any(cell.device is not device for cell in cells) or device.target.is_host:
        for piece in ours:
            storages.compute(piece, _REASON)
        return fallback.run(call, NATIVE_IS_FAST)
    if schema.base != "cat":  # torch's own code comes back with `cat`, or with copies
        kernel = torch_internals.composite_kernel(schema.op, implicit=False)
        assert kernel is not None
        return composing.composed(kernel, call._replace(default=device))
    dim = schema.with_defaults(call.args)[1]
    try:
        layouts = [*map(storages.layout_of, pieces)]
        result = _target(call, layouts, dim, device)
    except NoKernel as why:
        return fallback.run(call, str(why) or None)
    with torch_internals.redispatching(None):
        _copy_all(result, _batches(pieces, layouts, result.dtype), dim % result.dim())
    return result


def _is_long(pieces: Sequence[torch.Tensor]) -> bool:
    if not MOST_CHANGES < len(pieces) <= MOST_PIECES or any(x.is_nested for x in pieces):
        return len(pieces) > MOST_PIECES
    return sum(a.shape != b.shape for a, b in itertools.pairwise(pieces)) > MOST_CHANGES


def _target(call: AtenCall, layouts: list[Layout], dim: int, device: Device) -> torch.Tensor:
    pieces, out = call.args[0], call.kwargs.get("out")
    require(all(map(is_ordinary, pieces)), "an operand is not a dense CPU tensor")
    layout = _joined_layout(tuple(layouts), dim)
    dtypes = {layout.dtype, *(one.dtype for one in layouts)}
    gpu_limits.check_types(device, (), map(short_dtype, dtypes))
    gpu_limits.check_fits(device, [layout.nbytes])
    if out is None:
        return pending(device, call.place_on(device), *layout)
    require(out.dtype == layout.dtype, "the dtype of out changes the computation")
    is_apart = all(storage_of(piece) is not storage_of(out) for piece in pieces)
    require(is_apart, "its target overlaps another operand")
    if out.shape != layout.shape:
        require(not out.numel(), "out is resized")
        handlers.resize_out(out, layout)
    require(not overlaps_itself(storages.layout_of(out)), "its target overlaps itself")
    return out


@functools.lru_cache(maxsize=8)
def _joined_layout(layouts: tuple[Layout, ...], dim: int) -> Layout:
    """Torch joins stand-ins for one piece of each kind."""
    guards = Guards()
    kinds = [x.with_sizes(guards.input) for x in dict.fromkeys(layouts)]
    stand_ins = StandIns(kinds, (), indexes=False)
    try:
        with torch_internals.native():
            small = torch.cat(stand_ins.tensors() * 2, dim)
    except (RuntimeError, IndexError, TypeError, ValueError):
        raise NoKernel("its operands do not fit together") from None
    require(small.numel(), "")
    shapes = [one.shape for one in layouts if one.shape != (0,)]  # torch skips those
    shape = list(shapes[0])
    shape[dim] = sum(one[dim] for one in shapes)
    return Layout(small.dtype, tuple(shape), stand_ins.strides_for(shape, small))


def _copy_all(result: torch.Tensor, batches: Iterable[list[torch.Tensor]], dim: int) -> None:
    start = 0
    for done, batch in enumerate(batches, 1):
        count, length = len(batch), batch[0].shape[dim]
        place = _places(result, dim, start, count, length)
        if (step := _spacing(batch)) is not None:
            first = batch[0]
            place.copy_(first.as_strided((count, *first.shape), (step, *first.stride())))
        else:
            torch.stack(batch, out=place)
        if done % _BATCHES_A_PROGRAM == 0:
            storages.compute(result, _REASON)
        start += count * length


def _batches(
    pieces: Sequence[torch.Tensor], layouts: list[Layout], dtype: torch.dtype
) -> Iterator[list[torch.Tensor]]:
    """Each is of one layout: `_BATCH` pieces, or any number that make up one view."""
    filled = (pair for pair in zip(layouts, pieces, strict=True) if 0 not in pair[0].shape)
    for layout, alike in itertools.groupby(filled, operator.itemgetter(0)):
        run = [piece for _, piece in alike]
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


def _places(result: torch.Tensor, dim: int, start: int, count: int, length: int) -> torch.Tensor:
    """Where `count` pieces go, stacked along a new first dimension."""
    shape, strides = list(result.shape), result.stride()
    shape[dim] = length
    offset = int(result.storage_offset()) + start * strides[dim]
    return result.as_strided((count, *shape), (length * strides[dim], *strides), offset)
