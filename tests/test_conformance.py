"""A seeded slice of the conformance run: entries at random, each in float32 and one other dtype."""

import random

import pytest
import torch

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


def test_kernels_and_fallbacks_are_told_apart():
    outcomes = [
        check.check_entry(n, "cpu", [torch.float32])["torch.float32"] for n in ("neg", "i0")
    ]
    assert [(o["kernels"], o["fallbacks"]) for o in outcomes] == [
        (True, []),
        (False, ["aten.i0.default"]),
    ]
