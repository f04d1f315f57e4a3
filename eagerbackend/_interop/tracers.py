"""Has torch's tracers and compilers take backend tensors for the plain ones that they stand for.

Their graphs hold ordinary aten ops, which come back to the backend when they run. Only generated
code does not, and it is lent the memory of its operands.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import nn_internals, torch_internals
from eagerbackend._core.stats import count_fallback
from eagerbackend._core.torch_internals import Op
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._devices.device import Device
from eagerbackend._frontend.dispatch import call_on_plain, call_with_numbers
from eagerbackend._frontend.schema import Args, Kwargs, tensors_in
from eagerbackend._frontend.tensor import Tensor, device_of, is_named, taken_if_alone
from eagerbackend._interop import mode_stack
from eagerbackend._interop.on_import import when_imported
from eagerbackend._runtime import storage as storages


def install() -> object:
    """The kernels last as long as the returned object."""
    torch_internals.pass_higher_order_ops(Tensor)
    for module, adapt in nn_internals.plain_type_adapters(Tensor).items():
        _adapt(module, adapt)
    for place in nn_internals.GENERATED_CODE_CALLS:
        _wrap(*place, _lending_operands)
    _wrap(*nn_internals.CODE_GENERATOR, _sharing_constants)
    for place in nn_internals.CPP_GRAPH_PASSES:
        _wrap(*place, _all_plain)
    return nn_internals.trace_convolutions()


def _adapt(name: str, adapt: Callable[[Any], None]) -> None:
    def attempt(module: Any) -> None:
        try:
            adapt(module)
        except AttributeError as error:  # optimizers import these modules, and must still work
            warnings.warn(f"{name} may not take backend tensors: {error}", stacklevel=1)

    when_imported(name, attempt)


def _wrap(module_name: str, class_name: str, name: str, body: Function) -> None:
    def replace(module: Any) -> None:
        patch(getattr(module, class_name) if class_name else module, name, body)

    _adapt(module_name, replace)


def _lending_operands(run: Function, code: Any, /, *args: Any, **kwargs: Any) -> Any:
    leaves = nn_internals.flatten_nested((args, kwargs))[0]
    ours = (device_of(t) for t in leaves if isinstance(t, Tensor))
    device = next(ours, None) or mode_stack.current_device()
    if device is None or torch_internals.is_tracing():
        return run(code, *args, **kwargs)
    count_fallback("inductor.graph", "there is no rule for it")
    with mode_stack.using(None):
        keep = functools.partial(_on_backend, device)
        return call_on_plain(functools.partial(run, code), args, kwargs, keep)


torch_internals.hide_from_dynamo(_lending_operands)


def _on_backend(device: Device, result: torch.Tensor) -> torch.Tensor:
    """A view of an operand or of a constant stays plain."""
    is_free = torch_internals.is_only_handle(result) and not result.requires_grad
    return taken_if_alone(device, result) if is_free else result


def _sharing_constants(
    generate: Function, /, graph: torch.nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """Generated code keeps the graph's constants, and reads them whenever it runs."""
    attributes = [value for part in graph.modules() for value in vars(part).values()]
    for value in (*graph.parameters(), *graph.buffers(), *attributes):
        if type(value) is Tensor:
            storages.share(value)
    with mode_stack.using(None):
        return generate(graph, *args, **kwargs)


class _AllPlain(torch_internals.DispatchMode):
    """Runs every op natively, so that neither operands nor results are pending when C++ looks."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, func: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if any(map(is_named, tensors_in(args))):  # a plain stand-in would report another device
            return func(*args, **(kwargs or {}))
        return call_on_plain(functools.partial(call_with_numbers, func), args, kwargs or {})


def _all_plain(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    with mode_stack.using(None), _AllPlain():
        return function(*args, **kwargs)
