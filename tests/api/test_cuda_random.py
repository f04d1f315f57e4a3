"""Random numbers on devices named `cuda`, in new processes, since naming changes torch for good."""

import pytest

from tests.covering import long_except
from tests.support import ROOT, run_python

EARLY_SEEDS = """
import torch, eagerbackend as eb
torch.manual_seed(3)
torch.cuda.manual_seed(4)
eb.register_torch_devices(["cpu:0", "cpu:1"], name="cuda")
eb.register_torch_devices(["cpu:0", "cpu:1", "cpu:2"], name="cuda")
print([generator.initial_seed() for generator in torch.cuda.default_generators])
"""


@pytest.mark.parametrize("with_cpp", long_except([True], [True, False]))
def test_draws_and_generators(with_cpp):
    cases = "-m", "pytest", ROOT / "tests/api/cuda_random_cases.py", "--tb=short"
    run_python(*cases, timeout=900, EAGERBACKEND_FAST_PATH=with_cpp)


def test_seeds_from_before_the_devices_were_named():
    assert run_python("-c", EARLY_SEEDS).stdout.strip() == "[4, 3, 3]"
