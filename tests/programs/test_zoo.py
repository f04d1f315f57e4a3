"""A training step of each model of the zoo has no fallback on a GPU."""

import pytest

import eagerbackend as eb
from tests.covering import long_except
from tests.planning import stand_in
from tests.programs import zoo
from tests.support import ROOT, assert_same, require_device, run_python

CASES = ROOT / "tests/programs/zoo_cases.py"


@pytest.mark.parametrize("build", long_except([zoo.mixtral, zoo.wav2vec2], zoo.MAIN))
@pytest.mark.every_case
def test_it_needs_no_fallback_under_the_mode(build):
    device = stand_in("vulkan")
    model, inputs = zoo.built(build, lambda x: eb.to(x, device))
    with eb.backend(device), eb.configure(strict=True):
        actual = zoo.step(model, inputs)
    assert_same(actual, zoo.step(*zoo.built(build, lambda x: x)), **zoo.TOLERANCES)


@pytest.mark.long
@pytest.mark.parametrize("cases", ["needs_no_fallback", "agrees"])
def test_on_a_device_named_cuda(cases):
    require_device("vulkan")
    run_python("-m", "pytest", CASES, "--tb=short", "-k", cases, timeout=1800, HF_HUB_OFFLINE=1)
