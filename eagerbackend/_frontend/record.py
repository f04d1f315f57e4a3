"""Records an aten call that has a rule. On this hot path, a known signature costs one lookup."""

from typing import Any

import torch

from eagerbackend._core import cpp, options, torch_internals
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.torch_internals import forbid_data_access, make_wrapper, storage_of
from eagerbackend._devices.device import Device
from eagerbackend._frontend import binding as bindings
from eagerbackend._frontend import hazards, placement
from eagerbackend._frontend.binding import Binding
from eagerbackend._frontend.foreign import check_is_ordinary
from eagerbackend._frontend.schema import Args, Kwargs, Schema, tensors_in
from eagerbackend._frontend.template import NUMBER_DTYPES, Rejected
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._ir import pending
from eagerbackend._ir.pending import Cell
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.budgets import enforce_budgets
from eagerbackend._runtime.flush import flush_now
from eagerbackend._runtime.state import lock, queue

_MOST_SIGNATURES = 8192
_signatures: dict[tuple[Any, ...], Binding | NoKernel] = {}
_default_dtype = torch.get_default_dtype
_options = options.current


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

    with lock:
        cells: list[Any] = []
        offsets: list[int] = []
        device = None
        ready = one_device = True
        for tensor in tensors:
            cell = getattr(storage_of(tensor), "_cell", None) if type(tensor) is Tensor else None
            cells.append(cell)
            offset = tensor.storage_offset()
            offsets.append(offset and offset * tensor.itemsize)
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

        key.append(device._is_host or device)
        binding = _signatures.get(tuple(key))
        if type(binding) is not Binding:
            binding = _bind(tuple(key), schema, args, kwargs, scalars, device)
        if cpp.fast_path is not None:
            cpp.fast_path.teach(schema, binding)
        for scalar in scalars:
            if not binding.low <= scalar <= binding.high:
                binding.check_scalars(scalars)
                break
        offsets += [0] * len(binding.results)
        hurry = None
        if not (ready and binding.is_simple and device._is_host) or _options.verify:
            hurry = hazards.prepare(binding, device, tensors, cells, offsets, scalars)
        _add_results(binding, device, tensors, cells)
        submit(binding.recipe, device, tensors, cells, offsets, scalars, hurry)
    if len(binding.returned) == 1:
        return tensors[binding.returned[0]]  # type: ignore[index]
    return tuple(None if operand is None else tensors[operand] for operand in binding.returned)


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
        if cpp.fast_path is not None and device._is_host and type(known) is NoKernel:
            cpp.fast_path.teach(schema, str(known))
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


def _add_results(binding: Binding, device: Device, tensors: list[Any], cells: list[Cell]) -> None:
    for dtype, shape, strides, nbytes in binding.results:
        result = make_wrapper(Tensor, shape, strides, 0, None, dtype)
        forbid_data_access(result)
        cells.append(storages.give_cell(storage_of(result), device, nbytes))
        tensors.append(result)


def submit(
    recipe: pending.Recipe,
    device: Device,
    tensors: list[Any],
    cells: list[Cell],
    offsets: list[int] | None,
    scalars: list[Any],
    hurry: hazards.Hurry | None,
) -> None:
    op = recipe, cells, offsets if offsets and any(offsets) else None, scalars
    segment = queue.append(device, op)
    if hurry is not None:
        flush_now(segment, hurry.reason)
        hurry.finish(tensors)
    elif not _options.fuse:
        flush_now(segment, "fuse is off")
    else:
        enforce_budgets(segment)


def resize_out(refusal: bindings.NeedsResize, args: Args, kwargs: Kwargs) -> None:
    """Give an empty ``out=`` tensor the layout that native torch would."""
    out = tensors_in([*args, *kwargs.values()])[refusal.operand]
    _, shape, strides = refusal.layout
    if (cell := storages.cell_of(out)) is not None:
        with lock:
            storages.attach_for_writing(storage_of(out), cell, "resize", resizable=True)
    with torch_internals.native():
        out.resize_(shape).as_strided_(shape, strides)
    if cell is not None:
        cell.nbytes = storage_of(out).nbytes()
