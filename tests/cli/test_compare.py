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


TIMED = """
import datetime, os, resource, sys, tempfile, time, timeit, torch, tqdm
from time import perf_counter

started, x = perf_counter(), torch.ones(3)
is_ours = type(x) is not torch.Tensor
for _ in tqdm.trange(3, file=sys.stdout, mininterval=0.1):
    for _ in tqdm.trange(2, file=sys.stdout, mininterval=0.1, leave=False):
        time.sleep(0.2 * is_ours)
print(int(perf_counter() - started), round(timeit.timeit(lambda: time.sleep(is_ours), number=1)))
print(datetime.datetime.now(), os.getpid(), tempfile.mktemp(), object())
print(f"peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB")
with open(__file__ + ".runs", "a") as runs:  # two clocked runs could take equally long
    seconds = runs.write(".") and runs.tell()
print(f"loss {x.sum().item() + float(sys.argv[1]) * is_ours:.3f} after {seconds:.1f} s")
"""


def compare(tmp_path, *arguments, source=SCRIPT, **environment):
    (script := tmp_path / "my script.py").write_text(source)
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


@pytest.mark.quick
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


@pytest.mark.quick
def test_one_more_line_is_one_difference():
    lines = ["a 1.000", "b 2.000", "c 3.000"]
    assert outputs.differences(lines, ["note", *lines]) == [(None, "note", False)]


@pytest.mark.parametrize("error", [0, pytest.param(0.5, marks=pytest.mark.long)])
def test_a_script_may_print_its_own_times_but_no_other_result(tmp_path, error):
    done = compare(tmp_path, error, source=TIMED)
    assert done.returncode == bool(error), done.stdout + done.stderr
    assert f"were not compared, in {5 - bool(error)} of " in done.stdout
    verdict = r"differs in 1 of .*\n  native: loss 3.000" if error else "agrees otherwise"
    assert re.search(verdict, done.stdout)


def verdicts(*lines):
    return [one.is_noise for one in outputs.differences(*([line] for line in lines))]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2031-03-04 23:59:59,120 INFO", "2031-03-05 00:00:07,003 INFO"),
        ("[2031-03-04T10:00:01.5]", "[2031-03-04T10:02:11.25]"),
        ("0:00:01.500000", "0:01:12"),
        ("took 950 ms", "took 1m 3s"),
        ("Elapsed time: 1.5 seconds", "Elapsed time: 0.2 seconds"),
        ("ETA: 1:05 -", "ETA: 9s -"),
        ("1,204 tokens/s", "987 tokens/s"),
        ("3\xa0it/s", "5\xa0it/s"),
        ("12ms/step", "1s/step"),
        ("3.1 GFLOP/s, 2 GB/s", "88.0 GFLOP/s, 14.5 GB/s"),
        ("100%|████| 9/9 [00:00<00:00, 51.2it/s]", "100%|██| 9/9 [00:11<00:00,  1.27s/it]"),
        ("rss 980.1 MiB", "rss 1.2GiB"),
        ("{'peak_memory_mb': 310}", "{'peak_memory_mb': 402.5}"),
    ],
)
def test_a_measurement_is_left_out_and_the_result_beside_it_is_not(first, second):
    for line in ("{} loss {}", "{1} {0}"):
        assert verdicts(line.format(first, "0.500"), line.format(second, "0.500")) == [True]
        assert verdicts(line.format(first, "0.500"), line.format(second, "0.600")) == [False]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("native", "ours", "again", "is_noise"),
    [
        ("time: 1.2 s", "time: 300 ms", "time: 3.1 s", True),
        ("5,0.250,123.4", "5,0.250,87.1", "5,0.250,190.0", True),
        ("5,0.250,123.4", "5,0.350,87.1", "5,0.250,190.0", False),
        ("speed=1,200 loss=2", "speed=900 loss=2", "speed=3 loss=2", True),
        ("speed=1,200 loss=2", "speed=900 loss=3", "speed=3 loss=2", False),
        ("dt 9.5e-05", "dt 0.25", "dt 1.37", True),
        ("period 2.01 s", "period 2.50 s", "period 2.01 s", False),
        ("3.0 m/s", "4.0 m/s", "3.0 m/s", False),
        ("RSS 3.25, members 4", "RSS 3.25, members 5", "RSS 3.25, members 4", False),
        ("RSS 3.25", "RSS 4.25", "RSS 3.25", False),
        ("loss 0.5001", "loss 0.9000", "loss 0.5002", False),
        ("loss 0.51", "loss nan", "loss 0.62", False),
        ("took 3 steps", "took 4 steps", "took 3 steps", False),
        ("it took 2 s, 0.50", "it took 3 s, -0.50", "it took 4 s, 0.50", False),
    ],
)
def test_a_second_native_run_tells_what_changes_by_itself(native, ours, again, is_noise):
    assert verdicts(native, ours) == [False]
    assert verdicts(native, ours, again) == [is_noise]


@pytest.mark.quick
def test_only_the_last_state_of_a_redrawn_line_counts():
    printed = "a\r\n\r1%\r50%\n\rinner 5%|#|\x1b[A\r\x1b[32m100\x1b[0m%\nb\n\n"
    assert outputs.screen(printed) == ["a", "100%", "b"]


@pytest.mark.quick
def test_a_result_that_other_text_overwrites_still_counts():
    assert outputs.screen("loss 0.9\rloss 0.5\rdone\n") == ["loss 0.5", "done"]


@pytest.mark.quick
def test_times_in_whole_units_do_not_mix_up_the_lines():
    native, ours, again = ([f"loss 0.{i}00 in {i + k}" for i in range(9)] for k in (0, 1, 50))
    assert [one.is_noise for one in outputs.differences(native, ours, again)] == [True] * 9
