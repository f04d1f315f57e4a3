"""Lockstep checking against native torch."""

import dataclasses

import pytest
import torch
from torch import nn

import eagerbackend as eb
from eagerbackend._core import cpp, options
from eagerbackend._core.caches import Cache
from eagerbackend._frontend import dispatch
from eagerbackend._frontend.recording import record
from eagerbackend._ops import RULES
from eagerbackend._ops.formulas import exp


@pytest.fixture
def wrong_sigmoid(monkeypatch):
    wrong = dataclasses.replace(RULES["sigmoid"], lower=lambda call, x: 1 / (1.001 + exp(-x)))
    monkeypatch.setitem(RULES, "sigmoid", wrong)
    monkeypatch.setattr(dispatch, "_routes", {})
    monkeypatch.setattr(record, "_signatures", Cache(100))
    monkeypatch.setattr(cpp, "module", None)  # it must not learn the wrong rule
    monkeypatch.setattr(options.current, "fast_path", False)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_wrong_codegen_is_named(wrong_sigmoid, in_place, device):
    x = eb.Tensor(torch.linspace(0, 9, 12).view(3, 4), device)
    with eb.configure(verify=True), pytest.raises(eb.ParityError) as caught:
        y = (x * 2).cos().abs()
        y.sigmoid_() if in_place else y.sigmoid()  # the line to blame
    message = str(caught.value)
    for expected in ("aten.sigmoid", "float32 (3, 4)", "error: 0.0005", __file__, "line to blame"):
        assert expected in message


def test_training_passes(device):
    with eb.backend(device), eb.configure(verify=True):
        net = nn.Sequential(nn.Linear(30, 200), nn.BatchNorm1d(200), nn.SiLU(), nn.LayerNorm(200))
        optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
        (net(torch.randn(700, 30)) * torch.randn(700, 200)).sum().backward()
        optimizer.step()
        assert eb.stats().flush_reasons["verify"] > 50
