"""Where the C++ sources are: inside an installed package, or beside a checked-out one."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
FOLDER = _PACKAGE / "_csrc" if (_PACKAGE / "_csrc").exists() else _PACKAGE.parent / "csrc"
