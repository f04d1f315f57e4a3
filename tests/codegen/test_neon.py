"""The inner loops of ARM's contractions, in their machine code. No ARM processor is needed."""

import os
import re
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F

from eagerbackend._compiler import kernel_cache
from eagerbackend._devices import targets
from tests.planning import kernels_of

DISASSEMBLER, TARGET = "aarch64-linux-gnu-objdump", "armv8.2-dotprod"
pytestmark = pytest.mark.skipif(
    not shutil.which(DISASSEMBLER) and not os.environ.get("CI"),
    reason="binutils-aarch64-linux-gnu is not installed",
)


def innermost_loops(module, folder):
    """The instructions of each stretch that ends in its only branch, which goes to its start."""
    (folder / "elf").write_bytes(module[module.index(b"\x7fELF") :])
    listing = subprocess.check_output([DISASSEMBLER, "-d", "--no-show-raw-insn", folder / "elf"])
    lines = re.findall(r"^ *([0-9a-f]+):\t(.*)", listing.decode(), re.MULTILINE)
    straight = {}
    for address, text in lines:
        straight[address] = text
        if branch := re.match(r"(?:b|b\.\w+|[ct]bn?z)\t.*?([0-9a-f]+) <", text):
            if branch[1] in straight:
                yield [*straight.values()][[*straight].index(branch[1]) :]
            straight = {}


@pytest.mark.parametrize(
    ("program", "shapes", "dtype", "instruction", "count"),
    [
        (F.linear, [(200, 256), (256, 256)], torch.float32, r"fmla\tv\d+\.4s", 24),
        (F.linear, [(200, 256), (256, 256)], torch.float64, r"fmla\tv\d+\.2d", 24),
        (F.linear, [(3, 256), (256, 256)], torch.float32, r"fmla\tv\d+\.4s", 18),
        (F.conv2d, [(1, 64, 20, 20), (64, 64, 5, 5)], torch.float32, r"fmla\tv\d+\.4s", 24),
        (lambda a, b: torch._int_mm(a, b.t()), [(24, 256), (64, 256)], torch.int8, "sdot", 18),
    ],
    ids=["panels", "doubles", "dots", "convolution", "bytes"],
)
def test_a_tile_is_vector_multiply_adds_that_spill_nothing(
    program, shapes, dtype, instruction, count, tmp_path
):
    kernels = kernels_of(program, *(torch.ones(s, dtype=dtype) for s in shapes), target=TARGET)
    (kernel,) = (kernel for kernel in kernels if kernel.contraction)
    module = kernel_cache.request({kernel: "a tile"}, targets.named()[TARGET])[kernel].result()
    loops = innermost_loops(module, tmp_path)
    tile = max(loops, key=lambda loop: len(re.findall(instruction, "\n".join(loop))))
    text = "\n".join(tile)
    assert len(re.findall(instruction, text)) >= count, text
    assert len(tile) < 2.5 * count and not re.search(r"\b(sp|x29)\b", text), text
