"""Builds the C++ fast path, once for each version of it, of torch and of Python.

`torch.utils.cpp_extension` is not used: it cannot build in the background, and its lock outlives a
killed process. The library ends in its own SHA-256, which the loader ignores and `load` checks.
"""

import atexit
import contextlib
import fcntl
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sysconfig
import threading
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType

import torch

from eagerbackend._core import cpp

_NAME = "eagerbackend_fast_path"
_SOURCES = cpp.SOURCES / "fast_path"
_TIME_LIMIT_SECONDS = 600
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


def load() -> ModuleType:
    spec = importlib.util.spec_from_file_location(_NAME, library_path())
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise BuildError(f"it does not fit this torch ({error})") from None
    spec.loader.exec_module(module)
    return module


def start_build(*, in_spare_time: bool) -> Future[None]:
    done: Future[None] = Future()

    def build() -> None:
        try:
            _build_once(in_spare_time)
        except (BuildError, OSError, subprocess.TimeoutExpired) as error:
            done.set_exception(BuildError(str(error)))
        else:
            done.set_result(None)

    threading.Thread(target=build, name="eagerbackend", daemon=True).start()
    return done


def _build_once(in_spare_time: bool) -> None:
    """Of several processes, one builds and the others wait for it."""
    folder = library_path().parent
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if is_built():
            return
        scratch = folder / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)  # from a process that was killed
        scratch.mkdir()
        try:
            built = _compile(scratch, in_spare_time)
            content = built.read_bytes()
            built.write_bytes(content + hashlib.sha256(content).digest())
            built.replace(library_path())
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _compile(scratch: Path, in_spare_time: bool) -> Path:
    root, output = Path(torch.__file__).parent, scratch / f"{os.getpid()}.so"
    command = [
        *(["nice", "-n", "19"] if in_spare_time else []),
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-std=c++20", "-O1", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden"),
        *("-isystem", str(root / "include"), "-isystem", sysconfig.get_path("include")),
        *(str(_SOURCES / "module.cpp"), "-o", str(output), f"-L{root / 'lib'}"),
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"TMPDIR": str(scratch)},
        process_group=0,
    ) as compiler:
        stop = functools.partial(_stop, compiler, os.getpid(), scratch)
        atexit.register(stop)
        try:
            printed = compiler.communicate(timeout=_TIME_LIMIT_SECONDS)[0].decode(errors="replace")
        finally:
            atexit.unregister(stop)
            stop()
    if compiler.returncode:
        errors = [line for line in printed.splitlines() if "error" in line]
        raise BuildError(f"the C++ compiler failed ({(errors or [printed.strip()])[0][-200:]})")
    return output


def _stop(compiler: subprocess.Popen[bytes], parent: int, scratch: Path) -> None:
    if os.getpid() == parent and compiler.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(compiler.pid, signal.SIGKILL)
        shutil.rmtree(scratch, ignore_errors=True)
