"""Which versions of torch are known to work, and what is said about the others."""

import importlib
import warnings
from typing import Any

import torch

OLDEST, NEWEST = "2.11", "2.16"
_SUPPORTED = f"torch {OLDEST} to {NEWEST}"


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


def is_at_least(version: str) -> bool:
    return _release(torch.__version__) >= _release(version)


def warn_if_untested() -> None:
    if not _release(OLDEST) <= _release(torch.__version__) <= _release(NEWEST):
        warnings.warn(
            f"eagerbackend is tested with {_SUPPORTED}, and this is torch {torch.__version__}. It "
            "relies on private parts of torch: check your program with the `verify` option.",
            stacklevel=1,
        )


def lacks(name: str) -> ImportError:
    return ImportError(
        f"torch {torch.__version__} has no {name}, which eagerbackend needs. Install {_SUPPORTED}."
    )


class Private:
    """A private module or class of torch, whose missing attributes raise a helpful error."""

    def __init__(self, module: str, class_name: str = "") -> None:
        self._where = module, class_name

    def __getattr__(self, name: str) -> Any:
        module, class_name = self._where
        try:
            owner = importlib.import_module(module)
            found = getattr(getattr(owner, class_name) if class_name else owner, name)
        except (AttributeError, ImportError):
            raise lacks(".".join(filter(None, [*self._where, name]))) from None
        setattr(self, name, found)
        return found
