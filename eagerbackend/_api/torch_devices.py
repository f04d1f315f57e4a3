"""Registers backend devices with torch, as the device type ``iree``."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from eagerbackend._api import accelerator, autocast
from eagerbackend._core import nn_internals, torch_internals
from eagerbackend._core.errors import DeviceError
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.registry import DeviceLike
from eagerbackend._frontend import dispatch, matcher, sparse
from eagerbackend._frontend.composed import accelerator_ops, composites
from eagerbackend._frontend.tensor import is_named
from eagerbackend._interop import compiling, lazy_modules, libraries, patches, sharing
from eagerbackend._interop.identity import become

# What torch calls where no subclass is at hand, or with subclasses switched off.
_BELOW_PYTHON = """empty.memory_format empty_strided full zeros ones scalar_tensor eye eye.m arange
    arange.start arange.start_step rand randn randint randint.low randperm tril_indices triu_indices
    _efficientzerotensor _to_copy _copy_from _local_scalar_dense"""
# What torch makes its other views of.
_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to"


def _ops(names: str) -> list[torch_internals.Op]:
    parts = (f"{name}.default".split(".") for name in names.split())
    return [getattr(getattr(torch.ops.aten, base), overload) for base, overload, *_ in parts]


def register_torch_devices(devices: Iterable[DeviceLike]) -> None:
    """Make `devices` torch's ``iree:0``, ``iree:1`` and so on, for the rest of the process.

    A later call may repeat the list or extend it.
    """
    names = devices.split(",") if isinstance(devices, str) else devices
    chosen, known = [registry.resolve(name) for name in names], registry.torch_devices
    if not chosen:
        raise ValueError("register_torch_devices needs at least one device")
    for device in chosen:
        if chosen.count(device) > 1:
            raise ValueError(f"{device} is given twice: a device can have only one torch name")
    if chosen[: len(known)] != known:
        raise DeviceError(
            f"{', '.join(map(str, known))} are already registered, and tensors may live on them: "
            "a new list has to start with these"
        )
    _install()
    known[:] = chosen


@functools.cache
def _install() -> object:
    """The kernels last as long as the returned object."""
    if (owner := nn_internals.spare_device_type_owner()) is not None:
        raise DeviceError(f"torch has one spare device type, and {owner!r} has taken it")
    patches.install()
    nn_internals.claim_spare_device_type(registry.torch_type, accelerator.device_module())
    accelerator.install()
    key = torch_internals.dispatch_key_of(registry.torch_type)
    fallbacks, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    for op in _ops(_BELOW_PYTHON):
        kernels.impl(op, functools.partial(dispatch.below_python, op), key)
    for op in _ops(_VIEWS):
        kernels.impl(op, torch_internals.cpu_kernel(op), key)
    for op, composite in accelerator_ops.COMPOSITES.items():
        kernels.impl(op, composite, f"Autograd{key}")
    matcher.name_devices(_ops(_BELOW_PYTHON))
    sparse.register(kernels, key)
    autocast.register(kernels, fallbacks, key)
    sharing.install_for_named(register_torch_devices)
    # Torch now has an accelerator, so data loaders pin their batches for it.
    kernels.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    torch.serialization.register_package(0, lambda storage: None, _restore_storage)
    nn_internals.wrap_module_conversion(_keeping_parameters)
    nn_internals.wrap_backward_engine(_on_this_thread)
    compiling.install()
    libraries.install()
    return fallbacks, kernels, composites.override(key)


def _on_this_thread(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Torch has a thread for the backward passes of ordinal 0 alone."""
    with torch.autograd.set_multithreading_enabled(False):
        return run(*args, **kwargs)


def _restore_storage(storage: Any, location: str) -> Any:
    """For ``torch.load(..., map_location="iree:N")``."""
    if location.partition(":")[0] != registry.torch_type:
        return None
    values = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return storage_of(values.to(location))


def _keeping_parameters(
    convert: Callable[[torch.Tensor], torch.Tensor],
) -> Callable[[torch.Tensor], torch.Tensor]:
    """`Module.to` replaces a parameter that changes its type of device, which would untie it from
    its other uses and from optimizers."""

    def convert_in_place(tensor: torch.Tensor) -> torch.Tensor:
        if nn.parameter.is_lazy(tensor):
            return lazy_modules.converted(tensor, convert)
        converted = convert(tensor)
        if not (is_named(tensor) != is_named(converted) and isinstance(tensor, nn.Parameter)):
            return converted
        grad = None if tensor.grad is None else convert(tensor.grad)
        become(tensor, converted)
        tensor.grad = grad
        return tensor

    return convert_in_place
