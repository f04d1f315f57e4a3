"""Takes a call from torch, and gives it to its op's route, or makes way for a tracer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import timeline, torch_internals
from eagerbackend._core.nn_internals import map_nested_tensors
from eagerbackend._core.torch_internals import Op, is_tracing, schema_of
from eagerbackend._devices.device import Device
from eagerbackend._frontend.schema import Args, Kwargs, lacks_tensor, tensors_in
from eagerbackend._frontend.subclasses import has_own_dispatch
from eagerbackend._runtime import storage as storages

Route = Callable[[Args, Kwargs, Device | None], Any]
_routes: dict[int, Route] = {}  # by id, since an op's own hash is slow; its route keeps it alive
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@functools.singledispatch
def route_for(op: Any) -> Route:
    """How an op's calls are handled. `routes` registers the kinds of op that the backend takes."""
    return lambda args, kwargs, device: op(*args, **kwargs)


def has_seen_ops() -> bool:
    return bool(_routes)


def _is_ours(kind: Any) -> bool:
    return getattr(kind.__torch_dispatch__, "__func__", None) is for_tensor


class Mode(torch_internals.DispatchMode):
    """Sends a thread's ops to `device`. With none it is as good as absent."""

    supports_higher_order_operators = True

    def __init__(self, device: Device | None) -> None:
        super().__init__()
        self.device = device

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way of hiding a mode imports dynamo, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.compile` would skip every frame

    def __torch_dispatch__(
        self, func: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_tracing() or isinstance(func, torch_internals.HigherOrderOp):
            return func(*args, **(kwargs or {}))  # tracers come after us, and must see the call
        if any(not _is_ours(kind) and has_own_dispatch(kind) for kind in types):
            return NotImplemented
        if self.device is None and not any(map(_is_ours, types)):
            return func(*args, **(kwargs or {}))
        return _follow_route(func, args, kwargs or {}, self.device)


def for_tensor(cls: type, func: Op, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    """The backend tensor's `__torch_dispatch__`."""
    others = [kind for kind in types if kind is not cls]
    if is_tracing() or any(map(torch_internals.is_stand_in, others)):
        return call_on_plain(func, args, kwargs or {})  # the tracer has declined our class
    if any(map(has_own_dispatch, others)):
        return NotImplemented
    return _follow_route(func, args, kwargs or {}, None)


def below_python(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """A named device's kernel, which torch calls where no backend tensor or mode takes the call."""
    with torch_internals.redispatching(None):
        return _follow_route(op, args, kwargs, None)


def _follow_route(op: Op, args: Args, kwargs: Kwargs, device: Device | None) -> Any:
    route = _routes.get(id(op)) or _routes.setdefault(id(op), route_for(op))
    try:
        with timeline.span(timeline.RECORDING):
            return route(args, kwargs, device)
    except RuntimeError as error:
        if not lacks_tensor(error) or any(_is_ours(type(t)) for t in tensors_in(args)):
            raise
    return call_with_numbers(op, *args, **kwargs)


def call_with_numbers(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript keeps numbers as tensors. Dispatch unwraps them, and few ops take them back."""
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if not lacks_tensor(error):
            raise
    if tensors_in(args):  # an overload that takes numbers promotes dtypes as this call would
        with contextlib.suppress(RuntimeError):
            return op.overloadpacket(*args, **kwargs)
    operands = [
        torch.scalar_tensor(value, dtype=_WIDEST[type(value)])
        if type(value) in _WIDEST and isinstance(formal.type, torch.TensorType)
        else value
        for value, formal in zip(args, schema_of(op).arguments, strict=False)
    ]
    return op(*operands, **kwargs)


def call_on_plain(
    function: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    keep: Callable[[torch.Tensor], torch.Tensor] = lambda result: result,
) -> Any:
    """A returned operand comes back as itself, and any other result as ``keep(result)``."""
    lent: dict[int, torch.Tensor] = {}
    known: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # the first keeps the id in use

    def lend(t: torch.Tensor) -> torch.Tensor:
        if id(t) not in lent:
            lent[id(t)] = plain = storages.lend(t) if _is_ours(type(t)) else t
            known[id(plain)] = plain, t
        return lent[id(t)]

    def restore(result: torch.Tensor) -> torch.Tensor:
        if id(result) not in known:
            known[id(result)] = result, keep(result)
        return known[id(result)][1]

    args, kwargs = map_nested_tensors(lend, (args, kwargs))
    return map_nested_tensors(restore, function(*args, **kwargs))


for _entry in (Mode.__torch_dispatch__, for_tensor, below_python):
    torch_internals.hide_from_dynamo(_entry)
