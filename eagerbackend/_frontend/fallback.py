"""Runs an op on native torch. Attached storages let its kernels use our tensors as they are."""

import functools
from typing import Any

import torch

from eagerbackend._core import options, timeline, torch_internals
from eagerbackend._core.errors import UnsupportedOpError
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.lock import lock
from eagerbackend._core.stats import count_fallback, count_library_call
from eagerbackend._core.torch_internals import CPU, native, storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend import named, packing, placement
from eagerbackend._frontend.binding.builder import NATIVE_IS_FAST
from eagerbackend._frontend.schema import Args, Kwargs, Schema, map_tensors, tensors_in
from eagerbackend._frontend.tensor import Tensor, is_ordinary, wrapped
from eagerbackend._runtime import storage as storages

RESIZING = ("resize", "resize_as", "set", "_resize_output", "addbmm")
LAYOUT_ONLY = ("rand_like", "randn_like", "randint_like")
_ACTIVITIES = {None: timeline.RECORDING, NATIVE_IS_FAST: timeline.LIBRARY_CALLS}


def run(
    schema: Schema, args: Args, kwargs: Kwargs, default: Device | None, reason: str | None
) -> Any:
    """With no `reason`, the op computes nothing and is not counted."""
    if not registry.has_open_gpu or schema.base in LAYOUT_ONLY:
        return _run(schema, args, kwargs, default, reason)
    return packing.natively(
        lambda *given: _run(schema, *given, default, reason), schema, args, kwargs
    )


def _run(
    schema: Schema, args: Args, kwargs: Kwargs, default: Device | None, reason: str | None
) -> Any:
    tensors = schema.tensors(args, kwargs)
    ours = placement.ours_among(tensors)
    device = placement.device_for(schema, ours, default)
    if not ours and not all(is_ordinary(tensor) for _, tensor in tensors):
        reason = None  # none of our business
    if reason not in (None, NATIVE_IS_FAST) and options.current.strict and not schema.is_random:
        _refuse(schema, args, kwargs, reason)

    activity = _ACTIVITIES.get(reason, timeline.FALLBACKS)
    with timeline.span(activity, schema.name, reason), _Attached(schema, ours):
        with native():
            results = named.on_aliases(functools.partial(call, schema), args, kwargs)
        if reason == NATIVE_IS_FAST:
            count_library_call(schema.name)
        elif reason is not None:
            count_fallback(schema.name, reason)
        returned, operands = tensors_in(results), [tensor for _, tensor in tensors]
        place = named.place_of(device, args, kwargs)
        return map_tensors(lambda x: wrap(x, returned, operands, device, place), results)


def call(schema: Schema, args: Args, kwargs: Kwargs) -> Any:
    try:
        return schema.call(*args, **kwargs)
    except RuntimeError as error:
        # Dispatch turns wrapped numbers into Python numbers, which most overloads do not take back.
        if "Expected a value of type 'Tensor'" not in str(error):
            raise
    return schema.op.overloadpacket(*args, **kwargs)


class _Attached:
    """A block in which the operands have their values on the host, and no signal handler runs.
    It is a class since a generator is slower, and each op passes here without the matcher."""

    __slots__ = ("_operands", "_schema", "_storages")

    def __init__(self, schema: Schema, operands: list[placement.Operand]) -> None:
        if schema.base in LAYOUT_ONLY:
            operands = [x for x in operands if x.name != "self"]
        self._schema, self._operands = schema, operands
        self._storages = [x.storage for x in operands]

    def __enter__(self) -> None:
        schema, operands = self._schema, self._operands
        written = [x.storage for x in operands if x.name in schema.written]
        with storages.idle("fallback", self._storages, written):
            for name, tensor, storage, _ in operands:
                writes = name in schema.written
                if name in schema.outs or (writes and schema.is_random):
                    storages.will_overwrite(tensor)
                resizable = name in schema.outs or (writes and schema.base in RESIZING)
                storages.attach(storage, writable=writes, resizable=resizable)
            storages.pin(self._storages, 1)
            uninterrupted.__enter__()

    def __exit__(self, *exception: object) -> None:
        try:
            with lock:
                storages.pin(self._storages, -1)
        finally:
            uninterrupted.__exit__()


def _refuse(schema: Schema, args: Args, kwargs: Kwargs, reason: str) -> None:
    """Raise torch's own error if the call is invalid, and `UnsupportedOpError` if not."""
    copies: dict[int, Any] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not is_ordinary(tensor):
            return tensor
        return storages.copy_with_storage(tensor, copies)

    args, kwargs = map_tensors(copy, args), map_tensors(copy, kwargs)
    with native():
        results = named.on_aliases(functools.partial(call, schema), args, kwargs)
    if all(map(is_ordinary, tensors_in(results))) or copies:
        raise UnsupportedOpError._for_op(schema.name, reason)


def wrap(
    result: torch.Tensor,
    returned: list[torch.Tensor],
    operands: list[torch.Tensor],
    device: Device,
    place: torch.device = CPU,
) -> Any:
    """What the caller gets for one of the tensors that a native kernel `returned`."""
    for operand in operands:
        if result is operand:
            return result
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


def run_outside_aten(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """Custom and collective ops may keep or use their operands later, so these are lent to them."""
    tensors = tensors_in([args, *kwargs.values()])
    ours = [tensor for tensor in tensors if type(tensor) is Tensor]
    if not ours and (default is None or not tensors):
        return schema.call(*args, **kwargs)
    reason = "it is not an aten op"
    if options.current.strict and schema.op.namespace != "c10d":
        raise UnsupportedOpError._for_op(schema.name, reason)
    with timeline.span(timeline.FALLBACKS, schema.name, reason):
        lent = {id(tensor): storages.lend(tensor) for tensor in ours}
        plain_args, plain_kwargs = (
            map_tensors(lambda t: lent.get(id(t), t), x) for x in (args, kwargs)
        )
        with torch_internals.redispatching(None):
            results = schema.call(*plain_args, **plain_kwargs)
    originals = {id(lent.get(id(tensor), tensor)): tensor for tensor in tensors}
    count_fallback(schema.name, reason)
    cell = storages.cell_of(ours[0]) if ours else None
    device = cell.device if cell else default

    def restore(result: torch.Tensor) -> torch.Tensor:
        if id(result) in originals or type(result) is not torch.Tensor or not is_ordinary(result):
            return originals.get(id(result), result)
        assert device is not None
        place = named.place_of(device, args, kwargs)
        wrapper = wrapped(result, storages.named_for(storage_of(result), place))
        storages.take_in(wrapper, device)
        return wrapper

    return map_tensors(restore, results)
