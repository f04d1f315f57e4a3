"""Builds the runtime with the C++ compiler of PyPI's `ziglang`, so that users need none.

`tools/build_wheels.sh` builds it for other platforms.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# The glibc is the oldest that torch's wheels take.
FLAGS = {
    "linux-x86_64": ["-target", "x86_64-linux-gnu.2.28", "-fPIC"],
    "linux-aarch64": ["-target", "aarch64-linux-gnu.2.28", "-fPIC"],
    "win-amd64": ["-target", "x86_64-windows-gnu", "-DMS_WIN64"],
}


class BuildWithZig(build_ext):
    def build_extension(self, extension: Extension) -> None:
        headers = Path(os.environ.get("PYTHON_HEADERS") or sysconfig.get_path("include"))
        if not (headers / "Python.h").exists():
            raise CompileError(f"Python's headers are not in {headers}. Install python3-dev.")
        python = map(str, headers.parent.glob("libs/python3[0-9][0-9].lib"))  # only Windows has it
        built, library = Path(self.build_temp, "runtime"), self.get_ext_fullpath(extension.name)
        for folder in built.parent, Path(library).parent:
            folder.mkdir(parents=True, exist_ok=True)
        self.spawn([
            *(sys.executable, "-m", "ziglang", "c++", *FLAGS[sysconfig.get_platform()]),
            *("-std=c++20", "-O2", "-DNDEBUG", "-s", "-shared", "-fvisibility=hidden"),
            *("-isystem", pybind11.get_include(), "-isystem", str(headers)),
            *("-idirafter", str(headers.parent)),  # where Debian keeps the true `pyconfig.h`
            *(*extension.sources, *python, "-o", str(built)),
        ])  # fmt: skip
        shutil.move(built, library)


# Elsewhere the package installs without it, and says that it cannot run when a backend is set.
runtime = Extension("eagerbackend._core.runtime", ["csrc/runtime/module.cpp"])
inner = find_namespace_packages("eagerbackend", exclude=["*__pycache__"])
setup(
    packages=[
        "eagerbackend",
        *(f"eagerbackend.{name}" for name in [*inner, "_csrc"]),
    ],
    package_dir={"eagerbackend._csrc": "csrc"},
    ext_modules=[runtime] if sysconfig.get_platform() in FLAGS else [],
    cmdclass={"build_ext": BuildWithZig},
)
