"""The ways in which placement functions are told about devices."""

import operator
from collections.abc import Iterable
from typing import Any

import torch

from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._devices.registry import DeviceLike

DeviceList = DeviceLike | Iterable[DeviceLike | int]


def get_device(kind: DeviceLike = "gpu") -> Device:
    """The device of that name: by default the first hardware GPU, or else a `DeviceError`."""
    return registry.resolve(kind)


def with_ordinal(device: DeviceLike, ordinal: int | None) -> Device:
    if ordinal is None:
        return registry.resolve(device)
    if ":" in str(device):
        raise ValueError(
            f"the ordinal is given twice: in {str(device)!r}, and as device_ordinal={ordinal!r}"
        )
    return registry.resolve(f"{str(device).strip()}:{whole_number(ordinal, 'device_ordinal')}")


def whole_number(value: Any, meaning: str) -> int:
    try:
        return int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        raise ValueError(f"{meaning} must be a whole number, not {value!r}") from None


def listed(items: Any) -> list[Any]:
    """The items of a list or of a comma-separated string, or one item by itself."""
    if isinstance(items, str):
        return items.split(",") if items.strip() else []
    return list(items) if isinstance(items, Iterable) else [items]


def device_list(devices: DeviceList) -> list[Device]:
    """Here ``"c"`` also means ``"cpu:0"``, and a bare number a hardware GPU."""
    if not (names := listed(devices)):
        raise ValueError("devices is empty: name at least one")
    return [registry.resolve(_spelled_out(name)) for name in names]


def _spelled_out(name: DeviceLike | int) -> DeviceLike:
    if isinstance(name, Device | torch.device):
        return name
    text = "".join(str(name).split()).lower()
    return "cpu:0" if text == "c" else f"gpu:{text}" if text.isdigit() else text
