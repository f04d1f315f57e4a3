"""Registers backend devices with torch, as the device type ``iree`` or ``cuda``."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from eagerbackend._api import accelerator
from eagerbackend._api.accelerator import autocast, visibility
from eagerbackend._core import nn_internals, options, torch_internals
from eagerbackend._core.errors import DeviceError
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._devices.registry import DeviceLike
from eagerbackend._frontend import dispatch, matcher, sparse
from eagerbackend._frontend.composed import accelerator_ops, composites
from eagerbackend._frontend.tensor import is_named
from eagerbackend._interop import (
    compiling,
    device_type,
    generators,
    inheritance,
    lazy_modules,
    libraries,
    named_subclasses,
    patches,
    reports,
    sharing,
)
from eagerbackend._interop.identity import become_with_gradient

_NAMES = "iree", "cuda"
ALL_GPUS = "all"
# What torch calls where no subclass is at hand, or with subclasses switched off.
_BELOW_PYTHON = """empty.memory_format empty_strided full zeros ones scalar_tensor eye eye.m arange
    arange.start arange.start_step rand randn randint randint.low randperm tril_indices triu_indices
    _efficientzerotensor _to_copy _copy_from _local_scalar_dense kaiser_window
    kaiser_window.periodic kaiser_window.beta"""
# What torch makes its other views of.
_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to"


def _ops(names: str) -> list[torch_internals.Op]:
    return [*map(torch_internals.aten_op, names.split())]


def register_torch_devices(devices: Iterable[DeviceLike], name: str = "iree") -> None:
    """Make `devices` torch's ``iree:0``, ``iree:1`` and so on, for the rest of the process.

    With ``name="cuda"`` they are ``cuda:0`` and so on, and ``torch.cuda`` answers for them. A later
    call may repeat the list or extend it.
    """
    if name not in _NAMES:
        raise ValueError(f"name={name!r} is not valid: choose from {', '.join(_NAMES)}")
    chosen, known = _resolve_all(devices), registry.torch_devices
    if _install.cache_info().currsize and name != registry.torch_type:
        raise DeviceError(f"torch allows one accelerator, and already has {registry.torch_type!r}")
    if chosen[: len(known)] != known:
        raise DeviceError(
            f"{', '.join(map(str, known))} are already registered, and tensors may live on them: "
            "a new list has to start with these"
        )
    _install(name)
    known[:] = chosen
    device_type.set_count(len(chosen))
    if name == "cuda":
        generators.add_cuda_defaults(len(chosen))
        for device in chosen:
            device.shortage_heading = "CUDA out of memory. "


def _resolve_all(devices: Iterable[DeviceLike]) -> list[Device]:
    names = devices.split(",") if isinstance(devices, str) else devices
    if not (chosen := [registry.resolve_own(name) for name in names]):
        raise ValueError("register_torch_devices needs at least one device")
    for device in chosen:
        if chosen.count(device) > 1:
            raise ValueError(f"{device} is given twice: a device can have only one torch name")
    return chosen


def run_as_cuda(choice: str) -> None:
    """For the whole process and its children. `choice` is a list of devices, or `ALL_GPUS`."""
    try:
        chosen = registry.hardware_gpus() if choice.lower() == ALL_GPUS else _resolve_all(choice)
    except DeviceError as error:
        raise DeviceError(f"no device can be named 'cuda': {error}") from None
    register_torch_devices(chosen, "cuda")
    visibility.choose_from(chosen)
    inheritance.offer_to_children(options.CUDA_VARIABLE, choice)
    reports.report_at_exit()


def cuda_choice() -> str | None:
    """The variable's list of devices. It may also be a switch."""
    given = os.environ.get(options.CUDA_VARIABLE, "").strip().lower()
    is_on = options.SWITCHES.get(given)
    return given if is_on is None else ALL_GPUS if is_on else None


def follow_environment() -> None:
    if choice := cuda_choice():
        try:
            run_as_cuda(choice)
        except (DeviceError, ValueError) as error:
            raise DeviceError(f"{options.CUDA_VARIABLE}: {error}") from None


@functools.cache
def _install(name: str) -> object:
    """The kernels last as long as the returned object."""
    device_type.claim(name)
    registry.torch_type = name
    patches.install()
    accelerator.install()
    with warnings.catch_warnings(action="ignore"):  # that a CUDA build's kernels are replaced
        kept = _register_kernels(torch_internals.dispatch_key_of(name))
    matcher.name_devices(_ops(_BELOW_PYTHON))
    sharing.install_for_named(functools.partial(register_torch_devices, name=name))
    nn_internals.wrap_module_conversion(_keeping_parameters)
    nn_internals.wrap_backward_engine(_on_this_thread)
    named_subclasses.install()
    compiling.install()
    libraries.install()
    return kept


def _register_kernels(key: str) -> object:
    fallbacks, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    for op in torch_internals.ops_with_kernels(key):  # NVIDIA's, in a CUDA build of torch
        if composite := torch_internals.composite_kernel(op, implicit=True):
            kernels.impl(op, composite, f"Autograd{key}")
    for op in _ops(_BELOW_PYTHON):
        kernels.impl(op, functools.partial(dispatch.below_python, op), key)
    for op in _ops(_VIEWS):
        kernels.impl(op, torch_internals.cpu_kernel(op), key)
    for op, kernel in accelerator_ops.COMPOSITES.items():
        kernels.impl(op, kernel, f"Autograd{key}")
    sparse.register(kernels, key)
    if registry.torch_type != "cuda":  # for which every build of torch has autocast
        autocast.register(kernels, fallbacks, key)
    if device_type.library is None:  # data loaders pin their batches, and there is no allocator
        kernels.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    return fallbacks, kernels, composites.override(key)


def _on_this_thread(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Torch's threads for devices would record a backward pass in an order that timing decides."""
    with torch.autograd.set_multithreading_enabled(False):
        return run(*args, **kwargs)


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
        become_with_gradient(tensor, converted)
        return tensor

    return convert_in_place
