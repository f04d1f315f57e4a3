"""Save models that place their own work, then load and run them in another process.

    python examples/serving.py export models
    python examples/serving.py run models

The folder has a model repository's layout. The last device can be given after it: it is
``vulkan:0`` by default. A model is saved by TorchScript, or by `torch.export` with ``--pt2`` and
under a torch that has no TorchScript.
"""

import argparse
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


def export(repository, as_pt2):
    for name, devices in PLACES.items():
        version, model = repository / name / "1", SumAndDifference(*devices)
        version.mkdir(parents=True, exist_ok=True)
        if as_pt2:
            program = torch.export.export(model, (torch.zeros(3), torch.zeros(3)))
            torch.export.save(program, version / "model.pt2")
        else:
            torch.jit.script(model).save(version / "model.pt")


def run(repository, as_pt2):
    a, b = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0.5, 4.0, 3.0])
    for name in PLACES:
        if as_pt2:
            model = torch.export.load(repository / name / "1/model.pt2").module()
        else:
            model = torch.jit.load(repository / name / "1/model.pt")
        for result in model(a, b):
            print(f"{name}: {result.tolist()} on {result.device} ({eb.device_of(result)})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("action", choices=("export", "run"))
    parser.add_argument("repository", type=Path)
    parser.add_argument("device", nargs="?", default="vulkan:0")
    parser.add_argument("--pt2", action="store_true", default=not hasattr(torch.jit, "script"))
    given = parser.parse_args()
    eb.register_torch_devices(["cpu:0", "cpu:1", "cpu:2", given.device])
    {"export": export, "run": run}[given.action](given.repository, given.pt2)
