"""The contractions fit in registers and reach the matrix units, by the vendors' own compilers."""

import subprocess

import pytest

from tests import drivers, machine_code
from tests.support import run_python

pytestmark = pytest.mark.long

CONTRACTIONS = """
import sys, torch, torch.nn.functional as F, eagerbackend as eb
from eagerbackend._core.target import MatrixUnit

half, device = getattr(torch, sys.argv[1]), eb.get_backend()
if units := sys.argv[2:]:
    size, *shape = map(int, units)
    own = (MatrixUnit("bf16", *shape), MatrixUnit("i8", *shape[:2], 32))
    device.target = device.target._replace(subgroup_size=size, matrix_units=own)

def ones(*shape, dtype=None):
    return torch.zeros(shape, dtype=dtype).add(1).requires_grad_()

def attend(channels, dtype=None, **options):
    return F.scaled_dot_product_attention(*ones(3, 1, 2, 99, channels, dtype=dtype), **options)

results = [
    F.linear(ones(2048, 64, dtype=half), ones(2048, 64, dtype=half)),
    F.conv2d(ones(8, 128, 32, 32, dtype=half), ones(128, 128, 3, 3, dtype=half), padding=1),
    attend(64, half, is_causal=True, dropout_p=0.1),
    attend(128, half),
    attend(256, half),
]
if not units:
    results += [
        F.linear(ones(1024, 64), ones(1024, 64), ones(1024)).relu(),
        F.conv2d(ones(8, 64, 32, 32), ones(64, 64, 3, 3), padding=1),
        F.linear(ones(8, 512, dtype=half), ones(4096, 512, dtype=half)),
        attend(64, is_causal=True),
        attend(128, is_causal=True),
    ]
for result in results:
    result.square().sum().backward()
narrow = torch.zeros(2048, 64, dtype=torch.int8) + 1
eb.synchronize(torch._int_mm(narrow, narrow.t()))
"""


def contractions_for(target, folder, *arguments):
    (script := folder / "script.py").write_text(CONTRACTIONS)
    command = "bundle", "--target", target, "-o", folder / "b", script, *arguments
    run_python("-m", "eagerbackend", *command, EAGERBACKEND_KERNEL_RANDOM=1)
    return folder / "b"


def check(kernels, on_matrix_units):
    assert not [kernel for kernel in kernels if kernel.spilled]
    assert all(kernel.asks_for_matrices == kernel.has_matrix_instructions for kernel in kernels)
    assert sum(kernel.has_matrix_instructions for kernel in kernels) >= on_matrix_units


def test_ptxas_spills_nothing(tmp_path):
    check([*machine_code.by_ptxas(contractions_for("cuda", tmp_path, "bfloat16"), tmp_path)], 15)


def test_radv_makes_wmma_instructions_and_spills_nothing(tmp_path):
    drivers.radv("navi31")
    check([*machine_code.by_radv(contractions_for("rdna3", tmp_path, "float16"), tmp_path)], 16)


def test_bfloat16_blocks_that_are_not_square_are_valid(tmp_path):
    """As Intel's are. No driver here runs them."""
    validator = drivers.installed(drivers.CONDA / "bin/spirv-val")
    bundle = contractions_for("rtx", tmp_path, "bfloat16", 16, 8, 16, 16)
    paths = [path for path, _ in machine_code.shaders_in(bundle, tmp_path)]
    assert sum(b"SPV_KHR_bfloat16" in path.read_bytes() for path in paths) >= 15
    for path in paths:
        subprocess.run([validator, "--target-env", "vulkan1.2", path], check=True)
