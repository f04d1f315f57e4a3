"""Decides, once for each op, how its calls are handled."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from eagerbackend._core import torch_internals
from eagerbackend._core.torch_internals import Op
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend import composed, dispatch, fallback, handlers, matcher, named, sparse
from eagerbackend._frontend.binding.builder import NATIVE_IS_FAST
from eagerbackend._frontend.call import AtenCall, Handler
from eagerbackend._frontend.composed import (
    accelerator_ops,
    composing,
    composites,
    counter_random,
    decompositions,
    drawing,
    joining,
    own_ops,
)
from eagerbackend._frontend.matcher import Kind, Shortcut
from eagerbackend._frontend.schema import Args, Kwargs, Schema
from eagerbackend._ops.library_calls import is_linear_algebra

for _module in pkgutil.iter_modules(composed.__path__):  # each registers its decompositions
    importlib.import_module(f"{composed.__name__}.{_module.name}")

_FAST_NAMESPACES = "aten", "profiler", own_ops.NAMESPACE
_NO_RULE = "there is no rule for it"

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
_SPECIAL = {"arange": handlers.sequence, "linspace": handlers.sequence, "set": handlers.set_}
_COPIES = {"clone": composing.clone, "copy": handlers.copy, "_to_copy": handlers.convert}
_MAY_TAKE_MASKS = "aten.index.Tensor", "aten.index_put_.default", "aten._index_put_impl_.default"
# Torch computes these from other aten ops that have kernels, so its own code is run.
_COMPOSED = set(
    """binary_cross_entropy_with_logits diagonal_backward select_backward slice_backward
    diag_embed select_scatter slice_scatter diagonal_scatter as_strided_scatter block_diag
    _chunk_cat _unsafe_masked_index dist rot90 _trilinear _euclidean_dist
    rrelu_with_noise_backward""".split()
)
_COMPOSED |= {f"{view}_copy" for view in _VIEWS}


@dispatch.route_for.register
def _route_for(op: Op) -> dispatch.Route:
    schema = Schema(op)
    is_composite = torch_internals.composite_kernel(op, implicit=True) is not None
    handler, shortcut = _choose(schema)
    if entry := decompositions.find(schema):
        if entry.native_is_fast:
            handler = functools.partial(fallback.run, reason=NATIVE_IS_FAST)
            shortcut = _native_on_host(schema, NATIVE_IS_FAST)
        handler = functools.partial(decompositions.handle, entry, handler)
        shortcut = None if shortcut and shortcut.kind is Kind.COMPOSED else shortcut
    if schema.list_limits is not None:
        handler = functools.partial(joining.join, handler)
    if op in accelerator_ops.SUBSTITUTES:
        handler = functools.partial(composing.off_the_cpu, handler)
        shortcut = shortcut if schema.rule or is_composite else None
    is_offered = shortcut and (shortcut.kind is Kind.COMPUTED or not schema.outs)
    if shortcut and is_offered and op.namespace in _FAST_NAMESPACES:
        matcher.offer(schema, shortcut)

    def route(args: Args, kwargs: Kwargs, default: Device | None) -> Any:
        if matcher.is_undecided:
            matcher.consider()
        call = AtenCall(schema, args, kwargs, default)
        if registry.torch_devices and not is_composite and sparse.is_involved(call):
            return sparse.handle(call)
        if not is_composite and call.is_named():
            return named.gather(handler, call)
        return handler(call)

    return route


def _choose(schema: Schema) -> tuple[Handler, Shortcut | None]:
    op, base = schema.op, schema.base
    if composite := torch_internals.composite_kernel(op, implicit=True):  # under inference_mode
        return _composition(schema, composite)
    if op.namespace == "profiler" and "Tensor" not in schema.text:  # optimizers call these
        return fallback.run_outside_aten, Shortcut(Kind.PASSED)
    if op.namespace == own_ops.NAMESPACE:
        return handlers.recorded, _recorded(schema)
    if op.namespace != "aten":
        return fallback.run_outside_aten, None
    if base in _VIEWS and not schema.outs:
        return handlers.view, Shortcut(Kind.VIEW) if schema.returns_tensors else None
    if base in _SPECIAL and not schema.outs:
        return _SPECIAL[base], _recorded(schema) if base == "arange" else None
    if base in _COPIES and not schema.outs:
        kind = Kind.CONVERTED if base == "_to_copy" else Kind.COMPUTED
        return _COPIES[base], _recorded(schema, kind)
    if base == "lift_fresh":
        return handlers.lift_fresh, Shortcut(Kind.FRESH)
    if base in _ALLOCATIONS and not schema.outs:
        return handlers.allocate, Shortcut(Kind.ALLOCATION)
    if schema.name == "aten.resize_.default":
        return handlers.resize, None
    if base in ("resize", "resize_as", *_ALLOCATIONS):
        return handlers.uncounted, None
    if base == "ldexp" and (composite := torch_internals.composite_kernel(op, implicit=False)):
        return functools.partial(composing.ldexp, composite), None
    if base.startswith("_foreach_") or (base in _COMPOSED and not schema.outs):
        composite = torch_internals.composite_kernel(op, implicit=False)
        if composite is not None:
            return _composition(schema, composite)
    if schema.name == "aten.addbmm.default":
        return composing.summed_products, None
    if schema.name in _MAY_TAKE_MASKS:
        return handlers.recorded, _recorded(schema, Kind.INDEXED)
    rule = schema.rule
    if rule and rule.native_on_host and not (rule.beats_native or schema.is_library_call):
        return _on_gpu(schema, handlers.recorded, is_recorded=True)
    if base in ("add", "sub") and schema.in_place:
        return handlers.count_up, _recorded(schema, Kind.COUNTING)
    if rule is not None or schema.is_library_call:
        return handlers.recorded, _recorded(schema)
    if not schema.returns_tensors and not schema.written:
        return handlers.read, None
    if schema.is_random:
        shortcut = _native_on_host(schema, drawing.TORCH_DRAWS, Kind.DRAWN)
        keyed = counter_random.FOR_MATCHER.get(schema.full_name[0])
        return drawing.draw, shortcut._replace(keyed=keyed)
    no_rule = functools.partial(fallback.run, reason=_NO_RULE)
    if is_linear_algebra(base):
        return _on_gpu(schema, no_rule)
    return no_rule, _native_on_host(schema, _NO_RULE)


def _composition(schema: Schema, kernel: Callable[..., Any]) -> tuple[Handler, Shortcut | None]:
    handler = functools.partial(composing.composed, composites.guarded(schema.name, kernel))
    kind = Kind.ATTENDING if schema.op is accelerator_ops.ATTENTION else Kind.COMPOSED
    shortcut = Shortcut(kind, written=composing.unversioned(schema))
    return handler, shortcut if composites.is_sound(schema.name) else None


def _on_gpu(
    schema: Schema, handler: Handler, *, is_recorded: bool = False
) -> tuple[Handler, Shortcut]:
    shortcut = _native_on_host(schema, NATIVE_IS_FAST)._replace(is_recorded=is_recorded)
    return functools.partial(handlers.on_gpu, handler), shortcut


def _recorded(schema: Schema, kind: Kind = Kind.COMPUTED) -> Shortcut:
    return Shortcut(kind, is_recorded=True, written=schema.written)


def _native_on_host(schema: Schema, reason: str, kind: Kind = Kind.COMPUTED) -> Shortcut:
    is_unusual = schema.base in (*fallback.LAYOUT_ONLY, *fallback.RESIZING) or schema.returns_lists
    return Shortcut(kind, None if is_unusual else reason, written=schema.written)
