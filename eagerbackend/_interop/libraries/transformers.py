"""Keeps transformers to torch's own ops, and has it choose a device that is not on its list."""

import functools
import os
from typing import Any

import torch

from eagerbackend._core.wrapping import Function, around, patch
from eagerbackend._devices import registry
from eagerbackend._interop.on_import import adapt_when_imported


def use_plain_ops() -> None:
    # Or it would replace layers with downloaded binaries for the device's type.
    os.environ["USE_HUB_KERNELS"] = "NO"
    models, settings = "transformers.modeling_utils", "transformers.training_args"
    _wrap(models, "PreTrainedModel.set_use_kernels", _never)  # for one that is loaded already
    _wrap(models, "PreTrainedModel._check_and_adjust_attn_implementation", _without_flash_attention)
    _wrap("transformers.integrations.moe", "_can_use_grouped_mm", _yes)  # it wants capability 8
    _wrap(settings, "is_torch_tf32_available", _yes)  # which only allows coarser rounding
    _wrap(settings, "is_torch_bf16_gpu_available", _yes)


def _wrap(module_name: str, path: str, body: Function) -> None:
    *owners, name = path.split(".")
    adapt_when_imported(
        module_name, lambda module: patch(functools.reduce(getattr, owners, module), name, body)
    )


def _never(*args: Any, **kwargs: Any) -> None:
    pass


def _yes(*args: Any) -> bool:
    return True


def _without_flash_attention(
    check: Function, /, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any
) -> Any:
    """The default in its place is torch's attention, which is one fused kernel here too."""
    is_flash = "flash" in (attn_implementation or "")
    return check(model, None if is_flash else attn_implementation, *args, **kwargs)


def choose_named_devices() -> None:
    """`Trainer` and `pipeline` would take the CPU."""
    adapt_when_imported("transformers.training_args", _adapt_trainer)
    _wrap("transformers.pipelines.base", "Pipeline.__init__", _on_our_device)


def _adapt_trainer(module: Any) -> None:
    arguments = module.TrainingArguments
    arguments.device = property(around(arguments.device.fget, _as_accelerate_chose))


def _as_accelerate_chose(choose: Function, arguments: Any) -> torch.device:
    """Accelerate, which moves the model, asks `torch.accelerator`."""
    chosen, state = choose(arguments), arguments.distributed_state
    if state is None or state.device.type != registry.torch_type:
        return chosen
    return torch.device(registry.torch_type, state.device.index or 0)


def _on_our_device(init: Function, /, pipeline: Any, model: Any, *args: Any, **given: Any) -> None:
    """A number is that GPU, and by default it is the first."""
    device, layout = given.get("device"), getattr(model, "hf_device_map", None)
    place = functools.partial(torch.device, registry.torch_type)
    if layout is None and (device is None or (type(device) is int and device >= 0)):
        given["device"] = place(device or 0)
    init(pipeline, model, *args, **given)
    if layout is not None and type(first := next(iter(layout.values()))) is int:
        pipeline.device = place(first)
