"""The package ends after the last exit handler, since an older one than its own may use tensors."""

import atexit
import contextlib
from collections.abc import Callable

_actions = contextlib.ExitStack()


def at_last(action: Callable[[], object]) -> None:
    """As with `atexit`, the latest goes first."""
    _actions.callback(action)


class _Handler:
    """Python lets go of its exit handlers once it has called them all. A forked child may let go
    of them without calling any."""

    _was_called = False

    def __call__(self) -> None:
        self._was_called = True

    def __del__(self) -> None:
        if self._was_called:
            _actions.close()


atexit.register(_Handler())
