"""Which cases `make test` takes."""

import pytest

pytest_plugins = ["pytester"]
pytestmark = pytest.mark.quick

CONFTEST = """
import pytest
from tests import covering

pytest_collection_modifyitems = pytest.hookimpl(tryfirst=True)(
    lambda items: covering.mark_the_rest_long(items)
)

def pytest_configure(config):
    config.addinivalue_line("markers", "long")
    config.addinivalue_line("markers", "every_case")
"""
TESTS = """
import pytest
each = pytest.mark.parametrize

@each("device", ["cpu", "vulkan"])
@each("dtype", ["half", "float"])
@each("op", ["add", "mul", "div"])
def test_main(device, dtype, op): pass

@each("device", ["cpu", "vulkan"])
@each("a, b", [(1, 1), (1, 2), (2, 1), (2, 2), pytest.param(3, 3, marks=pytest.mark.long)])
def test_rows(device, a, b): pass

@each("size", [0, 5, 9])
@each("gpu", ["vulkan"])
def test_gpu(gpu, size): pass

@pytest.mark.every_case
@each("device", ["cpu", "vulkan"])
def test_all(device): pass
"""


def test_each_value_row_and_device_comes_up(pytester):
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(TESTS)
    items, _ = pytester.inline_genitems()
    kept = [item for item in items if not item.get_closest_marker("long")]
    assert {item.name.removeprefix("test_") for item in kept} == {
        *("main[add-half-cpu]", "main[mul-float-cpu]", "main[div-half-cpu]"),
        "main[mul-float-vulkan]",
        *(f"rows[{a}-{b}-cpu]" for a in (1, 2) for b in (1, 2)),
        *("gpu[vulkan-5]", "all[cpu]", "all[vulkan]"),
    }
