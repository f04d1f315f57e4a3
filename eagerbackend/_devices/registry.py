"""From a device's name to the device."""

import re
import threading
from collections.abc import Callable

import torch

from eagerbackend._core.errors import DeviceError
from eagerbackend._devices import cuda, vulkan
from eagerbackend._devices.cpu import CpuDevice
from eagerbackend._devices.device import Device
from eagerbackend._devices.refbackend import ReferenceDevice

DeviceLike = Device | str | torch.device

_KINDS: dict[str, Callable[[int], Device]] = {
    "cpu": CpuDevice,
    "cuda": cuda.CudaDevice,
    "vulkan": vulkan.VulkanDevice,
    "refbackend": ReferenceDevice,
}
# In order of preference. Each raises `DeviceError` if its driver is missing.
_GPU_COUNTS: dict[str, Callable[[], int]] = {
    "cuda": cuda.count,
    "vulkan": lambda: len(vulkan.adapters()),
}
_opened: dict[tuple[str, int], Device] = {}
_opening = threading.RLock()
torch_type = "iree"  # what torch calls the named devices
torch_devices: list[Device] = []  # those that torch knows by that type, in order


def _parse(name: DeviceLike) -> re.Match[str] | None:
    return re.fullmatch(r"([a-z]+)(?::([0-9]+))?", str(name).strip().lower())


def resolve(device: DeviceLike) -> Device:
    """Where torch's name for a device and the backend's are both ``cuda``, torch's is meant."""
    if not isinstance(device, Device) and (parsed := _parse(device)) and parsed[1] == torch_type:
        return named(int(parsed[2] or 0))
    return resolve_own(device)


def resolve_own(device: DeviceLike) -> Device:
    """By the backend's name for it."""
    if isinstance(device, Device):
        return device
    parsed = _parse(device)
    if not parsed or parsed[1] not in (*_KINDS, "gpu"):
        kinds = ", ".join([*_KINDS, "gpu"])
        raise DeviceError(f"unknown device {device!r}: choose from {kinds}. {_usable()}")
    kind, index = parsed[1], int(parsed[2] or 0)
    try:
        return hardware_gpus(index + 1)[index] if kind == "gpu" else _open(kind, index)
    except DeviceError as error:
        raise DeviceError(f"device {parsed[0]!r} is not available: {error}. {_usable()}") from None


def named(index: int) -> Device:
    if not 0 <= index < len(torch_devices):
        known = ", ".join(f"{torch_type}:{i} is {d}" for i, d in enumerate(torch_devices))
        raise DeviceError(
            f"{torch_type}:{index} is not registered ({known or 'no device is'}). "
            "See eagerbackend.register_torch_devices."
        )
    return torch_devices[index]


def _open(kind: str, index: int) -> Device:
    with _opening:
        if (kind, index) not in _opened:
            _opened[kind, index] = _KINDS[kind](index)
        return _opened[kind, index]


def substitute(device: Device) -> None:
    """Make `device` the only one of its type, whatever the machine has."""
    _KINDS[device.type] = lambda index: device
    _opened[device.type, 0] = device
    if device.target.is_gpu:
        _GPU_COUNTS.clear()
        _GPU_COUNTS[device.type] = lambda: 1


def survey_gpus() -> tuple[list[Device], list[str]]:
    """The GPU devices, software ones included, and why others are missing."""
    found, problems = [], []
    for kind, count in _GPU_COUNTS.items():
        try:
            indices = range(count())
        except DeviceError as error:
            indices = range(0)
            problems.append(f"{kind}: {error}")
        for index in indices:
            try:
                found.append(_open(kind, index))
            except DeviceError as error:
                problems.append(f"{kind}:{index}: {error}")
    return found, problems


def hardware_gpus(least: int = 1) -> list[Device]:
    """Those of the preferred driver, since one card may have two."""
    found, problems = survey_gpus()
    hardware = [device for device in found if device.is_hardware]
    hardware = [device for device in hardware if device.type == hardware[0].type]
    if len(hardware) >= least:
        return hardware
    problems += [f"{d} ({d.name}) is a software renderer" for d in found if not d.is_hardware]
    raise DeviceError("; ".join([f"{len(hardware)} hardware GPU(s) found", *problems]))


def _usable() -> str:
    return f"Usable here: {', '.join(map(str, devices()))}, and cpu:N for any N."


def opened() -> list[Device]:
    return list(_opened.values())


def devices() -> list[Device]:
    """The usable devices. Any ``"cpu:N"`` works as well."""
    return [_open("cpu", 0), *survey_gpus()[0], _open("refbackend", 0)]
