"""The C++ memory reporter, which is built the first time that a driver's figures are asked for."""

import ctypes
import functools
import hashlib
import os
import sysconfig
import warnings
from typing import Any

from eagerbackend._core import cpp
from eagerbackend._core.stats import log

DriverMemory = tuple[int | None, int | None]
SOURCE = cpp.SOURCES / "memory_reporter.cpp"


@functools.cache
def _library() -> ctypes.CDLL | None:
    source, search_path = SOURCE.read_text(), os.environ.get("PATH", "")
    # ninja is a dependency, but its folder is not on the PATH unless the environment is activated.
    os.environ["PATH"] = os.pathsep.join([search_path, sysconfig.get_path("scripts")])
    try:
        from torch.utils.cpp_extension import load_inline

        built = load_inline(
            f"eagerbackend_memory_{hashlib.sha256(source.encode()).hexdigest()[:8]}",
            source,
            extra_ldflags=["-ldl"],
            with_cuda=False,
            is_python_module=False,
            no_implicit_headers=True,
        )
        return ctypes.CDLL(built)
    except Exception as error:
        log.debug("building the memory reporter failed", exc_info=True)
        cause = str(error).strip().splitlines()[0][:200]
        warnings.warn(
            f"the GPU memory reporter needs a C++ compiler, and could not be built ({cause}); "
            "driver_used and driver_total are None",
            stacklevel=1,
        )
        return None
    finally:
        os.environ["PATH"] = search_path


def ask(driver: str, which: Any) -> DriverMemory:
    """(used, total) bytes of the CUDA device with an ordinal, or of a physical Vulkan device."""
    if (library := _library()) is None:
        return None, None
    function = getattr(library, f"eagerbackend_{driver}_memory")
    function.restype = ctypes.c_char_p
    used, total = ctypes.c_int64(), ctypes.c_int64()
    if failure := function(which, ctypes.byref(used), ctypes.byref(total)):
        log.warning("the %s driver did not report its memory: %s", driver, failure.decode())
        return None, None
    return (used.value if used.value >= 0 else None), total.value
