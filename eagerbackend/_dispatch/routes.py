"""Decides, once for each op, how its calls are handled."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import options, torch_internals
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.stats import count_fallback, counters
from eagerbackend._core.torch_internals import Op, make_subclass, native, storage_of
from eagerbackend._dispatch import (
    care,
    composites,
    cuda_exchange,
    fallback,
    fast_path,
    placement,
    record,
    tensor,
)
from eagerbackend._dispatch.binding import NeedsResize, NothingToCompute
from eagerbackend._dispatch.fast_path import Kind, Shortcut
from eagerbackend._dispatch.outsiders import is_ordinary
from eagerbackend._dispatch.schema import Args, Kwargs, Schema, map_tensors, tensors_in
from eagerbackend._dispatch.tensor import Tensor
from eagerbackend._engine import storage as storages
from eagerbackend._engine.flush import enforce_budgets, flush, lock, queue
from eagerbackend._graph import pending
from eagerbackend._runtime import registry
from eagerbackend._runtime.device import Device
from eagerbackend._runtime.pool import AdoptedBuffer

Route = Callable[[Args, Kwargs, Device | None], Any]

# Ops that only compute sizes, strides and offsets. A schema that says "view" is not enough.
_VIEWS = set(
    """_conj _neg_view _reshape_alias _unsafe_view alias as_strided detach diagonal expand permute
    select slice split split_with_sizes squeeze t transpose unbind unfold unsafe_split
    unsafe_split_with_sizes unsqueeze view view_as_complex view_as_real is_same_size is_set_to
    is_pinned""".split()
)
_ALLOCATIONS = set(
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided".split()
)
# Torch computes these from other aten ops that have kernels, so its own code is run.
_COMPOSED = {"binary_cross_entropy_with_logits", "ldexp"}
# The same, where that only pays because a fallback would be a round trip.
_COMPOSED_ON_GPU = {"diagonal_backward", "select_backward", "slice_backward", "diag_embed"}
_NATIVE_IS_FAST = "torch's own CPU kernel is at least as fast"


class Mode(torch_internals.DispatchMode):
    """Sends a thread's ops to `device`. With none it is as good as absent."""

    def __init__(self, device: Device | None) -> None:
        super().__init__()
        self.device = device

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way of hiding a mode imports dynamo, which takes seconds

    def __torch_dispatch__(
        self, func: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if types != _ONLY_OURS and (types or self.device is None):
            if any(kind is not Tensor and _has_own_dispatch(kind) for kind in types):
                return NotImplemented
            if self.device is None and Tensor not in types:
                return func(*args, **(kwargs or {}))
        if fast_path.is_undecided:
            fast_path.consider(_connections)
        route = _routes.get(id(func)) or _add_route(func)
        return route(args, kwargs or {}, self.device)


_ONLY_OURS = (Tensor,)
_routes: dict[int, Route] = {}  # by id, since an op's own hash is slow; its route keeps it alive


def _has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _add_route(op: Op) -> Route:
    schema = Schema(op)
    handler, shortcut = _choose(schema)
    route = _routes[id(op)] = functools.partial(handler, schema)
    if shortcut is not None and op.namespace == "aten" and not schema.outs:
        fast_path.offer(schema, shortcut)
    return route


def _choose(schema: Schema) -> tuple[Callable[..., Any], Shortcut | None]:
    op, base = schema.op, schema.base
    if composite := torch_internals.composite_kernel(op, implicit=True):  # under inference_mode
        shortcut = Shortcut(Kind.COMPOSED) if composites.is_sound(schema.name) else None
        return functools.partial(_composed, composites.guarded(schema.name, composite)), shortcut
    if op.namespace != "aten":
        return fallback.run_outside_aten, None
    if base in _VIEWS and not schema.outs:
        return _view, Shortcut(Kind.VIEW) if schema.returns_tensors else None
    if base in _SPECIAL and not schema.outs:
        return _SPECIAL[base], _SPECIAL_SHORTCUTS.get(_SPECIAL[base])
    if base in _ALLOCATIONS:
        return _allocate, Shortcut(Kind.ALLOCATION)
    if base in ("resize", "resize_as"):
        return _uncounted, None
    if base in _COMPOSED_ON_GPU and not schema.outs:
        composite = torch_internals.composite_kernel(op, implicit=False)
        assert composite is not None
        on_gpu = functools.partial(_composed, composite)
        return functools.partial(_only_on_gpu, on_gpu), _native_on_host(schema, _NATIVE_IS_FAST)
    if base.startswith("_foreach_") or base in _COMPOSED:
        composite = torch_internals.composite_kernel(op, implicit=False)
        if composite is not None:
            return functools.partial(_composed, composite), None
    if schema.rule is not None and schema.rule.gpu_only:
        shortcut = _native_on_host(schema, _NATIVE_IS_FAST)._replace(is_recorded=True)
        return functools.partial(_only_on_gpu, _recorded), shortcut
    if schema.rule is not None:
        return _recorded, _RECORDED
    if not schema.returns_tensors and not schema.written:
        return _read, None
    reason = "random numbers are drawn by torch" if schema.is_random else "there is no rule for it"
    return functools.partial(fallback.run, reason=reason), _native_on_host(schema, reason)


_RECORDED = Shortcut(Kind.COMPUTED, is_recorded=True)


def _native_on_host(schema: Schema, reason: str) -> Shortcut:
    only_reads = not schema.written and schema.base not in fallback.LAYOUT_ONLY
    return Shortcut(Kind.COMPUTED, reason if only_reads else None)


def _connections() -> dict[str, Any]:
    """What the fast path uses of the package."""
    return torch_internals.key_sets() | {
        "tensor_type": Tensor, "mode_type": Mode, "cell_type": pending.Cell,
        "segment_type": pending.Segment, "no_kernel": NoKernel, "options": options.current,
        "counters": counters, "queue": queue, "acquire": lock.acquire, "release": lock.release,
        "prepare": care.prepare, "submit": record.submit, "enforce_budgets": enforce_budgets,
        "attach": storages.attach, "flush": flush, "wrap": fallback.wrap,
        "count_fallback": count_fallback, "segment_ops": pending.SEGMENT_OPS,
        "total_ops": pending.TOTAL_OPS, "dead_bytes": pending.DEAD_BYTES,
        "small_bytes": storages.SMALL_BYTES, "adopted_buffer_type": AdoptedBuffer,
    }  # fmt: skip


def _recorded(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    try:
        return record.record(schema, args, kwargs, default)
    except NeedsResize as refusal:
        record.resize_out(refusal, args, kwargs)
        return _recorded(schema, args, kwargs, default)
    except NothingToCompute:
        reason = None
    except NoKernel as refusal:
        reason = str(refusal)
    return fallback.run(schema, args, kwargs, default, reason)


def _uncounted(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    return fallback.run(schema, args, kwargs, default, None)


def _allocate(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """Only the operand's layout matters, and the result has no values to send anywhere."""
    if schema.outs:
        return _uncounted(schema, args, kwargs, default)
    device = placement.choose(schema, args, kwargs, default)
    with native():
        result = schema.call(*args, **kwargs)
    if not is_ordinary(result) or kwargs.get("pin_memory"):
        return result
    defined = torch.are_deterministic_algorithms_enabled()  # then torch fills it
    storages.adopt(storage_of(result), device, has_values=defined)
    return make_subclass(Tensor, result)


def _view(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """The result shares the storage, and with it the cell. A view of a plain tensor stays plain."""
    with native():
        result = schema.call(*args, **kwargs)
        if type(args[0]) is not Tensor or result is args[0]:
            return result
        if type(result) is torch.Tensor:
            return make_subclass(Tensor, result)
        return map_tensors(functools.partial(make_subclass, Tensor), result)


def _read(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """An op that returns only Python values."""
    args = map_tensors(lambda t: storages.peek(t) if type(t) is Tensor else t, args)
    with native():
        return schema.call(*args, **kwargs)


def _composed(
    kernel: Callable[..., Any], schema: Schema, args: Args, kwargs: Kwargs, default: Device | None
) -> Any:
    device = next(filter(None, map(tensor.device_of, tensors_in(args))), default)
    with torch_internals.redispatching(Mode(device)):
        results = kernel(*args, **kwargs)
    if schema.base.startswith("_foreach_"):  # autograd leaves this to the kernel
        for name, value in schema.named(args, kwargs):
            if name in schema.written:
                torch_internals.bump_versions([t for t in value if not t.is_inference()])
    return results


def _only_on_gpu(
    route: Callable[..., Any], schema: Schema, args: Args, kwargs: Kwargs, default: Device | None
) -> Any:
    if registry.has_open_gpu and not placement.choose(schema, args, kwargs, default)._is_host:
        return route(schema, args, kwargs, default)
    return fallback.run(schema, args, kwargs, default, _NATIVE_IS_FAST)


def _lift_fresh(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """What `torch.tensor` made is ours to take; what `from_numpy` made has to keep its memory."""
    (fresh,) = args
    if default is None or type(fresh) is not torch.Tensor or not is_ordinary(fresh):
        return fresh
    storage = storage_of(fresh)
    if not storage.resizable() or torch_internals.tensors_using(storage) > 1:
        return fresh
    storages.adopt(storage, default)
    return make_subclass(Tensor, fresh)


def _set(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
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


def _copy(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """A copy into plain memory, or between devices, is a transfer and not a kernel."""
    target, source = args[:2]
    if schema.in_place and type(target) is not Tensor:
        return _read(schema, args, kwargs, default)
    if any(isinstance(t, torch.Tensor) and t.is_neg() for t in (target, source)):
        return fallback.run(schema, args, kwargs, default, "an operand is lazily negated")
    if type(source) is Tensor and tensor.device_of(source) is not tensor.device_of(target):
        args = (target, storages.peek(source), *args[2:])
    return _recorded(schema, args, kwargs, default)


def _clone(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    source = args[0]
    if source.is_neg():
        return fallback.run(schema, args, kwargs, default, "an operand is lazily negated")
    place = kwargs.get("device")
    if place is not None and cuda_exchange.is_direct(tensor.device_of(source), place):
        staged = _recorded(schema, args, kwargs | {"device": source.device}, default)
        return cuda_exchange.to_native(staged, place)
    if source.dtype is torch.uint8 and source.shape == _generator_state_shape():
        # A generator reads its state straight from memory, so the copy cannot be left pending.
        return _uncounted(schema, args, kwargs, default)
    return _recorded(schema, args, kwargs, default)


@functools.cache
def _generator_state_shape() -> torch.Size:
    return torch.get_rng_state().shape


def _sequence(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """New bounds make a new signature, so it runs alone and leaves other ops their cached plan."""
    whole = schema.base == "arange" and all(type(x) in (int, float) and x % 1 == 0 for x in args)
    if not (whole or options.current.strict):
        return fallback.run(schema, args, kwargs, default, "torch's own rounding is kept")
    result = _recorded(schema, args, kwargs, default)
    if (cell := storages.cell_of(result)) is not None:
        with lock:
            storages.compute(cell, "new sequence")
    return result


_SPECIAL = {
    "arange": _sequence,
    "linspace": _sequence,
    "lift_fresh": _lift_fresh,
    "set": _set,
    "copy": _copy,
    "clone": _clone,
    "_to_copy": _clone,
}
_SPECIAL_SHORTCUTS = {_copy: _RECORDED, _clone: _RECORDED, _lift_fresh: Shortcut(Kind.FRESH)}

_ABSENT = Mode(None)


def _subclass_dispatch(cls: type, func: Op, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    return _ABSENT.__torch_dispatch__(func, types, args, kwargs)


tensor.Tensor.__torch_dispatch__ = classmethod(_subclass_dispatch)  # type: ignore[assignment]
torch_internals.hide_from_dynamo(Mode.__torch_dispatch__)
torch_internals.hide_from_dynamo(_subclass_dispatch)
