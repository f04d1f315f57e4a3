"""Counted copies between the host and a device."""

from typing import Any

import torch

from eagerbackend._core import timeline, torch_internals
from eagerbackend._core.stats import counters
from eagerbackend._devices.device import Buffer, Device
from eagerbackend._ir.recipe import Layout


def upload(device: Device, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
    if nbytes:
        with timeline.span(timeline.TRANSFERS, "to the device"):
            device.stream.upload(buffer.address + offset, address, nbytes)
        counters.bytes_to_device += nbytes


def download_to(device: Device, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
    if nbytes:
        with timeline.span(timeline.TRANSFERS, "to the host"):
            device.stream.download(address, buffer.address + offset, nbytes)
        counters.bytes_to_host += nbytes


def download(device: Device, buffer: Buffer, offset: int, nbytes: int) -> Any:
    storage = torch.UntypedStorage(nbytes, device="cpu")
    download_to(device, buffer, offset, storage.data_ptr(), nbytes)
    return storage


def view_of(storage: Any, layout: Layout, byte_offset: int) -> torch.Tensor:
    with torch_internals.native():
        empty = torch.empty(0, dtype=layout.dtype, device="cpu")
        return empty.set_(storage, byte_offset // layout.dtype.itemsize, *layout[1:])
