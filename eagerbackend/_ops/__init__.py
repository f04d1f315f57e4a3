"""What each aten op computes, in terms of primitives that lower correctly."""

import importlib
import pkgutil

from eagerbackend._ops.rule import RULES

__all__ = ["RULES"]

for _module in pkgutil.iter_modules(__path__):  # each registers its rules
    importlib.import_module(f"{__name__}.{_module.name}")
