"""Counted copies between the host and a device."""

from collections.abc import Sequence
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.stats import counters
from eagerbackend._devices.device import Device
from eagerbackend._devices.pool import Buffer
from eagerbackend._ir.pending import Layout


def upload(device: Device, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
    if nbytes:
        device._upload(buffer, offset, address, nbytes)
        counters.bytes_to_device += nbytes


def download_to(device: Device, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
    if nbytes:
        device._download(buffer, offset, address, nbytes)
        counters.bytes_to_host += nbytes


def download(device: Device, buffer: Buffer, offset: int, nbytes: int) -> Any:
    storage = torch.UntypedStorage(nbytes, device="cpu")
    download_to(device, buffer, offset, storage.data_ptr(), nbytes)
    return storage


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between the first and the last of a view, inclusive."""
    elements = 1
    for size, stride in zip(shape, strides, strict=True):
        if size == 0:
            return 0
        elements += (size - 1) * stride
    return elements


def nbytes_of(layout: Layout) -> int:
    return span(layout.shape, layout.strides) * int(layout.dtype.itemsize)


def view_of(storage: Any, layout: Layout, byte_offset: int) -> torch.Tensor:
    with torch_internals.native():
        empty = torch.empty(0, dtype=layout.dtype, device="cpu")
        return empty.set_(storage, byte_offset // layout.dtype.itemsize, *layout[1:])
