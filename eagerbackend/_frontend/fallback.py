"""Runs an op on native torch. Attached storages let its kernels use our tensors as they are."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from eagerbackend._core import options, timeline, torch_internals
from eagerbackend._core.errors import UnsupportedOpError
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.lock import lock
from eagerbackend._core.stats import count_fallback, count_library_call
from eagerbackend._core.torch_internals import CPU, storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend import named, packing, placement, sparse
from eagerbackend._frontend.binding.builder import NATIVE_IS_FAST
from eagerbackend._frontend.call import AtenCall
from eagerbackend._frontend.schema import Schema, map_tensors, tensors_in
from eagerbackend._frontend.tensor import Tensor, device_of, is_ordinary, wrapped
from eagerbackend._runtime import storage as storages

RESIZING = ("resize", "resize_as", "set", "_resize_output", "addbmm")
LAYOUT_ONLY = ("rand_like", "randn_like", "randint_like")
_ACTIVITIES = {None: timeline.RECORDING, NATIVE_IS_FAST: timeline.LIBRARY_CALLS}


def run(call: AtenCall, reason: str | None) -> Any:
    """With no `reason`, the op computes nothing and is not counted."""
    if not Device.has_gpu or call.schema.base in LAYOUT_ONLY:
        return _run(call, reason)
    return packing.natively(functools.partial(_run, reason=reason), call)


def _run(call: AtenCall, reason: str | None) -> Any:
    schema, tensors, device = call.schema, call.tensors(), call.device()
    ours = placement.ours_among(tensors)
    if not ours and not all(is_ordinary(tensor) for _, tensor in tensors):
        reason = None  # none of our business
    if reason not in (None, NATIVE_IS_FAST) and options.current.strict and not schema.is_random:
        _refuse(call, reason)

    activity = _ACTIVITIES.get(reason, timeline.FALLBACKS)
    with timeline.span(activity, schema.name, reason), _attached(schema, ours):
        results = named.run_natively(call)
        if reason == NATIVE_IS_FAST:
            count_library_call(schema.name)
        elif reason is not None:
            count_fallback(schema.name, reason)
        returned, operands = tensors_in(results), [tensor for _, tensor in tensors]
        place = call.place_on(device)
        return map_tensors(lambda x: wrap(x, returned, operands, device, place), results)


@contextlib.contextmanager
def _attached(schema: Schema, operands: list[placement.Operand]) -> Iterator[None]:
    """A block in which the operands have their values on the host, and no signal handler runs."""
    if schema.base in LAYOUT_ONLY:
        operands = [x for x in operands if x.name != "self"]
    used = [x.storage for x in operands]
    with storages.idle("fallback", used, [x.storage for x in operands if x.name in schema.written]):
        for name, tensor, storage, _ in operands:
            writes = name in schema.written
            if name in schema.outs or (writes and schema.is_random):
                storages.will_overwrite(tensor)
            resizable = name in schema.outs or (writes and schema.base in RESIZING)
            storages.attach(storage, writable=writes, resizable=resizable)
        storages.pin(used, 1)
        uninterrupted.__enter__()
    try:
        yield
    finally:
        with lock:
            storages.pin(used, -1)
        uninterrupted.__exit__()


def _refuse(call: AtenCall, reason: str) -> None:
    """Raise torch's own error if the call is invalid, and `UnsupportedOpError` if not."""
    stored: dict[int, Any] = {}
    dense = (tensor for _, tensor in call.tensors() if is_ordinary(tensor))
    copies = {id(tensor): storages.copy_with_storage(tensor, stored) for tensor in dense}
    results = call.run_on(copies, named.run_natively)
    if copies or all(map(is_ordinary, tensors_in(results))):
        raise UnsupportedOpError._for_op(call.schema.name, reason)


def wrap(
    result: torch.Tensor,
    returned: list[torch.Tensor],
    operands: list[torch.Tensor],
    device: Device,
    place: torch.device,
) -> Any:
    """What the caller gets for one of the tensors that a native kernel `returned`."""
    for operand in operands:
        if result is operand:
            return result
    if place != CPU and result.layout in sparse.LAYOUTS:
        with torch_internals.redispatching(None):
            return result.to(place)
    if not is_ordinary(result):
        if result.is_cpu and not result.is_quantized:  # it may hold on to an operand's memory
            for operand in operands:
                if type(operand) is Tensor:
                    storages.share(operand)
        return result
    memory = storage_of(result)
    if not storages.has_cell(storage := storages.named_for(memory, CPU)):
        users = torch_internals.tensors_using(memory)
        if users > 1 and users > sum(is_ordinary(r) and storage_of(r) is memory for r in returned):
            return result  # a view of plain memory stays plain
        storages.adopt(storage := storages.named_for(memory, place), device)
    return wrapped(result, storage)


def _kernel_for_named_only(op: torch_internals.Op) -> Any:
    """Of a custom op that has none for the CPU."""
    key = torch_internals.dispatch_key_of(registry.torch_type)
    return None if torch_internals.kernel_at(op, "CPU") else torch_internals.kernel_at(op, key)


def run_outside_aten(call: AtenCall) -> Any:
    """Custom and collective ops may keep or use their operands later, so these are lent to them."""
    schema, tensors = call.schema, [tensor for _, tensor in call.tensors()]
    ours = [tensor for tensor in tensors if type(tensor) is Tensor]
    if not ours and (call.default is None or not tensors):
        return call.run()
    if call.is_named() and (kernel := _kernel_for_named_only(schema.op)):
        with torch_internals.redispatching(None):
            return kernel(*call.args, **call.kwargs)
    reason = "it is not an aten op"
    if options.current.strict and schema.op.namespace != "c10d":
        raise UnsupportedOpError._for_op(schema.name, reason)
    with timeline.span(timeline.FALLBACKS, schema.name, reason):
        lent = {id(tensor): storages.lend(tensor) for tensor in ours}
        with torch_internals.redispatching(None):
            results = call.run_on(lent, AtenCall.run)
    count_fallback(schema.name, reason)
    device, given = device_of(ours[0]) if ours else call.default, set(map(id, tensors))

    def restore(result: torch.Tensor) -> torch.Tensor:
        if id(result) in given or type(result) is not torch.Tensor or not is_ordinary(result):
            return result
        assert device is not None
        wrapper = wrapped(result, storages.named_for(storage_of(result), call.place_on(device)))
        storages.take_in(wrapper, device)
        return wrapper

    return map_tensors(restore, results)
