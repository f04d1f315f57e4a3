"""Finds the user's line on the stack."""

import contextlib
import inspect
import os
import sysconfig
from pathlib import Path
from types import FrameType

import torch

PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"  # how the names of its files start
_LIBRARIES = (PACKAGE, f"{Path(torch.__file__).parent}{os.sep}", contextlib.__file__)
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "<frozen "


def users_frame(*, outside_packages: bool = False) -> FrameType | None:
    """A line in another installed package counts, unless the user is to change it."""
    skipped = _LIBRARIES + _INSTALLED if outside_packages else _LIBRARIES
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(skipped):
        frame = frame.f_back
    return frame
