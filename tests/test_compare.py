"""`eagerbackend compare`."""

import re

import pytest

from eagerbackend._cli import outputs
from tests.support import run_python

SCRIPT = """
import random, sys, torch
x = torch.rand(4) + random.random()
print(x.exp(), sys.argv[1:])
sys.stdout.flush()
sys.stdout.buffer.write(b"\\xff\\n")
if "tell" in sys.argv:
    print("plain" if type(x) is torch.Tensor else "not so")
    sys.exit(3 * (type(x) is not torch.Tensor))
"""


def compare(tmp_path, *arguments, **environment):
    (script := tmp_path / "my script.py").write_text(SCRIPT)
    return run_python(
        "-m", "eagerbackend", "compare", script, *arguments, check=False, **environment
    )


def test_both_sides_get_the_same_seeds_and_arguments(tmp_path):
    done = compare(tmp_path, "--device", "x y")
    assert done.returncode == 0 and "The output agrees" in done.stdout, done.stdout + done.stderr
    assert re.search(r"native +[\d.]+ s +\d{3} MiB +0\ncpu:0 +[\d.]+ s +\d{3} MiB +0", done.stdout)
    assert "No torch op" not in done.stdout


def test_a_difference_and_a_failure_are_shown(tmp_path):
    done = compare(tmp_path, "tell", EAGERBACKEND_DEVICE="cpu")
    assert done.returncode == 1 and "The script failed" in done.stdout
    assert "differs in 1 of 3 lines:\n  native: plain\n   cpu:0: not so\n" in done.stdout


@pytest.mark.parametrize(
    ("first", "second", "agree"),
    [
        ("loss 0.1234", "loss 0.1235", True),
        ("loss 0.1234", "loss 0.1254", False),
        ("1234.5678", "1234.6", True),
        ("[ 0.0000, 1e-07]", "[-0.0000,  2e-07]", True),
        ("1.0000e-07", "2.0000e-07", False),
        ("tensor([3., 4.])", "tensor([3., 5.])", False),
        ("tensor(3.)", "tensor(3.0000)", True),
        ("accuracy 0.5", "accuracy 0.6", False),
        ("token 50256", "token 50257", False),
        ("version 1.2.3", "version 1.2.4", False),
        ("nan", "0.5", False),
        ("0.5", "-0.5", False),
    ],
)
def test_what_agrees(first, second, agree):
    assert (not list(outputs.differences([first], [second]))) == agree


def test_one_more_line_is_one_difference():
    lines = ["a 1.000", "b 2.000", "c 3.000"]
    assert list(outputs.differences(lines, ["note", *lines])) == [(None, "note")]
