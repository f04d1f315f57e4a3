"""The ways in which a call can be handled. Each takes the op's schema, its arguments, and the
mode's device."""

import functools
from typing import Any

import torch

from eagerbackend._core import options, torch_internals
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.torch_internals import make_subclass, native, storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend import (
    copying,
    cuda_exchange,
    fallback,
    named,
    packing,
    placement,
    tensor,
)
from eagerbackend._frontend.binding.builder import NATIVE_IS_FAST, NeedsResize
from eagerbackend._frontend.recording import record
from eagerbackend._frontend.schema import Args, Kwargs, Schema, map_tensors, tensors_in
from eagerbackend._frontend.tensor import Tensor, is_ordinary
from eagerbackend._runtime import storage as storages


def recorded(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    try:
        return packing.recorded(schema, args, kwargs, default)
    except NeedsResize as refusal:
        record.resize_out(refusal, args, kwargs)
        return recorded(schema, args, kwargs, default)
    except NoKernel as refusal:
        reason = str(refusal) or None
    return fallback.run(schema, args, kwargs, default, reason)


def uncounted(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    return fallback.run(schema, args, kwargs, default, None)


def allocate(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """Only the operand's layout matters, and the result has no values to send anywhere."""
    if schema.outs:
        return uncounted(schema, args, kwargs, default)
    device = placement.choose(schema, args, kwargs, default)
    with native():
        result = named.on_aliases(functools.partial(fallback.call, schema), args, kwargs)
    if not is_ordinary(result) or kwargs.get("pin_memory"):
        return result
    defined = torch.are_deterministic_algorithms_enabled()  # then torch fills it
    storage = storages.named_for(storage_of(result), named.place_of(device, args, kwargs))
    storages.adopt(storage, device, has_values=defined)
    return tensor.wrapped(result, storage)


def view(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """The result shares the storage, and with it the cell. A view of a plain tensor stays plain."""
    with native():
        result = schema.call(*args, **kwargs)
        if type(args[0]) is not Tensor or result is args[0]:
            return result
        if type(result) is torch.Tensor:
            return make_subclass(Tensor, result)
        return map_tensors(functools.partial(make_subclass, Tensor), result)


def read(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """An op that returns only Python values."""
    args = map_tensors(lambda t: storages.peek(t) if type(t) is Tensor else t, args)
    with native():
        return schema.call(*args, **kwargs)


def recorded_on_gpu(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    if registry.has_open_gpu and not placement.choose(schema, args, kwargs, default).target.is_host:
        return recorded(schema, args, kwargs, default)
    return fallback.run(schema, args, kwargs, default, NATIVE_IS_FAST)


def count_up(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """A counter, such as an optimizer's, is read at once, so it stays a number on the host."""
    operands = tensors_in(args)
    cells = [storages.cell_of(t) for t in operands if type(t) is Tensor]
    is_on_host = all(cell and cell.attached and not cell.readers for cell in cells)
    is_counter = is_on_host and not any(t.dim() for t in operands)
    return (uncounted if is_counter else recorded)(schema, args, kwargs, default)


def lift_fresh(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """What `torch.tensor` made is ours to take; what `from_numpy` made has to keep its memory."""
    (fresh,) = args
    if default is None or type(fresh) is not torch.Tensor or not is_ordinary(fresh):
        return fresh
    storage = storage_of(fresh)
    if not storage.resizable() or torch_internals.tensors_using(storage) > 1:
        return fresh
    storages.adopt(storage, default)
    return make_subclass(Tensor, fresh)


def set_(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    target, device = args[0], tensor.device_of(args[0])
    for source in filter(tensor.device_of, tensors_in(args[1:])):
        if device is None:
            storages.share(source, resizable=True)
        else:
            storages.settle(source)
    if tensor.is_named(target):
        for source in filter(torch.is_storage, args):
            storages.settle_storage(source)
        args = tuple(storages.alias_of(x) if torch.is_storage(x) else x for x in args)
    with native():
        result = named.on_aliases(functools.partial(fallback.call, schema), args, kwargs)
    if device is not None:
        storages.take_in(target, device)
    return result


def copy(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """A copy into plain memory, or between devices, is a transfer and not a kernel."""
    target, source = args[:2]
    if schema.in_place and type(target) is not Tensor:
        return read(schema, args, kwargs, default)
    if schema.in_place and _is_same_view(target, source):
        return target  # the last step of `x[key] += y`
    if type(source) is Tensor and tensor.device_of(source) is not tensor.device_of(target):
        args = (target, storages.peek(source), *args[2:])
    return recorded(schema, args, kwargs, default)


def _is_same_view(a: torch.Tensor, b: Any) -> bool:
    def view(t: torch.Tensor) -> tuple[Any, ...]:
        return t.dtype, t.shape, t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()

    is_on_same_storage = type(a) is type(b) and storage_of(a) is storage_of(b)
    return is_on_same_storage and view(a) == view(b)


def clone(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    source = args[0]
    place: Any = kwargs.get("device")
    if named.is_name(place) and type(source) is not Tensor and is_ordinary(source):
        return _upload(schema, args, kwargs, named.resolve(place))
    if place is not None and cuda_exchange.is_direct(tensor.device_of(source), place):
        staged = recorded(schema, args, kwargs | {"device": source.device}, default)
        return cuda_exchange.to_native(staged, place)
    return recorded(schema, args, kwargs, default)


def _upload(schema: Schema, args: Args, kwargs: Kwargs, device: Device) -> Any:
    """A small tensor also stays on the host, where reading it or checking it takes no wait."""
    (source,) = args
    same_dtype = kwargs.get("dtype") in (None, source.dtype)
    same_order = kwargs.get("memory_format") in (None, torch.preserve_format)
    if same_dtype and same_order and source.nbytes > storages.SMALL_BYTES:
        return copying.copy_to(source, device, named.place_of(device, args, kwargs))
    return uncounted(schema, args, kwargs, device)


def sequence(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """Other bounds than integers are part of the signature. Such a sequence runs alone, and leaves
    other ops their programs."""
    whole = schema.base == "arange" and all(type(x) in (int, float) and x % 1 == 0 for x in args)
    if not (whole or options.current.strict):
        return fallback.run(schema, args, kwargs, default, "torch's own rounding is kept")
    result = recorded(schema, args, kwargs, default)
    if not (whole and all(type(x) is int for x in args)):
        storages.compute(result, "new sequence")
    return result
