"""Puts tensors of a class that has no dispatch of its own, such as torchvision's images, on named
devices. There they are of a *twin*: a subclass that hands each op on to the backend's class."""

import copy
import functools
import inspect
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.nn_internals import map_nested_tensors
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._frontend import reshaping
from eagerbackend._frontend.subclasses import has_own_dispatch
from eagerbackend._frontend.tensor import Tensor, is_named, on_storage


def install() -> None:
    for owner in (torch.Tensor, Tensor):
        patch(owner, "as_subclass", _as_subclass)


def _bare(t: torch.Tensor) -> Tensor:
    with torch_internals.without_subclass_functions():
        return on_storage(t, storage_of(t))


def _forwarding(name: str) -> Function:
    return lambda self, *args, **kwargs: getattr(_bare(self), name)(*args, **kwargs)


class _Twin:
    original: type
    tolist, numpy, data_ptr = map(_forwarding, ("tolist", "numpy", "data_ptr"))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        twins: dict[int, Any] = {}

        def undress(t: torch.Tensor) -> torch.Tensor:
            if not isinstance(t, _Twin):
                return t
            twins[id(bare := _bare(t))] = t
            return bare

        def restore(result: torch.Tensor) -> torch.Tensor:
            if (twin := twins.get(id(result))) is None:
                return result
            torch_internals.set_layout(twin, storage_of(result), result)  # the op may change that
            return twin

        args, kwargs = map_nested_tensors(undress, (args, kwargs or {}))
        return map_nested_tensors(restore, func(*args, **kwargs))

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        saved = _bare(self).cpu().requires_grad_(self.requires_grad).as_subclass(self.original)
        vars(saved).update(vars(self))
        return saved.__reduce_ex__(protocol)

    def __deepcopy__(self: Any, memo: Any) -> Any:
        twin = with_class(_bare(self).clone().requires_grad_(self.requires_grad), self.original)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


reshaping.add_methods(_Twin)


@functools.cache
def _twin_of(kind: Any) -> type:
    members = {"original": kind, "__module__": kind.__module__}
    twin: Any = type(kind)(kind.__name__, (_Twin, kind), members)
    # Torch switches the default one off for a class that has its own dispatch.
    twin.__torch_function__ = inspect.getattr_static(kind, "__torch_function__")
    return twin


def with_class(new: torch.Tensor, kind: type) -> torch.Tensor:
    """For a named tensor that nothing else has seen."""
    new.__class__ = _twin_of(kind)
    return new


def _as_subclass(convert: Function, t: torch.Tensor, cls: Any) -> Any:
    kind = cls.original if issubclass(cls, _Twin) else cls
    if not (is_named(t) or isinstance(t, _Twin)) or has_own_dispatch(kind):
        return convert(t, kind)
    with torch_internals.without_subclass_functions():
        alias = t.view(t.shape)
    return alias if kind is torch.Tensor else with_class(alias, kind)
