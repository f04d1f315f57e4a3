"""The ways in which a call can be handled."""

import functools
from typing import Any

import torch

from eagerbackend._core import options, torch_internals
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.torch_internals import make_subclass, native, storage_of
from eagerbackend._devices.device import Device
from eagerbackend._frontend import copying, fallback, named, packing, placement, tensor
from eagerbackend._frontend.binding.builder import NATIVE_IS_FAST, NeedsResize
from eagerbackend._frontend.call import AtenCall, Handler
from eagerbackend._frontend.schema import map_tensors, tensors_in
from eagerbackend._frontend.tensor import Tensor, is_ordinary
from eagerbackend._ir.recipe import Layout
from eagerbackend._runtime import storage as storages


def recorded(call: AtenCall) -> Any:
    try:
        return packing.recorded(call)
    except NeedsResize as refusal:
        resize_out(call.tensors()[refusal.operand][1], refusal.layout)
        return recorded(call)
    except NoKernel as refusal:
        reason = str(refusal)
    return fallback.run(call, reason) if reason else packing.without_values(uncounted, call)


def resize_out(out: torch.Tensor, layout: Layout) -> None:
    """Give an empty ``out=`` tensor the layout that native torch would."""
    with torch_internals.redispatching(None):
        out.resize_(layout.shape).as_strided_(layout.shape, layout.strides)


def on_gpu(handler: Handler, call: AtenCall) -> Any:
    """A host leaves the op to torch."""
    if Device.has_gpu and not call.device().target.is_host:
        return handler(call)
    return fallback.run(call, NATIVE_IS_FAST)


def uncounted(call: AtenCall) -> Any:
    return fallback.run(call, None)


def resize(call: AtenCall) -> Any:
    """Torch's ``out=`` forms ask for the shape that a tensor has, which needs no transfer."""
    x, size = call.args
    is_unchanged = list(x.shape) == size and call.kwargs.get("memory_format") is None
    return x if is_unchanged else uncounted(call)


def allocate(call: AtenCall) -> Any:
    """Only the operand's layout matters, and the result has no values to send anywhere."""
    device, result = call.device(), named.run_natively(call)
    if not is_ordinary(result) or call.kwargs.get("pin_memory"):
        return result
    defined = torch.are_deterministic_algorithms_enabled()  # then torch fills it
    storage = storages.named_for(storage_of(result), call.place_on(device))
    storages.adopt(storage, device, has_values=defined)
    return tensor.wrapped(result, storage)


def view(call: AtenCall) -> Any:
    """The result shares the storage, and with it the cell. A view of a plain tensor stays plain."""
    with native():
        base, result = call.args[0], call.run()
        if type(base) is not Tensor or result is base:
            return result
        return map_tensors(functools.partial(make_subclass, Tensor), result)


def read(call: AtenCall) -> Any:
    """An op that returns only Python values."""
    plain = {id(t): storages.peek(t) for _, t in call.tensors() if type(t) is Tensor}
    return call.run_on(plain, named.run_natively)


def count_up(call: AtenCall) -> Any:
    """A counter, such as an optimizer's, is read at once, so it stays a number on the host."""
    operands = tensors_in(call.args)
    cells = [storages.cell_of(t) for t in operands if type(t) is Tensor]
    is_on_host = all(cell and cell.attached and not cell.readers for cell in cells)
    is_counter = is_on_host and not any(t.dim() for t in operands)
    return (uncounted if is_counter else recorded)(call)


def lift_fresh(call: AtenCall) -> Any:
    """What `torch.tensor` made is ours to take; what `from_numpy` made has to keep its memory."""
    (fresh,) = call.args
    return fresh if call.default is None else tensor.taken_if_alone(call.default, fresh)


def set_(call: AtenCall) -> Any:
    target, *args = call.args
    device = tensor.device_of(target)
    if tensor.is_named(target) and args and _views_in_place(target, *args):
        return target
    for source in filter(tensor.device_of, tensors_in(args)):
        if device is None:
            storages.share(source, resizable=True)
        else:
            storages.settle(source)
    if tensor.is_named(target):
        for source in filter(torch.is_storage, args):
            storages.settle(source)
        args = [storages.alias_of(x) if torch.is_storage(x) else x for x in args]
    result = named.run_natively(call._replace(args=(target, *args)))
    if device is not None:
        storages.take_in(target, device)
    return result


def _views_in_place(target: torch.Tensor, source: Any, *layout: Any) -> bool:
    """Make `target` a view of a storage that is on its device and is large enough, as it lies."""
    if (
        not (torch.is_storage(source) and storages.has_cell(source))
        or source.device != target.device
    ):
        return False
    with native():
        stand_in = torch.UntypedStorage(source.nbytes(), device="meta")
        model = torch.empty(0, dtype=target.dtype, device="meta").set_(stand_in, *layout)
    if fits := stand_in.nbytes() == source.nbytes():
        torch_internals.set_layout(target, source, model)
    return bool(fits)


def copy(call: AtenCall) -> Any:
    """A copy into plain memory, or between devices, is a transfer and not a kernel."""
    target, source, *rest = call.args
    if call.schema.in_place and type(target) is not Tensor:
        return read(call)
    if call.schema.in_place and _is_same_view(target, source):
        return target  # the last step of `x[key] += y`
    if type(source) is Tensor and tensor.device_of(source) is not tensor.device_of(target):
        call = call._replace(args=(target, storages.peek(source), *rest))
    return recorded(call)


def _is_same_view(a: torch.Tensor, b: Any) -> bool:
    def view(t: torch.Tensor) -> tuple[Any, ...]:
        return t.dtype, t.shape, t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()

    is_on_same_storage = type(a) is type(b) and storage_of(a) is storage_of(b)
    return is_on_same_storage and view(a) == view(b)


def convert(call: AtenCall) -> Any:
    (source,), kwargs = call.args, call.kwargs
    place: Any = kwargs.get("device")
    if place is not None and place.type == "meta":  # no values are needed
        return named.run_natively(call)
    if placement.is_name(place) and type(source) is not Tensor and is_ordinary(source):
        same_dtype = kwargs.get("dtype") in (None, source.dtype)
        same_order = kwargs.get("memory_format") in (None, torch.preserve_format)
        if same_dtype and same_order and source.nbytes > storages.SMALL_BYTES:
            return copying.copy_to(source, device := call.device(), call.place_on(device))
        return uncounted(call)  # a small one stays on the host too, where a check takes no wait
    if place is not None and copying.is_on_same_gpu(tensor.device_of(source), place):
        staged = recorded(call._replace(kwargs=kwargs | {"device": source.device}))
        return copying.to_cuda_tensor(staged, place)
    return recorded(call)


def sequence(call: AtenCall) -> Any:
    """Other bounds than integers are part of the signature. Such a sequence runs alone, and leaves
    other ops their programs. A bundle has no kernel for one, as the host can make it at once."""
    base, args = call.schema.base, call.args
    whole = base == "arange" and all(type(x) in (int, float) and x % 1 == 0 for x in args)
    is_on_gpu = call.device().target.is_gpu and options.current.bundle is None
    if not (whole or is_on_gpu or options.current.strict):
        return fallback.run(call, "torch's own rounding is kept")
    result = recorded(call)
    if not (whole and all(type(x) is int for x in args)):
        storages.compute(result, "new sequence")
    return result
