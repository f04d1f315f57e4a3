"""What calls on named devices need before they take the routes of any backend tensor: operands
from other devices, and for torch's CPU kernels aliases of their memory."""

import math
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.torch_internals import CPU, native, storage_of
from eagerbackend._frontend import placement
from eagerbackend._frontend.call import AtenCall, Handler
from eagerbackend._frontend.tensor import Tensor, device_of, is_named
from eagerbackend._runtime import storage as storages

LARGE_ELEMENTS = 1 << 18


def check_room(call: AtenCall) -> None:
    """As on a GPU of torch's own, a large tensor that is made from nothing has to fit at once."""
    size = call.args[0] if call.args and not call.tensors() else None
    if isinstance(size, list | tuple) and (count := math.prod(size)) >= LARGE_ELEMENTS:
        device, dtype = call.device(), call.kwargs.get("dtype") or torch.get_default_dtype()
        if device.state.live + count * dtype.itemsize > device.capacity():
            raise device.shortage(count * dtype.itemsize)


def gather(handler: Handler, call: AtenCall) -> Any:
    """Have `handler` take the call, with plain tensors for the operands that are elsewhere."""
    operands, asked = call.tensors(), call.kwargs.get("device")
    if asked == CPU:
        return call.run_on({id(t): storages.peek(t) for _, t in operands}, run_natively)
    if asked is not None and placement.is_name(asked):
        call = call._replace(default=placement.resolve(asked))
        device = call.default
        check_room(call)
    else:  # to torch, other backend tensors are on the CPU, so they follow as plain ones do
        device = next(device_of(t) for _, t in operands if is_named(t))
        operands = [(name, t) for name, t in operands if not is_named(t)]
    written = {id(t) for name, t in operands if name in call.schema.written}
    elsewhere = (t for _, t in operands if type(t) is Tensor and device_of(t) is not device)
    plain = {id(t): storages.peek(t) for t in elsewhere if id(t) not in written}
    return call.run_on(plain, handler) if plain else handler(call)


def run_natively(call: AtenCall) -> Any:
    """Run torch's CPU kernel, and give named operands what it has done to their aliases."""
    with native():
        if not call.is_named():
            return call.run()
        operands = [t for _, t in call.tensors() if is_named(t)]
        aliases = {id(t): storages.view_like(t, storage_of(t)) for t in operands}
        if placement.is_name(call.kwargs.get("device")):
            call = call._replace(kwargs=call.kwargs | {"device": CPU})
        try:
            return call.run_on(aliases, AtenCall.run)
        finally:
            for tensor in operands:
                _follow(tensor, aliases[id(tensor)])


def _follow(tensor: torch.Tensor, alias: torch.Tensor) -> None:
    """The kernel may have resized the alias, or pointed it at other memory."""
    memory = storage_of(alias)
    storage = storages.named_for(memory, tensor.device)
    if storage.nbytes() != memory.nbytes():
        storages.point_at(storage, memory)
    layouts = {(t.shape, t.stride(), t.storage_offset()) for t in (tensor, alias)}
    if storage is not storage_of(tensor) or len(layouts) > 1:
        torch_internals.set_layout(tensor, storage, alias)
