"""Builds the C++ fast path, once for each version of it, of torch and of Python.

`torch.utils.cpp_extension` is not used: it cannot build in the background, and its lock outlives a
killed process.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

from eagerbackend._core import cpp
from eagerbackend._core.leaks import never_free

_NAME = "eagerbackend_fast_path"
_SOURCES = cpp.SOURCES / "fast_path"
_BACKGROUND_NICENESS = 5
_DIGEST_SIZE = hashlib.sha256().digest_size


class BuildError(Exception):
    """The message says why there is no library."""


@functools.cache
def library_path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch_extensions")
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache, _NAME).expanduser()
    identity = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for source in sorted(_SOURCES.glob("*.[hc]*")):
        identity.update(source.read_bytes())
    return folder / f"{identity.hexdigest()[:16]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def is_built() -> bool:
    try:
        with library_path().open("rb") as file:
            is_ours, content = os.fstat(file.fileno()).st_uid == os.geteuid(), file.read()
    except OSError:
        return False
    return is_ours and hashlib.sha256(content[:-_DIGEST_SIZE]).digest() == content[-_DIGEST_SIZE:]


def wait_until_built() -> None:
    if not is_built():
        Build(in_background=False).wait()


def load() -> ModuleType:
    spec = importlib.util.spec_from_file_location(_NAME, library_path())
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise BuildError(f"it does not fit this torch ({error})") from None
    spec.loader.exec_module(module)
    return module


class Build:
    """It goes on after the program ends, so that short runs also come by the module."""

    def __init__(self, *, in_background: bool) -> None:
        root = Path(torch.__file__).parent
        command = [
            *(sys.executable, "-P", str(Path(__file__).with_name("build_main.py"))),
            str(library_path()),
            *shlex.split(os.environ.get("CXX", "c++")),
            *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden"),
            *("-isystem", str(root / "include"), "-isystem", sysconfig.get_path("include")),
            *(str(_SOURCES / "module.cpp"), f"-L{root / 'lib'}"),
            *("-lc10", "-ltorch_cpu", "-ltorch_python"),
        ]
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                process_group=0 if in_background else None,
            )
        except OSError as error:
            raise BuildError(str(error)) from None
        if in_background:
            never_free(self._process)  # it would warn of a process that is still running
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PGRP, self._process.pid, _BACKGROUND_NICENESS)

    def wait(self) -> None:
        printed = self._process.communicate()[1]
        if not is_built():
            raise BuildError(printed.strip() or "the build was stopped")

    def is_done(self) -> bool:
        """Raises `BuildError` if it failed."""
        if self._process.returncode is None and self._process.poll() is not None:
            self.wait()
        return self._process.returncode is not None
