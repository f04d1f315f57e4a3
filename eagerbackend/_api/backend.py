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


def current_mode() -> Mode | None:
    return next((m for m in reversed(torch_internals.mode_stack()) if isinstance(m, Mode)), None)


def replace_mode(new: Mode | None) -> None:
    """Put `new` where our mode is on the thread's stack, or else on top."""
    old, above = current_mode(), []
    while old is not None and (mode := torch_internals.pop_mode()) is not old:
        above.append(mode)
    for mode in filter(None, [new, *reversed(above)]):
        torch_internals.push_mode(mode)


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
    mode = current_mode()
    return mode.device if mode else None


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
    previous = current_mode()
    replace_mode(mode_for(device))
    try:
        yield
    finally:
        replace_mode(previous)


def _switch_off() -> None:
    for mode in torch_internals.mode_stack():
        if isinstance(mode, Mode):
            mode.device = None
    replace_mode(None)


os.register_at_fork(after_in_child=_switch_off)  # data loader workers stay on native torch
atexit.register(_switch_off)
