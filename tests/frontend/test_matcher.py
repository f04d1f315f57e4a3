"""The matcher does what Python does, and the package works without it.

The rest of the suite runs with it, except for `test_properties`, which also tries without.
"""

import contextlib
import shlex
import shutil
import signal
import sys

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._compiler import extension
from eagerbackend._core import cpp
from eagerbackend._frontend import dispatch
from tests.support import assert_identical, assert_same, processes_with, run_python

MANY_CALLS = """
import logging, time
logging.basicConfig(level=logging.INFO)
from eagerbackend._compiler import extension
from eagerbackend._core import cpp
extension._DELAY_SECONDS = 0
x = eb.Tensor(torch.zeros(2))
for _ in range(1500):
    x = x.detach()
    time.sleep(0.001)
print((x + 1).tolist(), cpp.module is not None)
"""


@pytest.fixture
def loaded():
    if cpp.module is None:
        pytest.skip("the matcher is off, or there is no C++ compiler")


def program(x, weight, step):
    y = (x[step : step + 3] * (step + 0.5) + 1).pow(2 + step % 2)
    y[:, 0] = 2.0
    y[1:].add_(y[:1], alpha=step)
    with torch.inference_mode(step % 2 == 1):
        z = F.linear(y, weight).tanh().t().contiguous()
    torch._foreach_mul_([y], 2.0), y.index_add_(0, y[:, 0].long() % 3, x[:3])
    z = z + (torch.complex(z, z) * (step + 1j)).real
    z = z + torch.empty_like(z).bernoulli_(0.5) * y[0, 0].item()
    return y, z.sum(0), torch.empty(3).fill_(step), z.to(torch.int8), y.max(1).indices


def python_calls(function):
    count = 0

    def note(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_code is dispatch._follow_route.__code__

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


METHOD_CALLS = [
    "x.add_(y)", "x.add_(y, alpha=-0.5)", "x.add_(2)", "x.add_(other=y)", "x.add_(y, alpha=True)",
    "x.add_(y, beta=2)", "x.add_()", "x.add_(y, 1, 2)", "x.add_(x[:2])", "x.add_('1')",
    "x.__iadd__(1.5)", "x.__iadd__('1')", "x.mul_(y)", "x.mul_(0.5)", "x.mul_(y, alpha=2)",
    "x.lerp_(y, 0.25)", "x.lerp_(y, y)", "x.lerp_(y, weight=0.25)", "x.lerp_(1.0, 0.5)",
    "x.addcmul_(y, y)", "x.addcmul_(y, y, value=0.5)", "x.addcmul_(y, 2.0)",
    "x.addcdiv_(y, y, value=-2)", "x.addcdiv_(y, y, value=y[0])", "x.sqrt()", "x.sqrt(1)",
    "x.item(1)", "x.long().add_(0.5)", "x.long().add_(y.long(), alpha=0.5)",
    "x.expand(2, 3).mul_(2)",
]  # fmt: skip


@pytest.mark.parametrize(
    "setting", ["plain", "leaf", "leaf without grad", "inference", "after inference", "below"]
)
def test_the_methods_that_it_takes_behave_as_torchs(setting):
    """In values, errors, identity and versions, from the first call to those that it knows."""

    def outcome(code, put):
        with torch.inference_mode("inference" in setting):
            x, y = put(torch.tensor([1.0, 4.0, 16.0])), put(torch.tensor([2.0, 4.0, 8.0]))
        x.requires_grad_("leaf" in setting)
        around = {
            "leaf without grad": torch.no_grad,
            "inference": torch.inference_mode,
            "below": torch._C._AutoDispatchBelowADInplaceOrView,
        }
        try:
            with around.get(setting, contextlib.nullcontext)():
                result = eval(code, {"x": x, "y": y})
        except (TypeError, RuntimeError) as error:
            return type(error)
        values = result if result is NotImplemented else result.tolist()
        return values, result is x, x.is_inference() or x._version

    for code in METHOD_CALLS:
        expected = outcome(code, torch.clone)
        assert [outcome(code, eb.Tensor) for _ in range(3)] == [expected] * 3, code
    assert eb.stats().compiled_ops


def test_both_paths_give_the_same_values_and_counts(loaded):
    x, weight = torch.randn(2, 9, 4)

    def run(**options):
        eb.reset_stats()
        torch.manual_seed(1)
        with eb.backend("cpu"), eb.configure(**options):
            operands = eb.Tensor(x), eb.Tensor(weight)
            results = [program(*operands, step) for step in range(6)]
            eb.synchronize()
        return results, vars(eb.stats())

    run(fast_path=False), run(), run(), run()
    (fast, fast_counts), (slow, slow_counts) = run(), run(fast_path=False)
    assert_identical(fast, slow)
    torch.manual_seed(1)
    assert_same(fast, [program(x, weight, step) for step in range(6)])
    assert fast_counts == slow_counts
    assert python_calls(run) == 0 < python_calls(lambda: run(fast_path=False))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("pick, wraps", [(F.embedding, False), (lambda i, x: x[i], True)])
def test_indices_at_hand_are_checked_without_python(loaded, device, dtype, pick, wraps):
    def picked(rows, odd, place):
        table, index = torch.randn(rows, 512), torch.randint(rows, (1000,), dtype=dtype)
        index[place] = odd
        whole, weight = eb.Tensor(index, device), eb.Tensor(table, device)
        pick(whole[700:], weight)  # from a GPU, Python fetches it once
        operands = whole[9:609], weight
        calls = python_calls(lambda: pick(*operands))
        assert_identical(pick(*operands), pick(index[9:609], table))
        return calls

    picked(30, 0, 0)
    for rows in (30, 20, 41):
        least = -rows * wraps
        assert picked(rows, rows - 1, 9) == picked(rows, least, 608) == picked(rows, rows, 8) == 0
        for odd, place in [(rows, 9), (least - 1, 608), (torch.iinfo(dtype).min, 300)]:
            with pytest.raises(IndexError):
                picked(rows, odd, place)
    assert not eb.stats().library_calls and not eb.stats().fallback_ops


@pytest.mark.parametrize(
    "change",
    [
        lambda x, n: x[n:].add_(x[: 8 - n] if n else x),
        lambda x, n: x[4:].add_(x[n : n + 4]),
        lambda x, n: x.to(torch.uint8).fill_(100 * n),
        lambda x, n: x.long() // (n - 2),
        lambda x, n: x * (n if n < 3 else True),
        lambda x, n: x.add(x, alpha=n),
        lambda x, n: x * 1e20**n,
    ],
)
def test_a_known_signature_still_checks_each_call(change):
    def outcome(x, n):
        try:
            return change(x, n)
        except RuntimeError as error:
            return torch.tensor(len(str(error)))

    for n in (0, 0, 1, 1, 2, 3, 4, 0):
        x = torch.arange(8.0)
        assert_identical(outcome(eb.Tensor(x), n), outcome(x, n))


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_an_empty_out_is_resized_at_every_call(strict, shape):
    x = torch.full(shape, 3.0)
    for _ in range(4):
        out = torch.polygamma(1, eb.Tensor(x), out=eb.Tensor(torch.empty(0)))
        assert_same(out, torch.polygamma(1, x))


def test_the_default_dtype_is_part_of_a_signature():
    x = eb.Tensor(torch.arange(3))
    assert [(x * 0.5).dtype for _ in range(2)] == [torch.float32] * 2
    torch.set_default_dtype(torch.float64)
    try:
        assert (x * 0.5).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_ctrl_c_at_any_moment_applies_a_write_at_most_once(loaded):
    x, y = eb.Tensor(torch.zeros(4)), eb.Tensor(torch.zeros(4))

    def count_up():
        while True:
            eb.synchronize(x.add_(1), y.copy_(x))

    for _ in range(3):
        eb.synchronize(x.add_(1), y.copy_(x))
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    for delay in range(1, 200):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay * 3e-6)
            count_up()
        assert (x - y).tolist() in ([0] * 4, [1] * 4)
        eb.synchronize(y.copy_(x))
    signal.signal(signal.SIGALRM, handler)


