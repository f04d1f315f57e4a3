"""Our mode's place on the calling thread's stack of dispatch modes."""

import contextlib
from collections.abc import Iterator

from eagerbackend._core import torch_internals
from eagerbackend._devices.device import Device
from eagerbackend._frontend.dispatch import Mode


def current_mode() -> Mode | None:
    return next((m for m in reversed(torch_internals.mode_stack()) if isinstance(m, Mode)), None)


def current_device() -> Device | None:
    mode = current_mode()
    return mode.device if mode else None


def replace_mode(new: Mode | None) -> None:
    """Put `new` where our mode is, or else below the others: it hands no call on to them."""
    old, above = current_mode(), []
    if old is None and new is None:
        return
    for mode in reversed(torch_internals.mode_stack()):
        if mode.is_infra_mode() or torch_internals.pop_mode() is old:
            break
        above.append(mode)
    for mode in filter(None, [new, *reversed(above)]):
        torch_internals.push_mode(mode)


@contextlib.contextmanager
def using(mode: Mode | None) -> Iterator[None]:
    previous = current_mode()
    replace_mode(mode)
    try:
        yield
    finally:
        replace_mode(previous)
