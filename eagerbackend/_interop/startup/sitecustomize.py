"""Switches the backend on in a child process, if and when it imports torch.

A process-wide choice puts this folder on `PYTHONPATH`, so that Python runs this file as it starts.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_FOLDER = os.path.dirname(__file__)


def _switch_on(torch: object) -> None:
    if "eagerbackend" in sys.modules:  # it is what imports torch, and reads the variable itself
        return
    is_wanted = os.environ.get("EAGERBACKEND_DEVICE") or os.environ.get("EAGERBACKEND_AS_CUDA")
    if is_wanted and importlib.util.find_spec("eagerbackend"):  # it may be in another environment
        importlib.import_module("eagerbackend")


def _run_the_one_that_this_hides() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
    _hooks: dict[str, Any] = {"__name__": "eagerbackend_on_import"}
    with open(os.path.join(_FOLDER, os.pardir, "on_import.py"), "rb") as _file:
        exec(compile(_file.read(), _file.name, "exec"), _hooks)
    _hooks["when_imported"]("torch", _switch_on)
    _run_the_one_that_this_hides()
