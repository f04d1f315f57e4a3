"""The programs of `field_cases`, by subclass and by mode."""

import pytest
import torch

import eagerbackend as eb
from tests.programs import field_cases
from tests.support import assert_no_kernel_was_refused, assert_same

CASES = {name[5:]: case for name, case in vars(field_cases).items() if name.startswith("case_")}


@pytest.mark.parametrize("name", CASES)
def test_field_case(name, put):
    with eb.backend(None):
        expected = CASES[name](lambda x: x)
    actual = CASES[name](put)
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert_same(ours, theirs)
        else:
            assert ours == (pytest.approx(theirs, 1e-5, 1e-5) if type(theirs) is float else theirs)
    assert eb.stats().compiled_ops > 0
    assert_no_kernel_was_refused()
    if name.startswith(("cache", "growth")):
        assert eb.stats().compiles <= 12
