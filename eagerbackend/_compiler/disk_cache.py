"""Compiled kernels on disk, one file each, named by the hash of all that decides their code.

A file is the SHA-256 of its name and binary, then the binary. A damaged binary can crash IREE's
loader or give wrong numbers, so a file that fails the check is treated as absent.
"""

import contextlib
import functools
import glob
import hashlib
import importlib.metadata
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from eagerbackend._core import options, system
from eagerbackend._core.kernel import Kernel
from eagerbackend._core.target import Target

SIZE_LIMIT = 512 << 20
TOOLS = ("torch-mlir", "iree-base-compiler", "iree-base-runtime", "mpmath", "numpy")
_SUFFIX = ".ebkernel"
_PARTIAL = "partial-"
_WRITES_BETWEEN_SWEEPS = 256
_DIGEST_SIZE = hashlib.sha256().digest_size

_writes = 0
_unusable: set[Path] = set()


def compiler_sources() -> list[Path]:
    """All of this package that a compiler process runs."""
    package = Path(__file__).parents[1]
    shared = "contraction dropout dtypes kernel recurrent_cells system target threefry".split()
    sources = [package / f"_core/{name}.py" for name in shared]
    sources += (package / f"_compiler/{name}.py" for name in ("iree", "lifeline", "worker_main"))
    return sources + sorted((package / "_codegen").rglob("*.py"))


@functools.cache
def code_version() -> str:
    """Changes whenever the same kernel description could mean different code."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, compiler_sources()))).hexdigest()[:16]


@functools.cache
def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def key_of(kernel: Kernel, target: Target) -> str:
    parts = kernel, target.for_compiler(), code_version(), *map(installed_version, TOOLS)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _digest(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


def read(folder: Path, key: str) -> bytes | None:
    path = folder / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            if not system.is_own(file):  # a kernel is executable code
                return None
            digest, binary = file.read(_DIGEST_SIZE), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return binary if digest == _digest(key, binary) else None


def create(folder: Path) -> None:
    """While the program runs, and only once: a folder that is removed must not come back."""
    if folder not in options.seen_folders:
        options.seen_folders.add(folder)
        with _warning_once(folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)


@contextlib.contextmanager
def _warning_once(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if folder not in _unusable:
            _unusable.add(folder)
            warnings.warn(f"kernels cannot be saved in {folder}: {error}", stacklevel=1)


def write(folder: Path, key: str, binary: bytes) -> None:
    global _writes
    with _warning_once(folder), contextlib.suppress(FileNotFoundError):  # it has been removed
        descriptor, partial = tempfile.mkstemp(dir=folder, prefix=_PARTIAL, suffix=_SUFFIX)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, binary) + binary)
            with contextlib.suppress(PermissionError):  # on Windows, while another reads it
                os.replace(partial, folder / (key + _SUFFIX))
        finally:
            Path(partial).unlink(missing_ok=True)
    if _writes % _WRITES_BETWEEN_SWEEPS == 0:
        evict(folder, SIZE_LIMIT)
    _writes += 1


def has_entries(folder: Path) -> bool:
    return bool(next(glob.iglob("*" + _SUFFIX, root_dir=folder), None))


def entries(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """Our files in the folder, most recently used first."""
    found = []
    for path in folder.glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):  # another process may be evicting too
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime)


def evict(folder: Path, limit: int) -> None:
    total = 0
    for path, status in entries(folder):
        total += max(status.st_size, 1)
        abandoned = path.name.startswith(_PARTIAL) and time.time() - status.st_mtime > 3600
        if total > limit or abandoned:
            with contextlib.suppress(OSError):
                path.unlink()
