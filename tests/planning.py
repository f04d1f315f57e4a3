"""Plans programs for a target, with no compiler and no device. Native torch computes the values."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import eagerbackend as eb
from eagerbackend._devices.bundling import BundlingDevice
from tests.support import assert_same, long_strides

CPU, GPUS = "x86-64-v3", ["vulkan", "sm_80"]
on_each_target = pytest.mark.parametrize("target", [CPU, *GPUS])
on_each_gpu = pytest.mark.parametrize("target", GPUS)
stand_in = functools.cache(BundlingDevice)


def kernels_of(program, *operands, target, **tolerances):
    """The different kernels that `program` would launch. Each of its ops must have a rule, and the
    results must have native torch's values, dtypes and strides."""
    torch.manual_seed(0)
    expected = program(*(t.clone() for t in operands))
    device = stand_in(target)
    ours = [eb.Tensor(t, device) for t in operands]
    device.collected.clear()
    torch.manual_seed(0)
    with eb.backend(device), eb.configure(strict=True):
        actual = program(*ours)
        eb.synchronize()
    kernels = list(device.collected)
    assert_same(actual, expected, **tolerances)
    for result, own in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert not isinstance(own, torch.Tensor) or long_strides(result) == long_strides(own)
    return kernels
