"""Finds the user's line on the stack."""

import contextlib
import inspect
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = (
    f"{Path(__file__).parents[1]}/",
    f"{Path(torch.__file__).parent}/",
    contextlib.__file__,
)


def users_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame
