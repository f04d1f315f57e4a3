"""The contractions fit in registers, by NVIDIA's and AMD's own compilers."""

import os
import re
import subprocess

import pytest

from tests.devices.test_cuda import assemble
from tests.support import ROOT, modules_of, require_device, run_python

CONTRACTIONS = """
import torch, torch.nn.functional as F
leaves = []
def ones(*shape, dtype=None):
    leaves.append(torch.zeros(shape, dtype=dtype).add(1).requires_grad_())
    return leaves[-1]
results = [
    F.linear(ones(1024, 64), ones(1024, 64), ones(1024)).relu(),
    F.conv2d(ones(8, 64, 32, 32), ones(64, 64, 3, 3), padding=1),
    *(F.scaled_dot_product_attention(*ones(3, 1, 2, 99, n), is_causal=True) for n in (64, 128)),
]
HALF = torch.bfloat16
results += [
    F.linear(ones(2048, 64, dtype=HALF), ones(2048, 64, dtype=HALF)),
    F.conv2d(ones(8, 64, 32, 32, dtype=HALF), ones(128, 64, 3, 3, dtype=HALF), padding=1),
    *(F.scaled_dot_product_attention(*ones(3, 1, 2, 99, n, dtype=HALF)) for n in (64, 128)),
]
for result in results:
    result.square().sum().backward()
import eagerbackend
eagerbackend.synchronize()
"""


def contractions_for(target, folder):
    (script := folder / "script.py").write_text(CONTRACTIONS)
    run_python("-m", "eagerbackend", "bundle", "--target", target, "-o", folder / "b", script)
    return folder / "b"


@pytest.mark.long
def test_ptxas_spills_nothing(tmp_path):
    bundle = contractions_for("cuda", tmp_path)
    assert any(b"mma.sync" in ptx for ptx in modules_of(bundle))
    report = "".join(assemble(ptx, tmp_path, "-v") for ptx in modules_of(bundle))
    assert report.count("used 1 barriers") >= 7
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}


def shaders_of(module):
    """Each is a flatbuffer vector of words, so its length comes just before it."""
    for start in (found.start() for found in re.finditer(b"\x03\x02\x23\x07", module)):
        yield module[start:][: 4 * int.from_bytes(module[start - 4 : start], "little")]


@pytest.mark.long
def test_radv_spills_nothing(tmp_path):
    require_device("vulkan")
    command = [tmp_path / "radv"]
    subprocess.run(
        ["c++", ROOT / "tests/radv_statistics.cpp", "-lvulkan", "-o", *command], check=True
    )
    for module in modules_of(contractions_for("vulkan", tmp_path)):
        for shader in shaders_of(module):
            (path := tmp_path / f"{len(command)}.spv").write_bytes(shader)
            command += [path, *set(re.findall(rb"kernel\d+", shader))]
    amd = {"RADV_FORCE_FAMILY": "navi21", "RADV_DEBUG": "shaderstats,nocache"}
    amd["VK_ICD_FILENAMES"] = "/usr/share/vulkan/icd.d/radeon_icd.x86_64.json"
    done = subprocess.run(command, env=os.environ | amd, check=True, capture_output=True, text=True)
    spills = re.findall(r"Spilled VGPRs: (\d+)", done.stdout + done.stderr)
    assert spills == ["0"] * (len(command) // 2)
    assert len(spills) >= 7
