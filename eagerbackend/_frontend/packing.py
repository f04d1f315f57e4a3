"""A transfer moves a whole stretch of memory. So a view that holds little of that stretch is first
packed into a dense tensor, on the side where its values are."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch

from eagerbackend._core import options
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.torch_internals import make_subclass, native, storage_of
from eagerbackend._devices.device import Device
from eagerbackend._frontend.call import AtenCall, Handler
from eagerbackend._frontend.recording import foreign, record
from eagerbackend._frontend.schema import Schema
from eagerbackend._frontend.tensor import Tensor, device_of, is_ordinary, pending
from eagerbackend._ir.overlap import overlaps_itself
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime import thin_views

_COPY = Schema(torch.ops.aten.copy_.default)
# What these give depends on more of the storage than the view shows.
_SEE_THE_STORAGE = ("as_strided", "set", "resize", "_resize", "_reshape_alias")


def recorded(call: AtenCall) -> Any:
    """`record`, which uploads all that an operand in foreign memory spans."""
    operands = call.tensors() if Device.has_gpu else ()
    thin = {id(t) for _, t in operands if _is_thin_and_foreign(t)}
    if not thin or call.device().target.is_host:
        return record.record(call)
    call = call._replace(default=call.device())
    return _on_copies(record.record, call, thin, _packed_on_host, _unpack_on_host)


def natively(run: Handler, call: AtenCall) -> Any:
    """`run` a fallback, which downloads the whole storage of each operand on a GPU."""
    remote = [t for _, t in call.tensors() if _is_on_gpu_alone(t)]
    held = Counter[int]()
    for tensor in remote:
        held[id(storage_of(tensor))] += thin_views.held_bytes(tensor)
    stored = ((id(tensor), storage_of(tensor)) for tensor in remote)
    small = {key for key, s in stored if thin_views.is_wasteful(s.nbytes(), held[id(s)])}
    return _on_copies(run, call, small, _packed_on_device, _copy_on_device)


def without_values(run: Handler, call: AtenCall) -> Any:
    """`run` a call whose results are empty. Of its operands, only indices can make it fail."""
    operands = [t for _, t in call.tensors()] if Device.has_gpu else []
    if call.schema.written or all(t.numel() for t in operands):
        return run(call)
    unread = (t for t in operands if t.is_floating_point() and _is_on_gpu_alone(t))
    device = call.device()
    blanks: dict[int, torch.Tensor] = {
        id(t): pending(device, t.device, t.dtype, t.shape, t.stride()) for t in unread
    }
    return call.run_on(blanks, run)


def _is_thin_and_foreign(tensor: torch.Tensor) -> bool:
    is_dense = not is_ordinary(tensor) or tensor.is_contiguous()
    return not is_dense and foreign.is_foreign(tensor) and thin_views.is_thin(tensor)


def _is_on_gpu_alone(tensor: torch.Tensor) -> bool:
    cell = storages.cell_of(tensor) if type(tensor) is Tensor else None
    return cell is not None and not (cell.device.target.is_host or cell.attached)


def _packed_on_host(view: torch.Tensor) -> torch.Tensor:
    plain = storages.peek(view) if type(view) is Tensor else view
    with native():
        return thin_views.packed(plain)


def _unpack_on_host(view: torch.Tensor, dense: torch.Tensor) -> None:
    memory = storages.lend(view)
    with native():
        memory.copy_(dense)


def _packed_on_device(view: torch.Tensor) -> torch.Tensor | None:
    if options.current.verify:  # it would read the view, to check the copy
        return None
    # Torch has other kernels for contiguous tensors, which draw other random numbers.
    spacing = 1 if view.is_contiguous() else 2
    with native():
        own = make_subclass(Tensor, thin_views.unexpanded(view))
        strides = [spacing * stride for stride in torch.empty_like(own, device="meta").stride()]
    device = device_of(view)
    assert device is not None
    try:
        _copy_on_device(dense := pending(device, view.device, own.dtype, own.shape, strides), own)
    except NoKernel:
        return None
    with native():
        expanded: torch.Tensor = make_subclass(Tensor, dense.expand(view.shape))
    return expanded


def _copy_on_device(target: torch.Tensor, source: torch.Tensor) -> None:
    record.record(AtenCall(_COPY, (target, source), {}, None))


def _on_copies(
    run: Handler,
    call: AtenCall,
    chosen: Collection[int],
    pack: Callable[[torch.Tensor], torch.Tensor | None],
    unpack: Callable[[torch.Tensor, torch.Tensor], None],
) -> Any:
    """`chosen` are the ids of the operands to replace, wherever the op cannot tell."""
    schema = call.schema
    if not chosen or schema.op.is_view or schema.base.startswith(_SEE_THE_STORAGE):
        return run(call)
    operands = [(name, t) for name, t in call.tensors() if is_ordinary(t)]
    users = Counter(id(storage_of(t)) for _, t in operands)
    written = [(name, t) for name, t in operands if name in schema.written]
    left = {  # torch may resize an `out`, and it looks for overlaps with a target
        id(storage_of(t))
        for name, t in written
        if name in schema.outs
        or users[id(storage_of(t))] > 1
        or overlaps_itself(storages.layout_of(t))
    }
    views = {id(t): t for _, t in operands if id(t) in chosen and id(storage_of(t)) not in left}
    copies = {key: dense for key, view in views.items() if (dense := pack(view)) is not None}
    results = call.run_on(copies, run)
    for view in (t for _, t in written if id(t) in copies):
        unpack(view, copies[id(view)])
    return results
