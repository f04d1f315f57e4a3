import contextlib
import gc
import os
import subprocess
import tempfile

import pytest

# Before the package is imported. CI starts cold; a developer's runs share a cache.
if os.environ.get("CI") and "EAGERBACKEND_CACHE_DIR" not in os.environ:
    _cold_cache = tempfile.TemporaryDirectory(prefix="eagerbackend-tests-")
    os.environ["EAGERBACKEND_CACHE_DIR"] = _cold_cache.name

# Test processes share the cores, where a spinning OpenMP thread holds up the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

import eagerbackend as eb
from eagerbackend._compiler import extension, kernel_cache
from eagerbackend._core import cpp, options, system
from tests import covering
from tests.support import DEVICES, require_device


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    covering.mark_the_rest_long(items)


@pytest.fixture(autouse=True, scope="session")
def fast_path_from_the_start():
    if options.current.fast_path and not system.NO_BUILDS:
        tolerated = () if os.environ.get("CI") else [extension.BuildError]
        with contextlib.suppress(*tolerated), extension.building():
            pass
        eb.Tensor(torch.zeros(1)).detach()
        assert cpp.module is not None or not extension.is_built()


@pytest.fixture(autouse=True)
def no_compiler_in_quick_tests(request):
    """A cached kernel counts too, and so does any process, as it could be a compiler."""
    if not request.node.get_closest_marker("quick"):
        yield
        return
    asked = []

    def refuse(*arguments, **_):
        asked.append(arguments)  # the caller may swallow the exception
        pytest.fail("a quick test asked for a kernel or started a process")

    with pytest.MonkeyPatch.context() as patch, eb.configure(fast_path=False):
        patch.setattr(kernel_cache, "request", refuse)
        patch.setattr(subprocess.Popen, "__init__", refuse)
        eb.reset_stats()
        yield
        eb.synchronize()
    assert not asked and not eb.stats().launches


@pytest.fixture(autouse=True)
def clean_slate():
    gc.callbacks.clear()  # hypothesis leaves one, which would swallow a test's Ctrl-C
    torch.manual_seed(0)
    eb.reset_stats()
    yield
    eb.set_backend(None)
    eb.synchronize()


@pytest.fixture(params=DEVICES)
def device(request):
    return require_device(request.param)


@pytest.fixture(params=["vulkan", "cuda"])
def gpu(request):
    return require_device(request.param)


@pytest.fixture(params=["subclass", "mode"])
def put(request, device):
    """Moves a tensor or module to the device, with or without the mode on."""
    with eb.backend(device if request.param == "mode" else None):
        yield lambda x: eb.to(x, device)


@pytest.fixture
def cold(tmp_path):
    with eb.configure(cache_dir=tmp_path):
        yield tmp_path


@pytest.fixture
def strict():
    with eb.configure(strict=True):
        yield
