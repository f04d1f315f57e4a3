"""The C++ memory reporter, which is built the first time that a driver's figures are asked for."""

import ctypes
import functools
import hashlib
import os
import shutil
import sysconfig
from ctypes import c_bool, c_char_p, c_int64, c_void_p
from typing import Any

from eagerbackend._core import cpp, runtime, system
from eagerbackend._core.stats import log

DriverMemory = tuple[int | None, int | None]
SOURCE = cpp.SOURCES / "memory_reporter.cpp"
_Find = ctypes.CFUNCTYPE(c_void_p, c_char_p)
_Report = ctypes.CFUNCTYPE(c_char_p, _Find, c_bool, c_void_p, c_void_p, c_void_p)


def _build() -> ctypes.CDLL:
    from torch.utils.cpp_extension import load_inline

    source, search_path = SOURCE.read_text(), os.environ.get("PATH", "")
    name = f"eagerbackend_memory_{hashlib.sha256(source.encode()).hexdigest()[:8]}"
    # ninja is a dependency, but its folder is not on the PATH unless the environment is activated.
    os.environ["PATH"] = os.pathsep.join([search_path, sysconfig.get_path("scripts")])
    try:
        bare = {"with_cuda": False, "is_python_module": False, "no_implicit_headers": True}
        return ctypes.CDLL(load_inline(name, source, **bare))
    finally:
        os.environ["PATH"] = search_path


@functools.cache
def _report() -> Any:
    """The runtime has the same source in it, for a machine with no compiler."""
    try:
        if not system.NO_BUILDS and shutil.which(cpp.compiler()[0]):
            return _Report(("eagerbackend_report_memory", _build()))
    except Exception:
        log.debug("building the memory reporter failed", exc_info=True)
    return _Report(runtime.memory_reporter)


def ask(kind: str, driver: ctypes.CDLL, which: Any) -> DriverMemory:
    """(used, total) bytes of the CUDA device with an ordinal, or of a physical Vulkan device."""
    find = _Find(lambda name: ctypes.cast(getattr(driver, name.decode(), 0), c_void_p).value)
    used, total = c_int64(), c_int64()
    if failure := _report()(find, kind == "cuda", which, ctypes.byref(used), ctypes.byref(total)):
        log.warning("the %s driver did not report its memory: %s", kind, failure.decode())
        return None, None
    return (used.value if used.value >= 0 else None), total.value
