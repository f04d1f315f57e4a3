"""The package's C++: where its sources are, and the matcher once that is loaded."""

from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
SOURCES = _PACKAGE / "_csrc" if (_PACKAGE / "_csrc").exists() else _PACKAGE.parent / "csrc"

module: Any = None
