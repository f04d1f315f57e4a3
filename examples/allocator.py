"""The allocator under which the demo and the benchmarks time both sides.

glibc's stock one hands large blocks back to the system, so native torch pays for page faults at
each op. That is a cost of the allocator, which any user can remove with these variables.
"""

import os
import sys

KEEPING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}


def restart_keeping_freed_memory():
    """glibc reads the variables when a process starts."""
    if not KEEPING.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | KEEPING)
