"""Copies between native CUDA tensors and a "cuda" backend device that never leave the GPU.

IREE wraps torch's memory through DLPack, without a copy of its own. It works on its own stream and
cannot wait for torch's, so torch's is drained first; IREE's copy has finished when it returns.
"""

from typing import Any

import torch

from eagerbackend._core.torch_internals import native
from eagerbackend._devices.cuda import CudaDevice
from eagerbackend._devices.device import Device
from eagerbackend._devices.pool import Buffer
from eagerbackend._runtime import storage as storages


def is_direct(device: Device | None, place: torch.device) -> bool:
    """IREE checks neither the type nor the ordinal of what it wraps."""
    if not isinstance(device, CudaDevice) or place.type != "cuda":
        return False
    return device.index == (torch.cuda.current_device() if place.index is None else place.index)


def _wrapped(device: Any, dense: torch.Tensor) -> Any:
    raw = dense.detach().as_strided((dense.numel(),), (1,)).view(torch.uint8)
    torch.cuda.current_stream(dense.device).synchronize()
    with device._in_use():
        return device._driver.device.from_dlpack_capsule(torch.to_dlpack(raw)).get_buffer()


def _copy(device: Any, source: Any, target: Any, nbytes: int) -> None:
    with device._in_use() as stream:
        stream.copy(source, target, nbytes)
        stream.wait()


def copy_in(device: Any, dense: torch.Tensor, buffer: Buffer) -> None:
    if dense.numel():
        _copy(device, _wrapped(device, dense), buffer.block, dense.nbytes)


def to_native(dense: torch.Tensor, place: torch.device) -> torch.Tensor:
    """`dense` is a new backend tensor, which starts at the start of its storage."""
    storages.compute(dense, "read")
    cell = storages.cell_of(dense)
    assert cell is not None
    with native():
        if cell.buffer is None or not dense.numel():  # a fallback left it on the host
            return storages.peek(dense).to(place)
        result = torch.empty_strided(dense.shape, dense.stride(), dtype=dense.dtype, device=place)
        _copy(cell.device, cell.buffer.block, _wrapped(cell.device, result), result.nbytes)
    return result
