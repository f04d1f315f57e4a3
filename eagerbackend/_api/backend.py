"""Switching the backend of the calling thread, or of the whole process."""

import contextlib
import os
from collections.abc import Iterator

from eagerbackend._compiler import kernel_cache
from eagerbackend._core import options, system, torch_internals
from eagerbackend._core.errors import DeviceError
from eagerbackend._core.exiting import at_last
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._devices.registry import DeviceLike
from eagerbackend._frontend.dispatch import Mode
from eagerbackend._interop import inheritance, patches, reports
from eagerbackend._interop.mode_stack import current_device, current_mode, replace_mode, using


def mode_for(device: DeviceLike | None) -> Mode | None:
    if device is None:
        return None
    chosen, bundle = registry.resolve(device), options.current.bundle
    if bundle is not None and not bundle.fits(chosen.target):
        raise DeviceError(f"{bundle} is for another target than {chosen} ({chosen.target.arch})")
    patches.install(chosen)
    kernel_cache.start_early(options.current.cache_dir, chosen.target)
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


def set_backend(device: DeviceLike | None, *, process_wide: bool = False) -> None:
    """Run this thread's torch code on `device` from here on. None switches the backend off.

    With `process_wide`, threads and Python processes that start later do so too. The workers of
    data loaders, and children that are only forked, stay on native torch.
    """
    mode = mode_for(device)
    if mode is not None or current_mode() is not None:
        check_outside_other_modes()
    if process_wide:
        inheritance.offer_to_threads(mode.device if mode else None)
        inheritance.offer_to_children(options.DEVICE_VARIABLE, mode.device if mode else None)
        if mode is not None:
            mode = inheritance.shared_mode
            reports.report_at_exit()
    else:
        inheritance.keep_from_threads(mode)
    replace_mode(mode)


def follow_environment() -> None:
    if name := os.environ.get(options.DEVICE_VARIABLE):
        try:
            set_backend(name, process_wide=True)
        except DeviceError as error:
            raise DeviceError(f"{options.DEVICE_VARIABLE}: {error}") from None


@contextlib.contextmanager
def backend(device: DeviceLike | None) -> Iterator[None]:
    """`set_backend` for a block or, as a decorator, for a function."""
    with using(mode_for(device)):
        yield


system.at_fork(after_in_child=inheritance.switch_off)
at_last(inheritance.switch_off)
