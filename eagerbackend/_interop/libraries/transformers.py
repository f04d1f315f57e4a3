"""`Trainer` and `pipeline` choose from a fixed list of device types, and else take the CPU."""

import functools
from typing import Any

import torch

from eagerbackend._core.wrapping import Function, around, patch
from eagerbackend._devices import registry
from eagerbackend._interop.on_import import when_imported


def install() -> None:
    when_imported("transformers.training_args", _adapt_trainer)
    when_imported("transformers.pipelines.base", _adapt_pipelines)


def _adapt_trainer(module: Any) -> None:
    module.is_torch_bf16_gpu_available = lambda: True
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
