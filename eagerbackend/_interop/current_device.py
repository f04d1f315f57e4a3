"""Each thread's current ``iree`` device, which is what ``"iree"`` without an index means."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from eagerbackend._core import torch_internals
from eagerbackend._devices import registry
from eagerbackend._frontend import placement


def index() -> int:
    return placement.thread.index


def exchange(new: int) -> int:
    """Returns the index before. As on CUDA, a negative one changes nothing."""
    old = index()
    if new >= 0 and new != old:
        registry.resolve(f"{registry.torch_type}:{new}")
        placement.thread.index = new
        torch_internals.put_function_mode(_INDEXING, on=new != 0)
    return old


def with_index(place: Any) -> Any:
    if isinstance(place, str | torch.device) and str(place) == registry.torch_type:
        return torch.device(registry.torch_type, index())
    return place


class _Indexing(TorchFunctionMode):
    """Torch fills in a missing index from C++, where it is always 0."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = kwargs | {"device": with_index(kwargs["device"])}
        if func is torch.Tensor.to:
            args = map(with_index, args)
        return func(*args, **kwargs)


_INDEXING = _Indexing()
