"""A seeded slice of the conformance run: entries at random, each in float32 and one other dtype."""

import random

import pytest
import torch

import eagerbackend as eb
from eagerbackend._ops import shaping
from tests.conformance import check, samples

_draw = random.Random(0)
SLICE = {
    name: {torch.float32, _draw.choice(samples.dtypes_of(samples.ENTRIES[name]) or [None])}
    for name in _draw.sample(sorted(samples.ENTRIES), 24)
}


@pytest.mark.parametrize("name", SLICE)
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
        check.check_entry(n, "cpu", [torch.float32])["torch.float32"] for n in ("neg", "i0")
    ]
    assert [(o["kernels"], o["fallbacks"]) for o in outcomes] == [
        (True, []),
        (False, ["aten.i0.default"]),
    ]
