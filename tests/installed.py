"""What `check_install.sh` runs in each installation, "with-compiler" or "without-compiler"."""

import shutil
import sys
from pathlib import Path

import torch
from torch import nn

import eagerbackend as eb
from eagerbackend._core import cpp

has_compiler = sys.argv[1] == "with-compiler"
assert any(map(shutil.which, ["c++", "cc", "g++", "gcc"])) == has_compiler
assert Path(eb.__file__).is_relative_to(sys.prefix)
assert Path(eb.__file__).with_name("py.typed").exists()


def train():
    """Enough calls for the matcher to be asked for."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)), torch.randn(32, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        (loss := (model(x) - x).square().mean()).backward()
        optimizer.step()
    return loss.item()


expected = train()
for device in ("cpu", "vulkan"):
    eb.reset_stats()
    with eb.backend(device), eb.configure(strict=True):
        torch.testing.assert_close(train(), expected, rtol=1e-4, atol=0)
    assert eb.stats().launches >= 40 and (has_compiler or eb.stats().compiles), eb.stats()
    print(f"{sys.argv[1]}: {eb.stats().launches} launches on {device}")

assert (cpp.module is not None) == has_compiler
assert eb.memory_info("vulkan").driver_total
