"""All that differs between operating systems and processors. No other module tests for one.

Helper processes import it too, so it needs neither torch nor the runtime.
"""

import contextlib
import ctypes
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import platformdirs

ARCHITECTURE = {"AMD64": "x86_64"}.get(platform.machine(), platform.machine())
_IS_WINDOWS = sys.platform == "win32"
if _IS_WINDOWS:
    import msvcrt

    import psutil  # in place of calls for a group of processes
_TAKES_ESCAPES = 4
_SUPPORTED = ("linux", "x86_64"), ("linux", "aarch64"), ("win32", "x86_64")

# Why nothing may run here, if that is so.
REFUSAL = (
    None
    if (sys.platform, ARCHITECTURE) in _SUPPORTED
    else "eagerbackend runs on Linux (x86-64 and aarch64) and on Windows (x86-64), and this is "
    f"{platform.system().replace('Darwin', 'macOS')} on {platform.machine()}"
)
# Why no C++ is built on this machine, if that is so.
NO_BUILDS = "no C++ is built on Windows" if _IS_WINDOWS else None
CALLING_CONVENTION = "windows" if _IS_WINDOWS else "system-v"
# A float that no integer can hold becomes the nearest, and NaN 0. On x86 it becomes the lowest.
CASTS_SATURATE = ARCHITECTURE == "aarch64"
# Torch's `add` rounds ``alpha * other`` to a half type. On x86 it keeps that in float32.
ROUNDS_HALF_MULTIPLES = ARCHITECTURE == "aarch64"
# GCC makes one instruction of the last product and sum in `addcmul`. Microsoft's compiler does not.
FUSES_ADDCMUL = not _IS_WINDOWS

CUDA_DRIVER = "nvcuda.dll" if _IS_WINDOWS else "libcuda.so.1"
VULKAN_LOADER = "vulkan-1.dll" if _IS_WINDOWS else "libvulkan.so.1"
VULKAN_ADVICE = "Install the GPU's Vulkan driver" + (
    "" if _IS_WINDOWS else " and libvulkan1 (mesa-vulkan-drivers has a software one)"
)
MATH_LIBRARY = "ucrtbase.dll" if _IS_WINDOWS else "libm.so.6"
# Of torch's libraries, the one in which OpenMP's functions can be looked up.
OPENMP_LIBRARY = "libiomp5md" if _IS_WINDOWS else "torch_cpu"

_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
# Linux's names for torch's. No processor has the first of a row without the others.
_LINUX_NAMES = {
    "sse3": "pni", "sse4_2": "sse4_2 cx16 lahf_lm", "avx2": "avx2 movbe xsave", "bmi": "bmi1",
    "fma3": "fma", "lzcnt": "abm",
    **{f"avx512_{name}": f"avx512{name}" for name in ("bw", "cd", "dq", "f", "vl")},
}  # fmt: skip


def processor(capabilities: Callable[[], Any]) -> tuple[list[str], str]:
    """Its instruction sets by Linux's names, and its model. `capabilities` is torch's."""
    if _IS_WINDOWS:
        model = re.sub(r".*Family (\d+) Model (\d+).*, (\w+)", r"\3 \1 \2", platform.processor())
        names = [
            _LINUX_NAMES.get(name, name) for name, has in capabilities().items() if has is True
        ]
        # Torch lists only some of what the compiler may use, so the model counts as a feature.
        return [*" ".join(names).split(), model], model
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    found = dict(re.findall(r"^(.*?)\s*: (.*)", first, re.MULTILINE))
    model = " ".join(found[name] for name in _MODEL_FIELDS if name in found)
    return found.get("Features" if ARCHITECTURE == "aarch64" else "flags", "").split(), model


def library_file(name: str) -> str:
    return f"{name}.dll" if _IS_WINDOWS else f"lib{name}.so"


def cache_folder(name: str) -> Path:
    return platformdirs.user_cache_path(name, appauthor=False)


def is_own(file: IO[bytes]) -> bool:
    """Whether this user made it. On Windows, the access list of its folder sees to that."""
    return _IS_WINDOWS or os.fstat(file.fileno()).st_uid == os.geteuid()


def quoted(word: str) -> str:
    """For the user's shell."""
    return subprocess.list2cmdline([word]) if _IS_WINDOWS else shlex.quote(word)


def is_terminal(stream: IO[str]) -> bool:
    """Whether it takes escape sequences. A console on Windows does once it is asked to."""
    if sys.platform != "win32" or not stream.isatty():
        return stream.isatty()
    console, mode = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno())), ctypes.c_uint32()
    calls = ctypes.windll.kernel32
    is_console = calls.GetConsoleMode(console, ctypes.byref(mode))
    return bool(is_console and calls.SetConsoleMode(console, mode.value | _TAKES_ESCAPES))


def new_scratch(prefix: str) -> tuple[Path, str]:
    """A temporary folder, and a name for it that a shell in that folder takes as one word."""
    if sys.platform != "win32":
        return Path(tempfile.mkdtemp(prefix=prefix)), "."
    # LLVM makes the name absolute here. The user's folder has a short one, unless a disk has none.
    short = ctypes.create_unicode_buffer(1 << 15)
    ctypes.windll.kernel32.GetShortPathNameW(tempfile.gettempdir(), short, len(short))
    is_plain = re.fullmatch(r"[\w:\\~.-]+", short.value, re.ASCII)
    parent = short.value if is_plain else platformdirs.site_data_dir()
    return Path(folder := tempfile.mkdtemp(prefix=prefix, dir=parent)), folder


def at_fork(**hooks: Callable[[], object]) -> None:
    if not _IS_WINDOWS:
        os.register_at_fork(**hooks)


def start_group(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """A process that Ctrl-C does not reach, and that can be ended together with its children."""
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        return subprocess.Popen(command, creationflags=flags, **options)
    return subprocess.Popen(command, process_group=0, **options)


def _family(leader: int) -> Iterator["psutil.Process"]:
    """The leader comes last."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(leader)
        yield from (*process.children(recursive=True), process)


def kill_group(leader: int) -> None:
    if not _IS_WINDOWS:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)
        return
    for process in _family(leader):
        with contextlib.suppress(psutil.Error):
            process.kill()
            process.wait()  # it holds its files until then


def lower_priority(leader: int, niceness: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PGRP, leader, niceness)
        return
    for process in _family(leader):
        with contextlib.suppress(psutil.Error):
            process.nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)


def output_and_peak(child: subprocess.Popen[bytes]) -> tuple[bytes, int]:
    """Waits for it. The peak is the most memory that it, or any one of its children, held."""
    if not _IS_WINDOWS:
        assert child.stdout
        printed, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        return printed, usage.ru_maxrss << 10
    peak = 0
    while True:
        with contextlib.suppress(psutil.Error):
            peak = max([peak, *(one.memory_info().peak_wset for one in _family(child.pid))])
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=0.05)[0], peak
