"""What NVIDIA's and AMD's own compilers make of a bundle's kernels: for sm_90, or for RDNA3.

python -m tests.machine_code BUNDLE
"""

import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from eagerbackend._core.bundle import Bundle
from tests import drivers
from tests.support import ROOT, modules_of


class Compiled(NamedTuple):
    name: str
    registers: int
    spilled: int
    asks_for_matrices: bool
    has_matrix_instructions: bool


def assemble(ptx, folder, flag):
    (ptxas,) = (f for f in importlib.metadata.files("nvidia-cuda-nvcc-cu12") if f.name == "ptxas")
    (source := folder / "kernels.ptx").write_bytes(ptx)
    command = [ptxas.locate(), flag, "-arch=sm_90", source, "-o", folder / "kernels.cubin"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr


def by_ptxas(bundle, folder):
    for number, ptx in enumerate(modules_of(bundle)):
        bodies = dict(re.findall(r"\.entry (\w+)(.*?)(?=\.entry|\Z)", ptx.decode(), re.S))
        figures = r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
        for name, spilled, used in re.findall(figures, assemble(ptx, folder, "-v"), re.S):
            has_mma = "mma.sync" in bodies[name]
            yield Compiled(f"{name} of module {number}", int(used), int(spilled), has_mma, has_mma)


def shaders_in(bundle, folder):
    """Files, each with its entry point. A shader is a flatbuffer vector, after its length."""
    for number, module in enumerate(modules_of(bundle)):
        for start in (found.start() for found in re.finditer(b"\x03\x02\x23\x07", module)):
            shader = module[start:][: 4 * int.from_bytes(module[start - 4 : start], "little")]
            name = re.search(rb"kernel\d+", shader)[0].decode()
            (path := folder / f"{name} of module {number}").write_bytes(shader)
            yield path, name


def by_radv(bundle, folder, family="navi31"):
    program, size = folder / "radv", str(Bundle(bundle).target.subgroup_size)
    subprocess.run(
        ["c++", ROOT / "tests/radv_statistics.cpp", "-lvulkan", "-o", program], check=True
    )
    variables = os.environ | drivers.radv(family) | {"RADV_DEBUG": "shaders,shaderstats,nocache"}
    for path, name in shaders_in(bundle, folder):
        run = subprocess.run(
            [program, path, name, size], env=variables, check=True, capture_output=True, text=True
        )
        said = run.stdout + run.stderr
        used, spilled, scratch = (
            int(re.search(rf"^{figure}: (\d+)", said, re.M)[1])
            for figure in ("VGPRs", "Spilled VGPRs", "Scratch size")
        )
        asks = b"SPV_KHR_cooperative_matrix" in path.read_bytes()
        yield Compiled(path.name, used, spilled + scratch, asks, "v_wmma_" in said)


def main(bundle):
    compile_all = by_ptxas if Bundle(bundle).target.backend == "cuda" else by_radv
    with tempfile.TemporaryDirectory() as folder:
        kernels = list(compile_all(bundle, Path(folder)))
    spilling = [kernel for kernel in kernels if kernel.spilled]
    on_units = sum(kernel.has_matrix_instructions for kernel in kernels)
    print(*spilling, sep="\n")
    print(f"Of {len(kernels)} kernels, {on_units} use matrix units and {len(spilling)} spill.")
    return bool(spilling)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
