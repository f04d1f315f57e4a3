"""From a device's name to the device."""

import re
import threading
from collections.abc import Callable

import torch

from eagerbackend._core.errors import DeviceError
from eagerbackend._runtime.cpu import CpuDevice
from eagerbackend._runtime.device import Device
from eagerbackend._runtime.refbackend import ReferenceDevice

DeviceLike = Device | str | torch.device

_KINDS: dict[str, Callable[[int], Device]] = {"cpu": CpuDevice, "refbackend": ReferenceDevice}
_opened: dict[tuple[str, int], Device] = {}
_opening = threading.RLock()


def resolve(device: DeviceLike) -> Device:
    if isinstance(device, Device):
        return device
    parsed = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", str(device).strip().lower())
    if not isinstance(device, str | torch.device) or not parsed or parsed[1] not in _KINDS:
        raise DeviceError(f"unknown device {device!r}. {_choices()}")
    key = parsed[1], int(parsed[2] or 0)
    with _opening:
        if key not in _opened:
            _opened[key] = _KINDS[key[0]](key[1])
    return _opened[key]


def _choices() -> str:
    return f"Usable here: {', '.join(map(str, devices()))}, and cpu:N for any N."


def opened() -> list[Device]:
    return list(_opened.values())


def devices() -> list[Device]:
    """The usable devices. Any ``"cpu:N"`` works as well."""
    return [resolve("cpu"), resolve("refbackend")]
