"""The runtime, which `setup.py` builds from `csrc/runtime`. Its `module.cpp` lists what it has."""

from typing import Any

def __getattr__(name: str) -> Any: ...
