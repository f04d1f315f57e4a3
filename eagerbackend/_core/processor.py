"""What this machine's processor can do."""

import contextlib
import functools
import platform
import re
from pathlib import Path


@functools.cache
def features() -> frozenset[str]:
    """By Linux's names for them."""
    with contextlib.suppress(OSError):
        text = Path("/proc/cpuinfo").read_text()
        if listed := re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE):
            return frozenset(listed[1].split())
    return frozenset([platform.processor()])
