"""Runs a function once a module is imported. Importing torch's compilers here would take seconds.

A child process loads this file by its path, before torch, so it uses only the standard library.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any


class _Watcher:
    """Finds a module as the other finders would, and hears when it has run."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action
        self._is_waiting = True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or not self._is_waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later)
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._notify)
        return spec

    def _notify(self, module: Any) -> None:
        self._is_waiting = False  # it stays listed, as another thread may be walking the list
        self._action(module)


class _Loader:
    def __init__(self, loader: Any, notify: Callable[[Any], None]) -> None:
        self._loader, self._notify = loader, notify

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._notify(module)


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        action(importlib.import_module(name))  # waits for a thread that is still importing it
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


def adapt_when_imported(name: str, adapt: Callable[[Any], None]) -> None:
    """For a library of any version. One that lacks the part to be adapted is left as it is."""

    def attempt(module: Any) -> None:
        with contextlib.suppress(AttributeError):
            adapt(module)

    when_imported(name, attempt)
