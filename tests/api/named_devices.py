"""For the files of cases that need registered devices. `test_torch_devices` runs them in a new
process for each name, since registering changes torch for good."""

import os

import pytest
import torch

import eagerbackend as eb
from tests.support import DEVICES, require_device

TYPE = os.environ.get("TEST_DEVICE_TYPE", "iree")
NAMES = ["cpu:0", "cpu:1", "cpu:2", *(f"{name}:0" for name in DEVICES if name != "cpu")]


def register(count=3):
    is_registered = torch.accelerator.is_available()
    count = max(count, torch.accelerator.device_count() if is_registered else 0)
    eb.register_torch_devices(NAMES[:count], name=TYPE)
    return getattr(torch, TYPE)


@pytest.fixture(params=range(1, len(NAMES), 2))
def place(request):
    require_device(NAMES[request.param].partition(":")[0])
    register(request.param + 1)
    return torch.device(TYPE, request.param)


def assert_on(place, *tensors):
    assert {(t.device, str(eb.device_of(t))) for t in tensors} == {(place, NAMES[place.index])}
