"""The ways in which a call can be handled. Each takes the op's schema, its arguments, and the
mode's device."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import cpp, options, torch_internals
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.torch_internals import make_subclass, native, storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend import cuda_exchange, fallback, placement, random_order, record, tensor
from eagerbackend._frontend.binding import NeedsResize, NothingToCompute
from eagerbackend._frontend.foreign import is_ordinary
from eagerbackend._frontend.schema import Args, Kwargs, Schema, map_tensors, tensors_in
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.state import lock

NATIVE_IS_FAST = "torch's own CPU kernel is at least as fast"
TORCH_DRAWS = "random numbers are drawn by torch"


def recorded(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    try:
        return record.record(schema, args, kwargs, default)
    except NeedsResize as refusal:
        record.resize_out(refusal, args, kwargs)
        return recorded(schema, args, kwargs, default)
    except NothingToCompute:
        reason = None
    except NoKernel as refusal:
        reason = str(refusal)
    return fallback.run(schema, args, kwargs, default, reason)


def draw(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    random_order.wait_for_turn()
    return fallback.run(schema, args, kwargs, default, TORCH_DRAWS)


def uncounted(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    return fallback.run(schema, args, kwargs, default, None)


def allocate(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """Only the operand's layout matters, and the result has no values to send anywhere."""
    if schema.outs:
        return uncounted(schema, args, kwargs, default)
    device = placement.choose(schema, args, kwargs, default)
    with native():
        result = schema.call(*args, **kwargs)
    if not is_ordinary(result) or kwargs.get("pin_memory"):
        return result
    defined = torch.are_deterministic_algorithms_enabled()  # then torch fills it
    storages.adopt(storage_of(result), device, has_values=defined)
    return make_subclass(Tensor, result)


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


def only_on_gpu(
    route: Callable[..., Any], schema: Schema, args: Args, kwargs: Kwargs, default: Device | None
) -> Any:
    if registry.has_open_gpu and not placement.choose(schema, args, kwargs, default)._is_host:
        return route(schema, args, kwargs, default)
    return fallback.run(schema, args, kwargs, default, NATIVE_IS_FAST)


def where_it_pays(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    assert schema.rule is not None and schema.rule.pays_on_host is not None
    device = placement.choose(schema, args, kwargs, default)
    if not device._is_host or schema.rule.pays_on_host(*args):
        return recorded(schema, args, kwargs, default)
    if cpp.fast_path is not None:
        cpp.fast_path.teach(schema, NATIVE_IS_FAST)
    return fallback.run(schema, args, kwargs, default, NATIVE_IS_FAST)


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
    with native():
        result = schema.call(*args, **kwargs)
    if device is not None:
        storages.take_in(target, device)
    return result


def copy(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """A copy into plain memory, or between devices, is a transfer and not a kernel."""
    target, source = args[:2]
    if schema.in_place and type(target) is not Tensor:
        return read(schema, args, kwargs, default)
    if any(isinstance(t, torch.Tensor) and t.is_neg() for t in (target, source)):
        return fallback.run(schema, args, kwargs, default, "an operand is lazily negated")
    if type(source) is Tensor and tensor.device_of(source) is not tensor.device_of(target):
        args = (target, storages.peek(source), *args[2:])
    return recorded(schema, args, kwargs, default)


def clone(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    source = args[0]
    if source.is_neg():
        return fallback.run(schema, args, kwargs, default, "an operand is lazily negated")
    place = kwargs.get("device")
    if place is not None and cuda_exchange.is_direct(tensor.device_of(source), place):
        staged = recorded(schema, args, kwargs | {"device": source.device}, default)
        return cuda_exchange.to_native(staged, place)
    return recorded(schema, args, kwargs, default)


def sequence(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """New bounds make a new signature, so it runs alone and leaves other ops their cached plan."""
    whole = schema.base == "arange" and all(type(x) in (int, float) and x % 1 == 0 for x in args)
    if not (whole or options.current.strict):
        return fallback.run(schema, args, kwargs, default, "torch's own rounding is kept")
    result = recorded(schema, args, kwargs, default)
    if (cell := storages.cell_of(result)) is not None:
        with lock:
            storages.compute(cell, "new sequence")
    return result
