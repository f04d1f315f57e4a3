"""What this machine's processor can do."""

import contextlib
import functools
import platform
import re
from pathlib import Path


@functools.cache
def _field(names: str) -> str | None:
    with contextlib.suppress(OSError):
        text = Path("/proc/cpuinfo").read_text()
        if found := re.search(rf"^(?:{names})\s*:(.*)", text, re.MULTILINE):
            return found[1].strip()
    return None


def features() -> frozenset[str]:
    """By Linux's names for them."""
    return frozenset((_field("flags|Features") or platform.processor()).split())


def is_intel() -> bool:
    return _field("vendor_id") == "GenuineIntel"
