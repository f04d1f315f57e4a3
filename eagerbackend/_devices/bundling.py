"""A stand-in for a device that need not be present, on which a script's kernels are collected."""

from typing import NoReturn

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.kernel import Kernel
from eagerbackend._devices import targets
from eagerbackend._devices.host import HostDevice


class BundlingDevice(HostDevice):
    """It plans as its target would and notes each kernel; native torch computes the values."""

    is_hardware = True

    def __init__(self, name: str) -> None:
        if (target := targets.named().get(name.strip().lower())) is None:
            raise DeviceError(f"unknown target {name!r}: choose from {', '.join(targets.named())}")
        super().__init__(target.backend, 0, target)
        self.collected = {}

    def load(self, binary: bytes, kernel: Kernel) -> NoReturn:
        raise DeviceError("no kernel runs while a bundle is recorded")
