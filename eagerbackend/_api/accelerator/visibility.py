"""``CUDA_VISIBLE_DEVICES``. As with NVIDIA's driver, a script may set it until it uses a device."""

import itertools
import os
import warnings

from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._interop import device_type

VARIABLE = "CUDA_VISIBLE_DEVICES"
_candidates: list[Device] = []


def choose_from(devices: list[Device]) -> None:
    """NVIDIA's driver has hidden its own devices already."""
    if all(device.type != "cuda" for device in devices):
        _candidates[:] = devices
        refresh()


def refresh() -> None:
    if not _candidates:
        return
    by_number = {str(number): device for number, device in enumerate(_candidates)}
    given = os.environ.get(VARIABLE, ",".join(by_number))
    numbers = itertools.takewhile(by_number.__contains__, map(str.strip, given.split(",")))
    registry.torch_devices[:] = [by_number[number] for number in dict.fromkeys(numbers)]
    device_type.set_count(len(registry.torch_devices))
    if not registry.torch_devices:
        hidden = ", ".join(map(str, _candidates))
        warnings.warn(f"{VARIABLE}={given!r} hides every device ({hidden})", stacklevel=1)


def settle() -> None:
    refresh()
    if registry.torch_devices:
        _candidates.clear()
