"""A seeded slice of the conformance run: entries at random, each in float32 and one other dtype."""

import random

import pytest
import torch

import eagerbackend as eb
from eagerbackend._ops import shaping
from tests.conformance import check, databases, samples
from tests.covering import long_except

_draw = random.Random(0)
SLICE = {
    name: {torch.float32, _draw.choice(samples.dtypes_of(samples.ENTRIES[name]) or [None])}
    for name in _draw.sample(sorted(samples.ENTRIES), 24)
}
for _database, _count in (("modules", 6), ("optimizers", 2)):
    for _name in _draw.sample(sorted(databases.NAMES[_database]), _count):
        SLICE[_name] = {torch.float32, _draw.choice(databases.ENTRIES[_name].dtypes)}
# Each takes seconds, so `make test` has eight ops, a module and an optimizer.
FEW = [*list(SLICE)[:8], list(SLICE)[24], list(SLICE)[-1]]


@pytest.mark.parametrize("name", long_except(FEW, SLICE))
def test_entry(name, device):
    result = check.check_entry(name, device, SLICE[name], most_trials=16)
    assert [message for outcome in result.values() for message in outcome["wrong"]] == []


@pytest.mark.parametrize(
    "name",
    ["roll", "cat", "stack", "constant_pad_nd"]
    + [f"nn.functional.pad.{mode}" for mode in ("reflect", "replicate", "replicate_negative")],
)
def test_rules_that_the_cpu_keeps_for_large_tensors(name, monkeypatch):
    monkeypatch.setattr(shaping, "FEWEST_ELEMENTS", 0)
    with eb.configure(fast_path=False):  # which would remember the choice
        (result,) = check.check_entry(name, "cpu", [torch.float32]).values()
    assert result["wrong"] == [] and (result["kernels"] or name.endswith("negative"))


def test_kernels_and_fallbacks_are_told_apart():
    outcomes = [
        check.check_entry(n, "cpu", [torch.float32])["torch.float32"] for n in ("neg", "igamma")
    ]
    assert [(o["kernels"], o["fallbacks"]) for o in outcomes] == [
        (True, []),
        (False, ["aten.igamma.default"]),
    ]


@pytest.mark.parametrize(
    ("name", "owner", "method"),
    [("nn.BatchNorm1d", torch.nn.BatchNorm1d, "forward"), ("optim.SGD", torch.optim.SGD, "step")],
)
def test_wrong_state_is_found(name, owner, method, monkeypatch):
    original = getattr(owner, method)

    def spoil(self, *args):
        result = original(self, *args)
        is_module = isinstance(self, torch.nn.Module)
        state = [dict(self.named_buffers())] if is_module else self.state.values()
        for t in (t for group in state for t in group.values() if t is not None):
            if eb.get_backend() and t.is_floating_point():
                t.data.add_(0.01)
        return result

    monkeypatch.setattr(owner, method, spoil)
    (result,) = check.check_entry(name, "cpu", [torch.float32], most_trials=6).values()
    assert result["wrong"]
