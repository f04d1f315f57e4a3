"""Finds out that pending work may not fit in memory, before anything builds on it.

The question is asked before an op that writes in place, and before a heavy op, whose result has to
be stored. Other ops stay pending whatever their size, since fusion may do without their results.
"""

from eagerbackend._core import runtime
from eagerbackend._devices.device import Device
from eagerbackend._runtime import budgets

REASON = "memory is short"
_CREDIT_BYTES = 64 << 20
_MARGIN = 2  # for the scratch memory of kernels and library calls


def is_enough(device: Device, nbytes: int) -> bool:
    """For the results of all pending ops, as if none were fused away, and `nbytes` more."""
    if nbytes <= device.state.credit:
        return True
    if device.has_room(_MARGIN * (device.state.promised + nbytes + _CREDIT_BYTES)):
        device.state.credit = nbytes + _CREDIT_BYTES
        return True
    budgets.drop_unwanted()
    runtime.kept_copies.clear()
    needed = _MARGIN * (device.state.promised + nbytes)
    return not needed or device.has_room(needed)
