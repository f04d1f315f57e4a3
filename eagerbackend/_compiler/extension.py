"""Builds a *part*, a folder of `csrc` that links with torch, once for each version of it, of torch
and of Python.

`torch.utils.cpp_extension` is not used: it cannot build in the background, and its lock outlives a
killed process.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import filelock
import torch

from eagerbackend._compiler import build_main, process_group, progress
from eagerbackend._compiler.process_group import ProcessGroup
from eagerbackend._core import cpp, system
from eagerbackend._core.exiting import at_last

MATCHER = "matcher"
_BACKGROUND_NICENESS = 5
# A program that ends sooner gains nothing from a build, which takes a core from its compilers.
_DELAY_SECONDS = 10
_RUNS_THAT_WAIT = [3 * 4**n for n in range(10)]
_DIGEST_SIZE = hashlib.sha256().digest_size


class BuildError(Exception):
    """The message says why there is no binary."""


@functools.cache
def binary_path(part: str = MATCHER) -> Path:
    cache = os.environ.get("TORCH_EXTENSIONS_DIR") or system.cache_folder("torch_extensions")
    folder = Path(cache, f"eagerbackend_{part}").expanduser().absolute()
    identity = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for source in sorted([*cpp.SOURCES.glob(f"{part}/*.[hc]*"), *cpp.SOURCES.glob("shared/*.h")]):
        identity.update(source.read_bytes())
    return folder / f"{identity.hexdigest()[:16]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def is_built(part: str = MATCHER) -> bool:
    try:
        with binary_path(part).open("rb") as file:
            is_ours, content = system.is_own(file), file.read()
    except OSError:
        return False
    return is_ours and hashlib.sha256(content[:-_DIGEST_SIZE]).digest() == content[-_DIGEST_SIZE:]


@contextlib.contextmanager
def building(part: str = MATCHER) -> Iterator[None]:
    """A block during which the module is built, if need be. Its end waits for that."""
    build = None if is_built(part) else Build(part, in_background=False)
    yield
    if build is not None:
        build.wait()


def load() -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"eagerbackend_{MATCHER}", binary_path())
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise BuildError(f"it does not fit this torch ({error})") from None
    spec.loader.exec_module(module)
    return module


class Build(ProcessGroup):
    """It ends with the program. No part of it is short enough to be kept for the next run, since
    reading torch's headers takes longer than a short script. So a few runs cut it short, and then
    one waits for it at its exit."""

    def __init__(self, part: str = MATCHER, *, in_background: bool) -> None:
        if system.NO_BUILDS:
            raise BuildError(system.NO_BUILDS)
        self._part, root, binary = part, Path(torch.__file__).parent, binary_path(part)
        scratch = binary.with_name(f"scratch-{uuid.uuid4().hex}")
        arguments = [
            *(str(binary), str(_DELAY_SECONDS * in_background)),
            *cpp.compiler(),
            *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden"),
            *("-isystem", str(root / "include"), "-isystem", sysconfig.get_path("include")),
            *(str(cpp.SOURCES / part / "module.cpp"), f"-L{root / 'lib'}"),
            *("-lc10", "-ltorch_cpu", "-ltorch_python"),
        ]
        try:
            binary.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            super().__init__("build_main", scratch, arguments, stderr=subprocess.STDOUT)
        except OSError as error:
            raise BuildError(str(error)) from None
        if in_background:
            self.step_back(_BACKGROUND_NICENESS)

    def wait(self) -> None:
        self._see_it_through()
        printed = self._output.read().decode(errors="replace")
        self.close()
        if not is_built(self._part):
            raise BuildError(printed.strip() or "the build was stopped")

    def is_done(self) -> bool:
        """Raises `BuildError` if it failed."""
        if self in process_group.running and not self.alive:
            self.wait()
        return self not in process_group.running

    def end(self) -> None:
        was_stopped = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        with contextlib.suppress(KeyboardInterrupt, OSError):
            if self.niceness and not was_stopped and self._has_been_cut_short_enough():
                self._see_it_through()
        self.kill()
        self._output.read()  # the pipe closes once the compiler's processes are gone too
        self.close()

    def _has_been_cut_short_enough(self) -> bool:
        """A wait that was in vain, or was skipped, puts the next one much further off."""
        if not self.alive or self._is_behind_another():
            return False
        tally = binary_path(self._part).with_suffix(".cut-short")
        with tally.open("ab") as file:
            file.write(b".")
            return file.tell() in _RUNS_THAT_WAIT

    def _is_behind_another(self) -> bool:
        """Another program's build, such as a parent's, goes on after this one's end."""
        try:
            with build_main.lock_of(binary_path(self._part)).acquire(blocking=False):
                return False
        except filelock.Timeout:
            return not self._scratch.exists()

    def _see_it_through(self) -> None:
        self.send("now")
        started = time.monotonic()
        with progress.shown() as show:
            while self.alive:
                seconds = time.monotonic() - started
                show(f"building the C++ module, once: {seconds:.0f} s (Ctrl-C stops that)")
                time.sleep(0.1)


def _end_all() -> None:
    for build in [group for group in process_group.running.copy() if isinstance(group, Build)]:
        build.end()


at_last(_end_all)
