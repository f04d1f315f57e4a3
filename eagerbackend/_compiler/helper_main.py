"""Runs the `main` of a module beside it in a helper process, with the rest of the arguments."""

import importlib
import json
import os
import sys
import types
from pathlib import Path

if __name__ == "__main__":
    sys.path[:] = json.loads(os.environ["_EAGERBACKEND_PATH"])
    # A bare package in place of the real one, whose import of torch would cost seconds.
    package = sys.modules["eagerbackend"] = types.ModuleType("eagerbackend")
    package.__path__ = [str(Path(__file__).parents[1])]
    sys.exit(importlib.import_module(f"eagerbackend._compiler.{sys.argv[1]}").main(*sys.argv[2:]))
