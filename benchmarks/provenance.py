"""Keeps each result with the setting that it was measured in, so that none is taken for newer."""

import hashlib
import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

import torch

from eagerbackend._devices import registry

ROOT = Path(__file__).parents[1]
_LIBRARIES = "torch", "torch-mlir", "iree-base-compiler", "iree-base-runtime", "transformers"
_DIFFERENCES = {
    "code": "with other code",
    "machine": "on another machine",
    "device": "on another device",
    "libraries": "with other versions of libraries",
    "options": "with other EAGERBACKEND_ variables",
    "extent": "only in part",
}


def machine():
    facts = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    name = f"{facts.get('model name', platform.machine())} (family {facts.get('cpu family')})"
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def _digest(folders):
    files = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    sources = sorted(path for path in files if path.suffix in (".py", ".h", ".cpp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def versions():
    return {name: importlib.metadata.version(name) for name in _LIBRARIES}


def setting(device, harness):
    """All that decides a result. `harness` is the folder of the code that measures."""
    device = registry.resolve(device)
    options = {name: v for name, v in os.environ.items() if name.startswith("EAGERBACKEND_")}
    options.pop("EAGERBACKEND_CACHE_DIR", None)
    return {
        "code": _digest(["eagerbackend", "csrc", harness]),
        "machine": machine(),
        "device": [str(device), device.name],
        "libraries": versions(),
        "options": options,
    }


def save(path, result, setting):
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps({"setting": setting, "result": result}, indent=1))
    partial.replace(path)


def load(path):
    """The result and its setting, which is empty if the file is absent or is not one of ours."""
    try:
        kept = json.loads(path.read_text())
        return kept["result"], kept["setting"]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None, {}


def why_stale(path, setting):
    """None if the result at `path` was measured in this setting."""
    if not (own := load(path)[1]):
        return "it does not say what it was measured on" if path.exists() else "it was not measured"
    others = [_DIFFERENCES[name] for name in setting if own.get(name) != setting[name]]
    return f"it was measured {' and '.join(others)}" if others else None