def test_without_a_compiler_python_takes_every_call(tmp_path):
    done = run_python(code=MANY_CALLS, TORCH_EXTENSIONS_DIR=tmp_path, CXX=tmp_path / "absent")
    assert done.stdout == "[1.0, 1.0] False\n"
    assert done.stderr.count("matcher is not used") == 1


@pytest.mark.long
def test_a_damaged_library_is_not_loaded(loaded, tmp_path):
    built = extension.binary_path()
    copy = tmp_path / built.parent.name / built.name
    copy.parent.mkdir()
    shutil.copy(built, copy)
    absent = {"TORCH_EXTENSIONS_DIR": tmp_path, "CXX": "false"}
    assert run_python(code=MANY_CALLS, **absent).stdout == "[1.0, 1.0] True\n"
    copy.write_bytes(bytes(100) + copy.read_bytes()[100:])
    assert run_python(code=MANY_CALLS, **absent).stdout == "[1.0, 1.0] False\n"


@pytest.fixture
def stalled_build(loaded, tmp_path):
    """The file whose creation lets it finish, and the environment that brings it about."""
    go, compiler = tmp_path / "go", tmp_path / "compiler.py"
    compiler.write_text(f"""if True:
        import os, sys, time
        while not os.path.exists({str(go)!r}):
            time.sleep(0.05)
        built = open({str(extension.binary_path())!r}, "rb").read()
        open(sys.argv[-1], "wb").write(built)
    """)
    slow = {"TORCH_EXTENSIONS_DIR": tmp_path, "CXX": shlex.join([sys.executable, str(compiler)])}
    yield go, slow
    go.touch()


@pytest.mark.long
def test_short_programs_end_their_build_until_one_sees_it_through(stalled_build, tmp_path):
    go, slow = stalled_build
    for _ in range(2):
        assert run_python(code=MANY_CALLS, timeout=120, **slow).stdout == "[1.0, 1.0] False\n"
        assert not processes_with(tmp_path) and not list(tmp_path.glob("*/scratch*"))
    finishing = MANY_CALLS.replace("SECONDS = 0", "SECONDS = 3600")  # its wait ends the delay
    finishing += f"import atexit; atexit.register(open, {str(go)!r}, 'w')"
    assert run_python(code=finishing, **slow).stdout == "[1.0, 1.0] False\n"
    assert not processes_with(tmp_path)
    assert run_python(code=MANY_CALLS, **slow | {"CXX": "false"}).stdout == "[1.0, 1.0] True\n"


def test_the_module_takes_over_pending_work_and_shared_memory(loaded, device):
    code = f"""
        from eagerbackend._core import cpp
        eb.set_backend("{device}")
        x, shared = torch.ones(3, 3), torch.zeros(3)
        idle, array = x * 5, shared.numpy()
        eb.synchronize()
        before = x @ x + torch.ones(3)
        x[0].add_(1)
        assert cpp.module is None
        eb.configure(fast_path=True)
        after = (x + before).sum(1)
        assert cpp.module is not None and not eb.stats().library_calls
        shared.add_(1)
        print(after.tolist(), array.tolist(), idle.sub_(x)[:, 0].tolist())
    """
    done = run_python(code=code, EAGERBACKEND_FAST_PATH=0)
    assert done.stdout == "[18.0, 15.0, 15.0] [1.0, 1.0, 1.0] [3.0, 4.0, 4.0]\n"
