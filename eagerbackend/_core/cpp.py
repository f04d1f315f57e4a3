"""The package's C++: its sources, their compiler, and the matcher once that is loaded."""

import os
import shlex
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
SOURCES = _PACKAGE / "_csrc" if (_PACKAGE / "_csrc").exists() else _PACKAGE.parent / "csrc"

module: Any = None


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")
