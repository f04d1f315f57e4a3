"""Copies between native CUDA tensors and a "cuda" backend device that never leave the GPU.

Torch's stream is drained first, and the copy has finished when the call returns.
"""

from typing import Any

import torch

from eagerbackend._core.torch_internals import native, storage_of
from eagerbackend._devices.cuda import CudaDevice
from eagerbackend._devices.device import Device
from eagerbackend._runtime import storage as storages


def is_direct(device: Device | None, place: torch.device) -> bool:
    if not isinstance(device, CudaDevice) or place.type != "cuda":
        return False
    return device.index == (torch.cuda.current_device() if place.index is None else place.index)


def _copy(device: Any, target: int, source: int, theirs: torch.Tensor) -> None:
    torch.cuda.current_stream(theirs.device).synchronize()
    device.copy(target, source, theirs.nbytes)


def copy_in(device: Any, dense: torch.Tensor, buffer: Any) -> None:
    if dense.numel():
        _copy(device, buffer.address, dense.data_ptr(), dense)


def to_native(dense: torch.Tensor, place: torch.device) -> torch.Tensor:
    """`dense` is a new backend tensor, which starts at the start of its storage."""
    storages.compute(dense, "read")
    cell = storages.own_cell(storage_of(dense))
    with native():
        if cell.buffer is None or not dense.numel():  # a fallback left it on the host
            return storages.peek(dense).to(place)
        result = torch.empty_strided(dense.shape, dense.stride(), dtype=dense.dtype, device=place)
        _copy(cell.device, result.data_ptr(), cell.buffer.address, result)
    return result
