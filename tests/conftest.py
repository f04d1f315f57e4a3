import os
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
from eagerbackend._core import cpp, options
from eagerbackend._frontend import fast_path
from tests.support import DEVICES, require_device


@pytest.fixture(autouse=True, scope="session")
def fast_path_from_the_start():
    x = eb.Tensor(torch.zeros(1))
    while fast_path.is_undecided and options.current.fast_path:
        x.detach()
    if os.environ.get("CI") and options.current.fast_path:
        assert cpp.fast_path is not None


@pytest.fixture(autouse=True)
def clean_slate():
    torch.manual_seed(0)
    eb.reset_stats()
    yield
    eb.set_backend(None)
    eb.synchronize()


@pytest.fixture(params=DEVICES)
def device(request):
    return require_device(request.param)


@pytest.fixture(params=["subclass", "mode"])
def put(request, device):
    """Moves a tensor or module to the device, with or without the mode on."""
    with eb.backend(device if request.param == "mode" else None):
        yield lambda x: eb.to(x, device)


@pytest.fixture
def strict():
    with eb.configure(strict=True):
        yield
