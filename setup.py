"""Builds the runtime with the C++ compiler of PyPI's `ziglang`, so that users need none."""

import platform
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

OLDEST_GLIBC = "2.28"  # as for torch's wheels


class BuildWithZig(build_ext):
    def build_extension(self, extension: Extension) -> None:
        headers = Path(sysconfig.get_path("include"))
        if not (headers / "Python.h").exists():
            raise CompileError(f"Python's headers are not in {headers}. Install python3-dev.")
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        self.spawn([
            *(sys.executable, "-m", "ziglang", "c++"),
            *("-target", f"{platform.machine()}-linux-gnu.{OLDEST_GLIBC}"),
            *("-std=c++20", "-O2", "-DNDEBUG", "-s", "-fPIC", "-shared", "-fvisibility=hidden"),
            *("-isystem", pybind11.get_include(), "-isystem", str(headers)),
            *(*extension.sources, "-o", str(library)),
        ])  # fmt: skip


setup(
    packages=[
        *find_namespace_packages(include=["eagerbackend", "eagerbackend.*"]),
        "eagerbackend._csrc",
    ],
    package_dir={"eagerbackend._csrc": "csrc"},
    ext_modules=[Extension("eagerbackend._core.runtime", ["csrc/runtime/module.cpp"])],
    cmdclass={"build_ext": BuildWithZig},
)
