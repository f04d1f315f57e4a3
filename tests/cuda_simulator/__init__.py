"""A stand-in for NVIDIA's driver, which can run PTX on the CPU. It follows NVIDIA's manuals."""

import shlex
import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def build(folder, *, runs_kernels):
    """The environment in which it is used. Only ``libcuda.so.1`` exists, as in a container."""
    output = ["-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(["c++", "-shared", "-fPIC", *output, _HERE / "driver.cpp"], check=True)
    translator = shlex.join([sys.executable, "-IS", str(_HERE / "translate.py")])
    running = {"FAKE_CUDA_TRANSLATOR": translator, "FAKE_CUDA_FOLDER": folder}
    return {"LD_LIBRARY_PATH": folder} | (running if runs_kernels else {})
