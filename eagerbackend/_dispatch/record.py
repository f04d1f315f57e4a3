"""Records an aten call that has a rule. On this hot path, a known signature costs one lookup."""

import ctypes
import weakref
from typing import Any

import torch

from eagerbackend._core import options, torch_internals
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.torch_internals import forbid_data_access, make_wrapper, storage_of
from eagerbackend._dispatch import binding as bindings
from eagerbackend._dispatch import overlap, placement, verify
from eagerbackend._dispatch.binding import Binding
from eagerbackend._dispatch.gpu_limits import check_fits
from eagerbackend._dispatch.outsiders import Outsiders, check_is_ordinary
from eagerbackend._dispatch.schema import Args, Kwargs, Schema, tensors_in
from eagerbackend._dispatch.template import NUMBER_DTYPES, Rejected
from eagerbackend._dispatch.tensor import Tensor
from eagerbackend._engine import flush as engine
from eagerbackend._engine import storage as storages
from eagerbackend._engine import transfer
from eagerbackend._graph import pending
from eagerbackend._graph.pending import Cell
from eagerbackend._runtime.device import Device

_MOST_SIGNATURES = 8192
_signatures: dict[tuple[Any, ...], Binding | NoKernel] = {}
_default_dtype = torch.get_default_dtype
_options, _queue, _lock = options.current, engine.queue, engine.lock


