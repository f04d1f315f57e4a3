"""Switching the calling thread's backend."""

import atexit
import contextlib
import os
from collections.abc import Iterator

from eagerbackend._core import options, torch_internals
from eagerbackend._core.errors import DeviceError
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._devices.registry import DeviceLike
from eagerbackend._frontend.routes import Mode
from eagerbackend._interop import patches
from eagerbackend._interop.mode_stack import current_device, current_mode, replace_mode, using


def mode_for(device: DeviceLike | None) -> Mode | None:
    if device is None:
        return None
    chosen, bundle = registry.resolve(device), options.current.bundle
    if bundle is not None and not bundle.fits(chosen._target):
        raise DeviceError(f"{bundle} is for another target than {chosen} ({chosen._target.arch})")
    patches.install()
    return Mode(chosen)


def get_backend() -> Device | None:
    """The calling thread's backend device, or None."""
    return current_device()


def given_or_current(device: DeviceLike | None) -> Device:
    """By default the current backend, or else ``"cpu"``."""
    return registry.resolve((get_backend() or "cpu") if device is None else device)


def check_outside_other_modes() -> None:
    others = [mode for mode in torch_internals.mode_stack() if not isinstance(mode, Mode)]
    if others:
        raise RuntimeError(
            f"the backend cannot be set inside the block of {type(others[-1]).__name__}, which "
            "would pop it on exit. Use `with eagerbackend.backend(device):` there."
        )


def set_backend(device: DeviceLike | None) -> None:
    """Run this thread's torch code on `device` from here on. None switches the backend off."""
    mode = mode_for(device)
    if mode is not None or current_mode() is not None:
        check_outside_other_modes()
        replace_mode(mode)


@contextlib.contextmanager
def backend(device: DeviceLike | None) -> Iterator[None]:
    """`set_backend` for a block or, as a decorator, for a function."""
    with using(mode_for(device)):
        yield


def _switch_off() -> None:
    for mode in torch_internals.mode_stack():
        if isinstance(mode, Mode):
            mode.device = None
    replace_mode(None)


os.register_at_fork(after_in_child=_switch_off)  # data loader workers stay on native torch
atexit.register(_switch_off)
