"""A module that is replicated over devices, each of which takes a part of the batch."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from eagerbackend._api.backend import backend
from eagerbackend._api.moving import to
from eagerbackend._core import nn_internals, random_order
from eagerbackend._core.nn_internals import flatten_nested
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._devices.registry import DeviceLike
from eagerbackend._parallel.naming import DeviceList, device_list, whole_number
from eagerbackend._parallel.transfer import check_is_module, run_on


class DataParallel(nn.Module):
    """Like `torch.nn.DataParallel`, over backend devices. `module` moves to the first of them.

    Each call splits its tensor arguments along dimension 0, runs a replica on each device, and
    joins the outputs on the first. Only that device's in-place changes to buffers last.
    """

    __module__ = "eagerbackend.parallel"

    def __init__(self, module: nn.Module, devices: DeviceList) -> None:
        super().__init__()
        check_is_module(module)
        self.devices = device_list(devices)
        for device in self.devices:
            if self.devices.count(device) > 1:
                raise ValueError(f"{device} is given twice in devices")
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise TypeError("a scripted module cannot be replicated: pass the original")
        self.module = to(module, self.devices[0])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(self.devices) == 1:
            return run_on(self.devices[0], self.module, args, kwargs)
        with backend(None):
            shares = _scatter((args, kwargs), len(self.devices))
            jobs = [
                functools.partial(run_on, device, _replicate(self.module, device), *share)
                for device, share in zip(self.devices, shares, strict=False)
            ]
            return _gather(_run_together(jobs), self.devices[0])

    def extra_repr(self) -> str:
        return f"devices={','.join(map(str, self.devices))!r}"


def _scatter(inputs: Any, count: int) -> list[Any]:
    leaves, rebuild = flatten_nested(inputs)
    batches = {id(x): x for x in leaves if isinstance(x, torch.Tensor) and x.dim()}
    chunks = {key: batch.chunk(count if len(batch) else 1) for key, batch in batches.items()}
    counts = {len(parts) for parts in chunks.values()} or {1}
    if len(counts) > 1:
        sizes = sorted({len(batch) for batch in batches.values()})
        raise ValueError(f"the inputs cannot be split alike: their first dimensions are {sizes}")
    return [
        rebuild([chunks[id(x)][i] if id(x) in chunks else x for x in leaves])
        for i in range(counts.pop())
    ]


def _replicate(module: nn.Module, device: Device) -> nn.Module:
    """Its parameters are differentiable copies, so autograd sums their gradients."""
    copies = {id(t): to(t, device) for t in (*module.parameters(), *module.buffers())}
    return nn_internals.replica_of(module, lambda tensor: copies[id(tensor)])


def _run_together(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each job gets a thread, in the caller's grad, inference and autocast modes."""
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    finished = [threading.Event() for _ in jobs]

    def run(index: int) -> Any:
        casting = torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext()
        random_order.draw_after(finished[:index])
        try:
            with torch.inference_mode(inference), torch.set_grad_enabled(grad), casting:
                return jobs[index]()
        except Exception as error:
            error.add_note(f"It was raised in replica {index} of a DataParallel.")
            raise
        finally:
            finished[index].set()

    with ThreadPoolExecutor(len(jobs), "eagerbackend-replica") as threads:
        return list(threads.map(run, range(len(jobs))))


def _gather(outputs: list[Any], device: Device) -> Any:
    flattened = [flatten_nested(output) for output in outputs]
    if len({len(leaves) for leaves, _ in flattened}) > 1:
        raise ValueError("the replicas returned different numbers of values")
    columns = zip(*(leaves for leaves, _ in flattened), strict=True)
    return flattened[0][1]([_join(column, device) for column in columns])


def _join(values: tuple[Any, ...], device: Device) -> Any:
    if all(isinstance(value, torch.Tensor) for value in values):
        return torch.cat([torch.atleast_1d(to(value, device)) for value in values])
    if any(value is not values[0] and value != values[0] for value in values):
        raise TypeError(f"the replicas' results {values} are not tensors, so they cannot be joined")
    return values[0]


def move_to_device(model: nn.Module, device: DeviceLike, num_gpus: int | None = None) -> nn.Module:
    """Move `model`, out of any `DataParallel` it is in, and into ours if it gets several GPUs.

    `num_gpus` counts GPUs of the same kind as `device`, which is the first; None means all.
    """
    check_is_module(model)
    first = registry.resolve(device)
    wanted = None if num_gpus is None else whole_number(num_gpus, "num_gpus")
    if wanted is not None and wanted < (0 if first.target.is_host else 1):
        raise ValueError(f"num_gpus={num_gpus} leaves no GPU to put the model on {first}")
    usable = [first] if first.target.is_host else _gpus_like(first)
    if wanted and first.target.is_host:
        warnings.warn(f"num_gpus={num_gpus} is ignored, since {first} is no GPU", stacklevel=2)
    elif wanted and wanted > len(usable):
        warnings.warn(
            f"num_gpus={num_gpus}, but only {len(usable)} {first.type} GPU(s) exist: all are used",
            stacklevel=2,
        )
    while isinstance(model, DataParallel | nn.DataParallel):
        model = model.module
    chosen = usable[: wanted or None]
    return DataParallel(model, chosen) if len(chosen) > 1 else to(model, first)


def _gpus_like(first: Device) -> list[Device]:
    kind = first.type, first.is_hardware
    others = (gpu for gpu in registry.survey_gpus()[0] if gpu is not first)
    return [first, *(gpu for gpu in others if (gpu.type, gpu.is_hardware) == kind)]
