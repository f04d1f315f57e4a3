"""Runs a script as Python would. As a program, it is each side of ``eagerbackend compare``, so it
imports nothing of the package unless the backend is asked for."""

import importlib
import os
import random
import runpy
import sys
import types
import zipfile
from pathlib import Path


def execute(script: str, arguments: list[str], *, is_module: bool) -> None:
    """As ``python script.py`` or ``python -m module`` would."""
    sys.argv = [script, *arguments]
    if is_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    elif os.path.isdir(script) or zipfile.is_zipfile(script):
        runpy.run_path(script, run_name="__main__")
    else:  # `run_path` would leave `__file__` relative, and take the module away at the end
        path = Path(script).absolute()
        sys.path[0] = str(path.resolve().parent)
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec"), vars(main))


def _execute_seeded(kind: str, script: str, *arguments: str) -> None:
    import numpy
    import torch

    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    if "EAGERBACKEND_DEVICE" in os.environ:
        importlib.import_module("eagerbackend")
    sys.path.insert(0, os.getcwd())  # the place that `-P` left empty
    execute(script, list(arguments), is_module=kind == "module")


if __name__ == "__main__":
    _execute_seeded(*sys.argv[1:])
