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
    _wrap_model_method("set_use_kernels", _without_kernels)
    _wrap_model_method("_check_and_adjust_attn_implementation", _without_flash_attention)
    _affirm("transformers.integrations.moe", "_can_use_grouped_mm")  # it asks for a capability
    _affirm("transformers.training_args", "is_torch_tf32_available")  # which only allows rounding
    _affirm("transformers.training_args", "is_torch_bf16_gpu_available")


def _affirm(name: str, question: str) -> None:
    adapt_when_imported(name, lambda module: patch(module, question, lambda *given: True))


def _wrap_model_method(name: str, body: Function) -> None:
    adapt_when_imported(
        "transformers.modeling_utils", lambda module: patch(module.PreTrainedModel, name, body)
    )


def _without_kernels(choose: Function, /, model: Any, *args: Any, **kwargs: Any) -> None:
    """A model that was loaded before the devices were named asks again in `train`."""
    choose(model, False)


def _without_flash_attention(
    check: Function, /, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any
) -> Any:
    """The default in its place is torch's attention, which is one fused kernel here too."""
    is_flash = "flash" in (attn_implementation or "")
    return check(model, None if is_flash else attn_implementation, *args, **kwargs)


def choose_named_devices() -> None:
    """`Trainer` and `pipeline` would take the CPU."""
    adapt_when_imported("transformers.training_args", _adapt_trainer)
    adapt_when_imported("transformers.pipelines.base", _adapt_pipelines)


def _adapt_trainer(module: Any) -> None:
    arguments = module.TrainingArguments
    arguments.device = property(around(arguments.device.fget, _as_accelerate_chose))


def _as_accelerate_chose(choose: Function, arguments: Any) -> torch.device:
    """Accelerate, which moves the model, asks `torch.accelerator`."""
    chosen, state = choose(arguments), arguments.distributed_state
    if state is None or state.device.type != registry.torch_type:
        return chosen
    return torch.device(registry.torch_type, state.device.index or 0)


def _adapt_pipelines(module: Any) -> None:
    patch(module.Pipeline, "__init__", _on_our_device)


def _on_our_device(init: Function, /, pipeline: Any, model: Any, *args: Any, **given: Any) -> None:
    """A number is that GPU, and by default it is the first."""
    device, layout = given.get("device"), getattr(model, "hf_device_map", None)
    place = functools.partial(torch.device, registry.torch_type)
    if layout is None and (device is None or (type(device) is int and device >= 0)):
        given["device"] = place(device or 0)
    init(pipeline, model, *args, **given)
    if layout is not None and type(first := next(iter(layout.values()))) is int:
        pipeline.device = place(first)
