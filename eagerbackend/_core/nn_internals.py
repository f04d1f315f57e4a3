"""Torch's private APIs for modules, optimizers, autograd's engine and device registration."""

from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core.torch_version import Private

_C, _pytree = Private("torch._C"), Private("torch.utils._pytree")


def foreach_type_lists() -> list[Any]:
    """The lists of tensor types for which optimizers and clipping choose `_foreach_` ops."""
    modules = "torch.optim.optimizer", "torch.utils._foreach_utils"
    return [Private(module)._foreach_supported_types for module in modules]


def distributed_bookkeeping() -> list[tuple[Any, str]]:
    """The parts of `DistributedDataParallel` that make tensors in C++ and read their memory."""
    dist: Any = torch.distributed
    if not dist.is_available():
        return []
    reducer = [(dist.Reducer, "__init__"), (dist.Reducer, "_rebuild_buckets")]
    return [(dist, "_verify_params_across_processes"), *reducer]


def map_nested_tensors(change: Callable[[torch.Tensor], Any], nested: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, change, nested)


def flatten_nested(nested: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves of tuples, lists and dicts, and what puts others in their places."""
    leaves, structure = _pytree.tree_flatten(nested)
    return leaves, structure.unflatten


def named_layers(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """Unlike `named_children`, with a layer that is used twice in both places."""
    return list(module._modules.items())


def replica_of(module: Any, copy: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A shallow copy of a tree of modules, with a `copy` of each parameter and buffer."""
    replicas = {part: part._replicate_for_data_parallel() for part in module.modules()}
    for part, replica in replicas.items():
        replica._modules = {name: replicas.get(child) for name, child in part._modules.items()}
        for kind in ("_parameters", "_buffers"):
            tensors = getattr(part, kind).items()
            setattr(replica, kind, {name: t if t is None else copy(t) for name, t in tensors})
    return replicas[module]


def spare_device_type_owner() -> str | None:
    name = _C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else str(name)


def claim_spare_device_type(name: str, device_module: Any) -> None:
    Private("torch.utils.backend_registration")._setup_privateuseone_for_python_backend(
        name, device_module
    )


def wrap_module_conversion(wrap: Callable[[Any], Any]) -> None:
    """Have `Module.to` and its kin use ``wrap(convert)`` where they would use ``convert``."""
    original = Private("torch.nn", "Module")._apply

    def apply(self: Any, fn: Any, recurse: bool = True) -> Any:
        if not hasattr(fn, "is_wrapped"):  # children are handed the wrapped one
            fn = wrap(fn)
            fn.is_wrapped = True
        return original(self, fn, recurse)

    torch.nn.Module._apply = apply  # type: ignore[method-assign]


def run_backward_on_calling_thread() -> None:
    autograd: Any = torch.autograd
    on_this_thread = autograd.set_multithreading_enabled
    original = Private("torch.autograd")._engine_run_backward

    def run(*args: Any, **kwargs: Any) -> Any:
        with on_this_thread(False):
            return original(*args, **kwargs)

    autograd._engine_run_backward = run


def checkpoint_readers() -> list[tuple[Any, str]]:
    """What `torch.load` calls for each format, however it was itself imported."""
    return [(torch.serialization, "_load"), (torch.serialization, "_legacy_load")]


def watch_restored_storages(notice: Callable[[Any], None]) -> None:
    """Have `torch.load` call `notice` with each storage that it has put in its final place."""
    choose = Private("torch.serialization")._get_restore_location

    def choose_and_watch(map_location: Any) -> Any:
        restore = choose(map_location)

        def restore_and_notice(storage: Any, location: str) -> Any:
            restored = restore(storage, location)
            notice(getattr(restored, "_untyped_storage", restored))
            return restored

        return restore_and_notice

    torch.serialization._get_restore_location = choose_and_watch


def fix_factory_list() -> None:
    """`set_default_device` lists the factories on first use, and must not find our wrappers."""
    Private("torch.utils._device")._device_constructors()
