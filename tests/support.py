"""Helpers that several test files share."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.utils._pytree import tree_map_only

import eagerbackend as eb
from eagerbackend._core import timeline, torch_version

ROOT = Path(__file__).parents[1]
DEVICES = os.environ.get("TEST_DEVICES", "cpu,vulkan").split(",")
# What this torch's `_int_mm` takes on the left.
BYTE_TYPES = [torch.int8, *[torch.uint8] * torch_version.is_at_least("2.12")]
LONG_RUN = int(os.environ.get("PROPERTY_EXAMPLES", 0))
SETTINGS = settings(
    max_examples=LONG_RUN or 40,
    derandomize=not LONG_RUN,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def require_device(name):
    try:
        eb.Tensor(torch.zeros(1), name)
    except eb.DeviceError as error:
        if name == "vulkan" and os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    eb.reset_stats()
    return name


def require_torchscript():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")


def plain(tree):
    with eb.backend(None):
        return tree_map_only(torch.Tensor, lambda t: eb.to_torch(t.detach()), tree)


def assert_same(actual, expected, **tolerances):
    """Values, dtypes and shapes agree, with NaN equal to NaN."""
    with eb.backend(None):
        torch.testing.assert_close(plain(actual), plain(expected), equal_nan=True, **tolerances)


def assert_identical(actual, expected):
    assert_same(actual, expected, rtol=0, atol=0)


def long_strides(t):
    return [stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1]


def check_kernel(function, *operands, device="cpu", **tolerances):
    """`function` gives native torch's values and strides, with no fallback."""
    expected = function(*(t.clone() for t in operands))
    with eb.configure(strict=True):
        before = eb.stats().compiled_ops
        actual = function(*(eb.Tensor(t, device) for t in operands))
        assert_same(actual, expected, **tolerances)
    assert eb.stats().compiled_ops > before
    if isinstance(expected, torch.Tensor):
        assert long_strides(actual) == long_strides(expected)
    return actual


def check_error(function, *operands, device):
    """`function` raises native torch's error."""
    with pytest.raises(Exception) as expected:
        function(*(t.clone() for t in operands))
    with pytest.raises(expected.type) as actual:
        function(*(eb.Tensor(t, device) for t in operands))
    assert str(actual.value) == str(expected.value)


# Why an op may run natively in a program that does nothing unusual.
_BY_DESIGN = {
    "there is no rule for it",
    "torch's own rounding is kept",
    "random numbers are drawn by torch",
}


def assert_no_kernel_was_refused(*more_reasons):
    """Each op that has a kernel ran as one."""
    reasons = eb.stats().fallback_reasons
    refused = {op: why for op, why in reasons.items() if why not in {*_BY_DESIGN, *more_reasons}}
    assert not refused, refused


@contextlib.contextmanager
def memory_left(device, nbytes):
    """A block in which the device refuses to have more than so many further bytes in use."""
    eb.memory_info(device)  # which lets go of what only dead tensors hold
    device = eb.parallel.get_device(device)
    arena, device.state.credit = device.stream.arena, 0
    before, arena.limit = arena.limit, arena.usage()[0] + nbytes
    try:
        with mock.patch.object(device, "has_room", lambda n: arena.usage()[0] + n <= arena.limit):
            yield
    finally:
        arena.limit = before


@contextlib.contextmanager
def watching_launches(watch):
    """`watch` is called after each launch, with its kernel and its parameter block."""

    def ends(span):
        if span.launch:
            watch(*span.launch[1:])

    listener = mock.Mock(spec=timeline.Listener, ends=ends)
    timeline.listeners.append(listener)
    try:
        yield
    finally:
        timeline.listeners.remove(listener)


@contextlib.contextmanager
def launches_of():
    """A list that gets the kernel of each launch on a GPU, and its workgroups."""
    found = []
    with watching_launches(lambda kernel, block: found.append((kernel, block[1]))):
        yield found


_lengths = itertools.count(11)


def never_seen(x):
    """A chain whose kernel no other test has asked for. It gives ``1 - abs(x)``."""
    for _ in range(next(_lengths)):
        x = x.abs().neg_()
    return x.add_(1)


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def run_python(*arguments, code=None, timeout=300, check=True, **environment):
    """Run a script, or some `code` with torch and eagerbackend imported, in a new process."""
    if code is not None:
        arguments = ("-c", "import torch, eagerbackend as eb\n" + textwrap.dedent(code))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in environment.items()},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def processes_with(path):
    """The commands of the running processes whose environment names `path`."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.fsencode(path) in (process / "environ").read_bytes():
                found.append((process / "cmdline").read_text())
    return found


def modules_of(bundle):
    with zipfile.ZipFile(bundle) as archive:
        return [archive.read(name) for name in archive.namelist() if name != "manifest.json"]


@contextlib.contextmanager
def changing_manifest(bundle):
    with zipfile.ZipFile(bundle) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    yield (manifest := json.loads(members["manifest.json"]))
    with zipfile.ZipFile(bundle, "w") as archive:
        for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)


def pretrained(load):
    """Call something that loads a model by name. Only CI has to be online."""
    try:
        return load()
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the model cannot be loaded: {str(error)[:100]}")
