"""Calls a function in a new process, as glibc's allocator is configured when a process starts."""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from examples.allocator import KEEPING

ALLOCATORS = {"keeping": KEEPING, "stock": {}}


def call(function, *arguments, allocator="stock", environment=(), **options):
    """Arguments and result travel as JSON. `options` are those of `eagerbackend.configure`."""
    variables = {name: v for name, v in os.environ.items() if not name.startswith("MALLOC_")}
    variables.update(environment)
    variables |= {f"EAGERBACKEND_{option.upper()}": value for option, value in options.items()}
    with tempfile.NamedTemporaryFile("r") as reply:
        request = json.dumps([function.__module__, function.__name__, arguments, reply.name])
        command = [sys.executable, "-m", "benchmarks.fresh", request]
        variables |= ALLOCATORS[allocator]
        subprocess.run(command, env=variables, check=True)
        return json.load(reply)


def resident(field="VmRSS"):
    """Bytes of this process that are in memory. VmHWM is their peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


if __name__ == "__main__":
    module, name, arguments, reply = json.loads(sys.argv[1])
    Path(reply).write_text(json.dumps(getattr(importlib.import_module(module), name)(*arguments)))
