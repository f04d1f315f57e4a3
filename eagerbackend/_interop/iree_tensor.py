"""Tensors whose torch device is ``iree:N``.

Torch's CPU kernels and views only take CPU tensors, so such a tensor is a shell. Its storage refers
to an ordinary backend storage, and each op runs on backend tensors that have the shells' layouts.
"""

import copy
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.torch_internals import (
    Op,
    make_wrapper,
    redispatching,
    storage_of,
)
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend import addresses, composites, routes
from eagerbackend._frontend import tensor as tensors
from eagerbackend._frontend.copying import copy_to
from eagerbackend._frontend.schema import Args, Kwargs, Schema, map_tensors, tensors_in
from eagerbackend._frontend.tensor import Tensor, device_of, unnamed
from eagerbackend._interop import accelerator_ops, current_device
from eagerbackend._runtime import storage as storages

_aten = torch.ops.aten
_CPU = torch.device("cpu")
_COPIES_STORAGES = "torch.distributed.checkpoint."  # and a shell's holds no values
_schema = functools.cache(Schema)


def _on_inner(name: str) -> Callable[..., Any]:
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        inner = unnamed(self).requires_grad_(self.requires_grad and name == "numpy")
        return getattr(inner, name)(*args, **kwargs)

    return method


class NamedTensor(Tensor):
    __module__ = "eagerbackend"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Op, types: Any, args: Args = (), kwargs: Any = None
    ) -> Any:
        return dispatch(func, *args, **(kwargs or {}))

    tolist, item = map(_on_inner, ("tolist", "item"))
    __bool__, __int__, __index__ = map(_on_inner, ("__bool__", "__int__", "__index__"))
    __float__, __complex__ = map(_on_inner, ("__float__", "__complex__"))
    numpy = _on_inner("numpy")
    # As on any device but the CPU, torch refuses these.
    __dlpack__ = torch.Tensor.__dlpack__
    apply_, map_, map2_ = torch.Tensor.apply_, torch.Tensor.map_, torch.Tensor.map2_

    def untyped_storage(self) -> Any:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(_COPIES_STORAGES):
            return storage_of(self)
        addresses.hand_out(storage := tensors.backend_storage(self), "untyped_storage")
        return storage

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        if not self.is_leaf:
            return torch.Tensor.__deepcopy__(self, memo)  # raises
        inner = memo[id(self), "inner"] = unnamed(self)  # kept, since `memo` goes by id
        twin = memo[id(self)] = named(copy.deepcopy(inner, memo)).requires_grad_(self.requires_grad)
        if not tensors.is_parameter(self):
            twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def named(inner: torch.Tensor) -> torch.Tensor:
    """The shell for a backend tensor on a registered device. Any other tensor is left as it is."""
    device = device_of(inner) if type(inner) is Tensor else None
    if device is None or device not in registry.torch_devices:
        return inner
    place = torch.device(registry.TORCH_TYPE, registry.torch_devices.index(device))
    shell = make_wrapper(NamedTensor, (0,), dtype=inner.dtype, device=place)
    _point_at(shell, inner)
    return shell


def _point_at(shell: torch.Tensor, inner: torch.Tensor) -> None:
    """Views of one backend storage get one shell storage, since torch looks for aliases there."""
    storage = storage_of(inner)
    outer = getattr(storage, "_outer", lambda: None)()
    if outer is None:
        size = (storage.nbytes(),)
        outer = storage_of(make_wrapper(NamedTensor, size, dtype=torch.uint8, device=shell.device))
        outer.data_ptr = lambda: addresses.hand_out(storage, "data_ptr")
        outer._inner, storage._outer = storage, weakref.ref(outer)
    torch_internals.set_layout(shell, outer, inner)
    torch_internals.copy_lazy_signs(inner, shell)


def dispatch(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """Run an op that has a shell among its operands, or whose `device` is ``iree``."""
    if composite := _composite(op) or accelerator_ops.substitute(op, args):
        with redispatching(None):
            return composite(*args, **kwargs)
    if op is _aten.record_stream.default:  # a device has one stream
        return None
    if op is _aten._copy_from.default:
        op, args = _aten.copy_.default, (args[1], args[0])
    schema = _schema(op)
    operands = [(name, t) for name, value in schema.named(args, kwargs) for t in tensors_in(value)]
    shells = {id(t): t for _, t in operands if type(t) is NamedTensor}
    written = [t for name, t in operands if name in schema.written]
    inner = {key: unnamed(shell) for key, shell in shells.items()}
    device = next(map(device_of, inner.values()), None)
    for _, t in operands:  # to torch these are CPU tensors, so they follow as plain ones do
        elsewhere = shells and type(t) is Tensor and device_of(t) is not device
        if elsewhere and not any(t is target for target in written):
            inner[id(t)] = storages.peek(t)
    args, kwargs = map_tensors(lambda t: inner.get(id(t), t), (args, kwargs))
    args = tuple(getattr(x, "_inner", x) if torch.is_storage(x) else x for x in args)
    results = _run(op, args, kwargs, device)

    for target in (t for t in written if id(t) in shells):
        if _layout(inner[id(target)]) != _layout(target):
            _point_at(target, inner[id(target)])
        if schema.base.startswith("_foreach_") and not target.is_inference():
            torch_internals.bump_versions([target])
    originals = {id(inner.get(id(t), t)): t for _, t in operands}

    def outer(result: torch.Tensor) -> torch.Tensor:
        if id(result) in originals:
            return originals[id(result)]
        if op.is_view:  # it is an inference tensor if its base is, whatever the mode
            with torch.inference_mode(operands[0][1].is_inference()):
                return named(result)
        return named(result)

    if op is _aten._pack_padded_sequence.default:  # its batch sizes stay on the host
        return outer(results[0]), copy_to(results[1], None)
    return map_tensors(outer, results)


@functools.cache
def _composite(op: Op) -> Callable[..., Any] | None:
    kernel = torch_internals.composite_kernel(op, implicit=True)
    return composites.reading_operands(str(op), kernel) if kernel else None


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    storage = tensors.backend_storage(tensor)
    return tensor.shape, tensor.stride(), tensor.storage_offset(), id(storage)


def _run(op: Op, args: Args, kwargs: Kwargs, device: Device | None) -> Any:
    asked = kwargs.get("device")
    if asked is None or asked.type not in ("cpu", registry.TORCH_TYPE):
        with redispatching(routes.Mode(device)):
            return op(*args, **kwargs)
    target = None if asked.type == "cpu" else registry.resolve(current_device.with_index(asked))
    kwargs = kwargs | {"device": _CPU, "pin_memory": None}
    if op is _aten._to_copy.default and _only_moves(args[0], kwargs, target):
        return copy_to(args[0], target)
    with redispatching(routes.Mode(target or device)):
        results = op(*args, **kwargs)
    return map_tensors(lambda t: t if device_of(t) is target else copy_to(t, target), results)


def _only_moves(source: torch.Tensor, kwargs: Kwargs, target: Device | None) -> bool:
    same_dtype = kwargs.get("dtype") in (None, source.dtype)
    same_order = kwargs.get("memory_format") in (None, torch.preserve_format)
    return same_dtype and same_order and device_of(source) is not target


torch_internals.hide_from_dynamo(dispatch)
