"""The table of ops whose calls a GPU computes from other aten calls. A host keeps its own route."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from eagerbackend._core.errors import NoKernel
from eagerbackend._core.torch_internals import CPU, composite_kernel, native, storage_of
from eagerbackend._devices.device import Device
from eagerbackend._frontend import fallback, handlers
from eagerbackend._frontend.binding.stand_ins import miniatures
from eagerbackend._frontend.call import AtenCall, Handler
from eagerbackend._frontend.composed.composing import composed
from eagerbackend._frontend.schema import Args, Kwargs, Schema, map_tensors, tensors_in
from eagerbackend._frontend.tensor import is_ordinary
from eagerbackend._ir.overlap import overlaps_itself
from eagerbackend._ops.rule import require
from eagerbackend._runtime import storage as storages

MISFIT = "its operands do not fit together"
BAD_DATA = "its data did not pass the check for errors"


class Decomposition(NamedTuple):
    """`compute` gets a call's arguments but for its outs, and may `require` what it needs.

    trial: torch's kernel first judges the call on miniature operands, which keep sizes up to 4 and
        the order of the others. This turns their positional arguments into the ones to try. With
        None, `compute` has to decline all that torch rejects.
    applies: given the same arguments, false for a call that takes the op's usual route.
    on_host: a host tries it too, and takes the usual route if it declines.
    native_is_fast: on a host the op counts as a library call.
    """

    compute: Callable[..., Any]
    trial: Callable[..., Args] | None = lambda *args: args
    applies: Callable[..., bool] = lambda *args, **kwargs: True
    on_host: bool = False
    native_is_fast: bool = False


# By "name" or "name.overload". The out= form of an op shares its entry, and so does the in-place
# form unless "name_" has one.
_TABLE: dict[str, Decomposition] = {}

F = TypeVar("F", bound=Callable[..., Any])


def decomposition(names: str, **traits: Any) -> Callable[[F], F]:
    def register(compute: F) -> F:
        _TABLE.update(dict.fromkeys(names.split(), Decomposition(compute, **traits)))
        return compute

    return register


def as_in_torch(names: str, **traits: Any) -> None:
    """For ops that torch itself writes in other aten ops. Their code makes its own checks."""
    for name in names.split():
        base, _, only = name.partition(".")
        packet = getattr(torch.ops.aten, base)
        for overload in [only] if only else packet.overloads():
            kernel = composite_kernel(op := getattr(packet, overload), implicit=False)
            if kernel is not None and not Schema(op).outs:
                _TABLE[f"{base}.{overload}"] = Decomposition(kernel, trial=None, **traits)


def require_apart(x: torch.Tensor, *others: Any) -> None:
    """Torch raises for most targets that are not."""
    is_apart = all(storage_of(x) is not storage_of(t) for t in tensors_in(others))
    require(is_apart, "its target overlaps another operand")
    require(not overlaps_itself(storages.layout_of(x)), "its target overlaps itself")


def _entry(name: str, schema: Schema) -> Decomposition | None:
    return _TABLE.get(f"{name}.{schema.full_name[1] or 'default'}") or _TABLE.get(name)


def find(schema: Schema) -> Decomposition | None:
    if schema.op.namespace != "aten":
        return None
    return (schema.in_place and _entry(f"{schema.base}_", schema)) or _entry(schema.base, schema)


def handle(entry: Decomposition, usual: Handler, call: AtenCall) -> Any:
    if not (Device.has_gpu or entry.on_host):
        return usual(call)
    args = tuple(call.schema.with_defaults(call.args))
    if not entry.applies(*args, **_inputs(call)):
        return usual(call)
    is_host = call.device().target.is_host
    if is_host and not entry.on_host:
        return usual(call)
    try:
        return _computed(entry, call._replace(args=args))
    except NoKernel as refusal:
        reason = str(refusal)
    except IndexError:  # so that it is raised in this op's words
        reason = BAD_DATA
    return usual(call) if is_host else fallback.run(call, reason)


def _computed(entry: Decomposition, call: AtenCall) -> Any:
    schema, operands = call.schema, [tensor for _, tensor in call.tensors()]
    require(all(map(is_ordinary, operands)), "an operand is not a dense CPU tensor")
    require(call.kwargs.get("layout") in (None, torch.strided), "its result is not strided")
    require(not call.kwargs.get("pin_memory"), "its result is pinned")
    if entry.trial is not None:
        _try(entry.trial, call, operands)
    targets = [call.kwargs[name] for name in schema.outs]
    if schema.in_place and _entry(f"{schema.base}_", schema) is None:
        targets = [call.args[0]]
    if not targets:
        return composed(entry.compute, call)
    for target in targets:
        others = [*operands]
        others.pop([t is target for t in operands].index(True))
        require_apart(target, others)
    compute = functools.partial(_into, targets, entry.compute)
    return composed(compute, call._replace(kwargs=_inputs(call), default=call.device()))


def _inputs(call: AtenCall) -> Kwargs:
    """Its keyword arguments. The out of a factory stands for those that say what to make."""
    schema = call.schema
    inputs = {name: value for name, value in call.kwargs.items() if name not in schema.outs}
    if schema.outs and schema.base in ("arange", "linspace", "logspace"):
        out = call.kwargs[schema.outs[0]]
        inputs |= {"dtype": out.dtype, "device": out.device}
    return inputs


def _try(trial: Callable[..., Args], call: AtenCall, operands: list[torch.Tensor]) -> None:
    schema = call.schema
    with native():
        small = dict(zip(map(id, operands), miniatures(operands), strict=True))
        args, kwargs = map_tensors(lambda t: small[id(t)], (call.args, call.kwargs))
        kwargs |= {name: kwargs[name].new_empty(0) for name in schema.outs}
        kwargs |= {"device": CPU} if "device" in kwargs else {}
        try:
            schema.call(*trial(*args), **kwargs)
        except Exception as error:
            # An invalid call raises when it runs, so only a valid one ever shows this reason.
            reason = f"it could not be tried on stand-in operands ({error})"
            raise NoKernel(reason) from None


def _into(
    targets: list[torch.Tensor], compute: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    pairs = list(zip(targets, tensors_in(compute(*args, **kwargs)), strict=True))
    for target, result in pairs:
        require(target.dtype == result.dtype, "the dtype of out changes the computation")
        require(target.shape == result.shape or not target.numel(), "out is resized")
    for target, result in pairs:
        if target.shape != result.shape:
            handlers.resize_out(target, storages.layout_of(result))
        target.copy_(result)
    return targets[0] if len(targets) == 1 else tuple(targets)