def record(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """Return the op's results, still pending. Raise `NoKernel` if it has to run natively."""
    key: list[Any] = [schema, _default_dtype()]
    tensors: list[Any] = []
    scalars: list[Any] = []
    for name, arg in schema.named(args, kwargs):
        kind = type(arg)
        if kind is Tensor:
            key += (arg.dtype, arg.shape, arg.stride())
            tensors.append(arg)
        elif kind in NUMBER_DTYPES:
            constants = schema.scalars.get(name)
            if constants is None or arg in constants:
                key += (kind, arg)
            else:
                key.append(kind)
                scalars.append(arg)
        else:
            _describe(arg, key, tensors)
    if kwargs:
        key += kwargs

    with _lock:
        cells: list[Any] = []
        offsets: list[int] | None = None
        device = None
        ready = one_device = True
        for tensor in tensors:
            cell = getattr(storage_of(tensor), "_cell", None) if type(tensor) is Tensor else None
            cells.append(cell)
            if tensor.storage_offset():
                offsets = []
            if cell is None:
                ready = False
                continue
            if cell.attached and (cell.loans or cell.buffer is None):
                ready = False
            if device is not cell.device:
                one_device = one_device and device is None
                device = cell.device
        if device is None or not one_device:
            device, ready = placement.choose(schema, args, kwargs, default), not tensors
        if offsets is not None:
            offsets = [tensor.storage_offset() * tensor.itemsize for tensor in tensors]

        key.append(device._is_host or device)
        binding = _signatures.get(tuple(key))
        if type(binding) is not Binding:
            binding = _bind(tuple(key), schema, args, kwargs, scalars, device)
        for scalar in scalars:
            if not binding.low <= scalar <= binding.high:
                binding.check_scalars(scalars)
                break
        if ready and binding.is_simple and device._is_host and not _options.verify:
            return _enqueue(binding, device, tensors, cells, offsets, scalars, None)
        return _record_with_care(binding, device, tensors, cells, offsets, scalars)


def _describe(arg: Any, key: list[Any], tensors: list[Any]) -> None:
    if isinstance(arg, torch.Tensor):
        if type(arg) is not Tensor:
            check_is_ordinary(arg)
        key += (arg.dtype, arg.shape, arg.stride())
        tensors.append(arg)
    elif isinstance(arg, list | tuple):
        key += (list, len(arg))
        for item in arg:
            _describe(item, key, tensors)
    else:
        key.append(arg)


def _bind(
    key: Any, schema: Schema, args: Args, kwargs: Kwargs, scalars: list[Any], device: Device
) -> Binding:
    known = _signatures.get(key)
    if isinstance(known, NoKernel):
        raise type(known)(*known.args)
    if len(_signatures) >= _MOST_SIGNATURES:
        _signatures.clear()
    try:
        binding = _signatures[key] = bindings.bind(schema, args, kwargs, scalars, device)
    except (Rejected, bindings.NeedsResize):
        raise  # not remembered: another scalar value may be acceptable
    except NoKernel as refusal:
        _signatures[key] = type(refusal)(*refusal.args)
        raise
    return binding


def _record_with_care(
    binding: Binding,
    device: Device,
    tensors: list[Any],
    cells: list[Any],
    offsets: list[int] | None,
    scalars: list[Any],
) -> Any:
    """For calls that write to their operands, can fail on their data, or use outside memory."""
    recipe = binding.recipe
    if not device._is_host:
        check_fits(device, [cell.nbytes for cell in cells if cell is not None])
    outsiders = None
    for operand, cell in enumerate(cells):
        if cell is None or cell.loans or cell.device is not device:
            outsiders = outsiders or Outsiders(device, binding, tensors, cells)
            offsets = offsets or [0] * len(cells)
            cells[operand], offsets[operand] = outsiders.cell_for(operand, cell)
        elif cell.attached and cell.buffer is None:
            storages.to_device(storage_of(tensors[operand]), cell)
    for operand in recipe.mutated:
        if cells.count(cells[operand]) > 1:
            _check_overlap(binding, operand, cells, offsets)
    if binding.guard is not None:
        _check_data(binding.guard, device, cells, offsets, scalars)
    check = verify.prepare(binding, tensors, scalars) if _options.verify else None
    for operand in recipe.mutated:
        if cells[operand].attached:
            storages.detach(storage_of(tensors[operand]), cells[operand])
            forbid_data_access(tensors[operand])
    at_once = "verify" if check else outsiders.reason_to_hurry if outsiders else None
    results = _enqueue(binding, device, tensors, cells, offsets, scalars, at_once)
    if outsiders is not None:
        outsiders.write_back()
    if check is not None:
        check(tensors)
    return results


def _check_overlap(
    binding: Binding, written: int, cells: list[Cell], offsets: list[int] | None
) -> None:
    layouts = binding.recipe.layouts
    for other, cell in enumerate(cells):
        if cell is cells[written] and other != written:
            distance = offsets[other] - offsets[written] if offsets else 0
            if overlap.conflict(layouts[written], layouts[other], distance, binding.pointwise):
                raise NoKernel("its target overlaps another operand")


def _check_data(
    guard: pending.Recipe,
    device: Device,
    cells: list[Cell],
    offsets: list[int] | None,
    scalars: list[Any],
) -> None:
    flag = Cell(device, 4, lambda: guard)
    op = guard, [*cells, flag], offsets and [*offsets, 0], scalars
    _queue.append(device, op)
    storages.compute(flag, "data check")
    found = ctypes.c_int32()
    if device._is_host:
        device._download(flag.buffer, 0, ctypes.addressof(found), 4)
    else:
        transfer.download_to(device, flag.buffer, 0, ctypes.addressof(found), 4)
    if found.value:
        raise Rejected("its data did not pass the check for errors")


def _enqueue(
    binding: Binding,
    device: Device,
    tensors: list[Any],
    cells: list[Cell],
    offsets: list[int] | None,
    scalars: list[Any],
    at_once: str | None,
) -> Any:
    for dtype, shape, strides, nbytes in binding.results:
        result = make_wrapper(Tensor, shape, strides, 0, None, dtype)
        forbid_data_access(result)
        storage = storage_of(result)
        cell = storage._cell = Cell(device, nbytes, weakref.ref(storage))
        cells.append(cell)
        tensors.append(result)
        if offsets is not None:
            offsets.append(0)
    segment = _queue.append(device, (binding.recipe, cells, offsets, scalars))
    if at_once or not _options.fuse:
        engine.flush_now(segment, at_once or "fuse is off")
    elif (
        len(segment.ops) >= pending.SEGMENT_OPS
        or _queue.op_count > pending.TOTAL_OPS
        or _queue.newly_held > pending.DEAD_BYTES
    ):
        engine.enforce_budgets(segment)
    returned = binding.returned
    if len(returned) == 1:
        return tensors[returned[0]]  # type: ignore[index]
    return tuple(None if operand is None else tensors[operand] for operand in returned)


def resize_out(refusal: bindings.NeedsResize, args: Args, kwargs: Kwargs) -> None:
    """Give an empty ``out=`` tensor the layout that native torch would."""
    out = tensors_in([*args, *kwargs.values()])[refusal.operand]
    _, shape, strides = refusal.layout
    if (cell := storages.cell_of(out)) is not None:
        with _lock:
            storages.attach_for_writing(storage_of(out), cell, "resize", resizable=True)
    with torch_internals.native():
        out.resize_(shape).as_strided_(shape, strides)
    if cell is not None:
        cell.nbytes = storage_of(out).nbytes()
