"""Keeps ops working in exit handlers that run after torch's own, which removes every op and kernel
that was registered from Python: ours, and those that torch needs to dispatch a subclass."""

import atexit
import functools

from eagerbackend._core import torch_internals
from eagerbackend._core.exiting import at_last


def _put_off_removals() -> None:
    for finalizer in torch_internals.library_finalizers():
        if found := finalizer.detach():
            _, remove, args, kwargs = found
            at_last(functools.partial(remove, *args, **kwargs))


def install() -> None:
    atexit.register(_put_off_removals)
