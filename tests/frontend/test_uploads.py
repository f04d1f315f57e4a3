"""The warning about a plain tensor that goes to a GPU again and again."""

import linecache
import warnings

import pytest
import torch

import eagerbackend as eb
from eagerbackend._frontend.recording import uploads


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(uploads, "has_warned", False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield caught


def test_a_plain_weight_is_named_once_with_the_users_line(gpu, said):
    layer, x = torch.nn.Linear(300, 300, bias=False), eb.Tensor(torch.ones(1, 300), gpu)
    for _ in range(8):
        layer(x)
    (warning,) = said
    assert linecache.getline(warning.filename, warning.lineno).strip() == "layer(x)"
    assert "351 KiB" in str(warning.message) and f'to(x, "{gpu}:0")' in str(warning.message)


def test_batches_copies_small_tensors_and_the_cpu_get_no_warning(gpu, said):
    data, small = torch.ones(4, 100_000), torch.ones(1)
    there, here = eb.Tensor(data[0], gpu), eb.Tensor(data[0], "cpu")
    for batch in [*data, *data]:
        there.add_(batch).add_(batch).add_(small)
        there.copy_(data[0])
        here.add_(data[0])
    assert not said and eb.stats().compiled_ops
