"""Installs every change that the package makes to torch: on first use, not on import."""

import atexit
import functools
import threading
from typing import Any

import torch
import torch.utils.dlpack

from eagerbackend._core import nn_internals, random_order, torch_internals
from eagerbackend._core.exiting import at_last
from eagerbackend._core.torch_internals import TensorBase, without_modes
from eagerbackend._core.wrapping import Function, around, patch
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend import tensor as tensors
from eagerbackend._frontend.composed import attention_dropout, composites, single_cells
from eagerbackend._frontend.subclasses import has_own_dispatch
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._interop import (
    checkpoints,
    dynamic_layers,
    forking,
    generators,
    identity,
    inheritance,
    lazy_modules,
    mapped_files,
    named_subclasses,
    sharing,
    tracers,
    training,
)
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.flush import run_all

_installing = threading.RLock()


def install(device: Device | None = None) -> None:
    """With those that only this `device` needs, and that would cost other programs time."""
    with _installing:  # the first uses may come from several threads at once
        _install()
        if device is not None and device.target.is_gpu:
            _install_for_gpus()


_install_for_gpus = functools.cache(attention_dropout.override)


@functools.cache
def _install() -> object:
    target: Any = torch.Tensor
    target.data = property(TensorBase.data.__get__, _set_data, doc=TensorBase.data.__doc__)
    target._make_subclass = staticmethod(_make_subclass)
    patch(target, "__deepcopy__", _plain_deepcopy)
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = around(torch.to_dlpack, _lent)
    for saver in ("save", "save_to_buffer"):
        patch(torch.jit.RecursiveScriptModule, saver, _with_values_on_host)
    for types in nn_internals.foreach_type_lists():  # or optimizers take their slow path
        types.append(Tensor)
    for owner, name in nn_internals.distributed_bookkeeping():
        patch(owner, name, _without_modes)
    patch(torch, "get_rng_state", _in_turn)
    for owner, name in torch_internals.result_settings():
        patch(owner, name, _after_pending_work)
    atexit.register(_put_off_removals)
    forking.install()
    sharing.install()
    checkpoints.install()
    mapped_files.install()
    lazy_modules.install()
    dynamic_layers.install()
    training.install()
    generators.accept_backend_states()
    inheritance.keep_loader_workers_native()
    return composites.override("CPU"), single_cells.override(), tracers.install()


def _put_off_removals() -> None:
    """Torch's exit handler removes every op and kernel that was registered from Python, which later
    handlers still need: ours, and those that torch needs to dispatch a subclass."""
    for finalizer in torch_internals.library_finalizers():
        if found := finalizer.detach():
            _, remove, args, kwargs = found
            at_last(functools.partial(remove, *args, **kwargs))


def _set_data(self: torch.Tensor, value: torch.Tensor) -> None:
    """The setter does not dispatch, and would point a plain tensor at memory that is not there."""
    is_ours = type(self) is Tensor
    if isinstance(value, torch.Tensor) and tensors.is_named(self) != tensors.is_named(value):
        if not (is_ours and torch_internals.can_take_data(self, value)):
            return identity.become_with_gradient(self, value.detach())
        # A graph may hold it, so it cannot become a plain tensor.
        device: Any = registry.resolve("cpu")
    else:
        device = tensors.device_of(self) if is_ours else None
    if type(value) is Tensor and value.is_cpu and device is None:
        storages.share(value, resizable=True)
    TensorBase.data.__set__(self, value)
    if device is not None and self.is_cpu:
        storages.take_in(self, device)


def _make_subclass(
    cls: type, data: torch.Tensor, requires_grad: bool = False, **kwargs: Any
) -> Any:
    """Torch cannot give a backend tensor another class, which lazy modules ask it to."""
    if tensors.is_named(data) and hasattr(cls, "materialize"):
        return lazy_modules.made_for(data.device, cls, data.dtype, requires_grad)
    if tensors.is_named(data) and not has_own_dispatch(cls):
        made = data.detach().requires_grad_(kwargs.get("require_grad", requires_grad))
        return made if cls is torch.Tensor else named_subclasses.with_class(made, cls)
    if type(data) is Tensor and data.is_cpu and cls is not Tensor:
        storages.share(data, resizable=True)
        with torch_internals.native():
            data = data.detach()
    kwargs.setdefault("require_grad", requires_grad)
    return torch_internals.make_subclass(cls, data, **kwargs)


def _without_modes(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    with without_modes():
        return function(*args, **kwargs)


def _after_pending_work(change: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A recorded op that torch computes later must meet the settings that it was called under."""
    run_all("a setting changed")
    return change(*args, **kwargs)


def _plain_deepcopy(deepcopy: Function, tensor: torch.Tensor, memo: Any) -> Any:
    """A plain tensor's deepcopy insists that `new_empty` returns a plain tensor."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return deepcopy(tensor, memo)
    with without_modes():
        return deepcopy(tensor, memo)


def _in_turn(get_state: Function) -> torch.Tensor:
    """A checkpoint in a replica must not note the generator's state while another one draws."""
    random_order.wait_for_turn()
    return get_state()


def _lent(export: Function, data: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`to_dlpack` reads the data pointer in C++."""
    is_ours = type(data) is Tensor and data.is_cpu
    return export(storages.lend(data) if is_ours else data, *args, **kwargs)


def _with_values_on_host(save: Function, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript writes storages from C++, constants that Python cannot list among them."""
    for tensor in tensors.all_alive():
        storages.settle(tensor)
    return save(*args, **kwargs)
