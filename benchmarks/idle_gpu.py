"""A stand-in for a GPU that launches every kernel, and computes nothing."""

from eagerbackend._core import runtime
from eagerbackend._devices.bundling import BundlingDevice


class IdleDevice(BundlingDevice):
    """For work that native torch would take hours to compute. It notes each kernel in `loaded`."""

    def __init__(self, target, loaded):
        super().__init__(target)
        self.collected, self._loaded = None, loaded

    def load(self, binary, kernel):
        self._loaded.setdefault(kernel, "rehearsed")
        return self.code_at(runtime.always_true, None)
