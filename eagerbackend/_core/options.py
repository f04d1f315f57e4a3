"""Process-wide options and their environment variables."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from eagerbackend._core import system
from eagerbackend._core.bundle import Bundle

# The process-wide backend, and the devices to name "cuda". Unlike options, they change torch.
DEVICE_VARIABLE, CUDA_VARIABLE = "EAGERBACKEND_DEVICE", "EAGERBACKEND_AS_CUDA"
COMPILE_POLICIES = ("auto", "wait", "background")

SWITCHES = {"1": True, "true": True, "on": True, "yes": True}
SWITCHES |= {"0": False, "false": False, "off": False, "no": False}


def _switch(value: object) -> bool:
    try:
        return SWITCHES[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"choose one of {', '.join(SWITCHES)}") from None


def _switch_or_none(value: object) -> bool | None:
    return None if value is None else _switch(value)


def _compile_policy(value: object) -> str:
    policy = str(value).strip().lower()
    if policy not in COMPILE_POLICIES:
        raise ValueError(f"choose one of {', '.join(COMPILE_POLICIES)}")
    return policy


# The cache folders that have existed since they were chosen. One that is removed is not made again.
seen_folders: set[Path] = set()


def _cache_dir(value: object) -> Path:
    if value is None:
        value = system.cache_folder("eagerbackend")
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("give the path of a folder")
    folder = Path(value).expanduser().absolute()
    (seen_folders.add if os.path.isdir(folder) else seen_folders.discard)(folder)
    return folder


def _bundle(value: object) -> Bundle | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise ValueError("give the path of a file")
    return None if value is None else Bundle(Path(value).expanduser())


@dataclass(slots=True)
class Options:
    fuse: bool = True
    strict: bool = False
    compile: str = "wait"
    verify: bool = False
    defer_checks: bool = False
    kernel_random: bool | None = None  # by default, only on devices named ``cuda``
    fast_path: bool = True
    cache_dir: Path = _cache_dir(None)  # noqa: RUF009 - a path is immutable
    bundle: Bundle | None = None


_PARSERS: dict[str, Callable[[object], Any]] = {field.name: _switch for field in fields(Options)}
_PARSERS |= {"compile": _compile_policy, "cache_dir": _cache_dir, "bundle": _bundle}
_PARSERS["kernel_random"] = _switch_or_none


def _parse(name: str, value: object, source: str) -> Any:
    if name not in _PARSERS:
        raise TypeError(f"unknown option {name!r}: choose from {', '.join(_PARSERS)}")
    try:
        return _PARSERS[name](value)
    except ValueError as error:
        raise ValueError(f"{source}={value!r} is not valid: {error}") from None


def variable_of(name: str) -> str:
    return f"EAGERBACKEND_{name.upper()}"


def _from_environment() -> Options:
    variables = {name: variable_of(name) for name in _PARSERS}
    given = {name: variable for name, variable in variables.items() if os.environ.get(variable)}
    return Options(**{name: _parse(name, os.environ[v], v) for name, v in given.items()})


current = _from_environment()


def _assign(values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(current, name, value)


def configure(**options: object) -> contextlib.AbstractContextManager[object]:
    """Set options for the process. As a ``with`` block, restore them on exit.

    The options are ``fuse``, ``strict``, ``compile``, ``verify``, ``defer_checks``,
    ``kernel_random``, ``fast_path``, ``cache_dir`` and ``bundle``.
    """
    parsed = {name: _parse(name, value, name) for name, value in options.items()}
    restore = contextlib.ExitStack()
    restore.callback(_assign, {name: getattr(current, name) for name in parsed})
    _assign(parsed)
    return restore
