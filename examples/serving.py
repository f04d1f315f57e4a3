"""Save scripted models that place their own work, then load and run them in another process.

    python examples/serving.py export models
    python examples/serving.py run models

The folder has a model repository's layout. The last device can be given after it: it is
``vulkan:0`` by default.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import eagerbackend as eb

PLACES = {"two_devices": ("iree:2", "iree:0"), "host_and_device": ("cpu", "iree:3")}


class Sum(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device = torch.device(device)

    def forward(self, a, b):
        return a.to(self.device) + b.to(self.device)


class Difference(Sum):
    def forward(self, a, b):
        return a.to(self.device) - b.to(self.device)


class SumAndDifference(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.sum, self.difference = Sum(first), Difference(second)

    def forward(self, a, b):
        return self.sum(a, b), self.difference(a, b)


def export(repository):
    for name, devices in PLACES.items():
        version = repository / name / "1"
        version.mkdir(parents=True, exist_ok=True)
        torch.jit.script(SumAndDifference(*devices)).save(version / "model.pt")


def run(repository):
    a, b = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0.5, 4.0, 3.0])
    for name in PLACES:
        model = torch.jit.load(repository / name / "1/model.pt")
        for result in model(a, b):
            print(f"{name}: {result.tolist()} on {result.device} ({eb.device_of(result)})")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4) or sys.argv[1] not in ("export", "run"):
        sys.exit(__doc__)
    eb.register_torch_devices(["cpu:0", "cpu:1", "cpu:2", *(sys.argv[3:] or ["vulkan:0"])])
    {"export": export, "run": run}[sys.argv[1]](Path(sys.argv[2]))
