"""Each thread's current named device, which is what a name without an index means."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from eagerbackend._core import torch_internals
from eagerbackend._devices import registry
from eagerbackend._frontend import placement
from eagerbackend._interop import device_type


def index() -> int:
    return placement.thread.index


def exchange(new: int) -> int:
    """Returns the index before. As on CUDA, a negative one changes nothing."""
    old = index()
    if new >= 0 and new != old:
        registry.named(new)
        placement.thread.index = new
        if device_type.library is None:
            torch_internals.put_function_mode(_INDEXING, on=new != 0)
        else:
            device_type.library.set_current(new)
    return old


def with_index(place: Any) -> Any:
    if isinstance(place, str | torch.device) and str(place) == registry.torch_type:
        return torch.device(registry.torch_type, index())
    return place


class _Indexing(TorchFunctionMode):
    """Torch fills in a missing index from its guard, and its stand-in for one always says 0."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = kwargs | {"device": with_index(kwargs["device"])}
        if func is torch.Tensor.cuda and (*args, kwargs.get("device"))[1] is None:
            args, kwargs = args[:1], kwargs | {"device": index()}
        if func in (torch.Tensor.to, torch.Tensor.cuda):
            args = map(with_index, args)
        return func(*args, **kwargs)


_INDEXING = _Indexing()
