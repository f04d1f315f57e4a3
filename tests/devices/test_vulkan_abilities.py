"""The targets of cards that are not here, from properties such as their drivers report."""

import struct

import pytest

from eagerbackend._core.target import MatrixUnit
from eagerbackend._devices import vulkan_abilities
from eagerbackend._devices.vulkan_structures import FIELDS, Chain, MatrixShape

pytestmark = pytest.mark.quick
HALVES, NARROW_SUMS, BYTES, BRAIN = (
    (0, 0, 1, 1),
    (0, 0, 0, 0),
    (3, 3, 5, 5),
    (1000141000,) * 2 + (1, 1),
)
USUAL = {
    "maxStorageBufferRange": 2**32 - 1,
    "maxMemoryAllocationSize": 2**32 - 1,
    "maxPerStageDescriptorStorageBuffers": 64,
    "maxComputeSharedMemorySize": 48 << 10,
    "subgroupSupportedOperations": 0xFF,
    "requiredSubgroupSizeStages": 0x20,
    "cooperativeMatrixSupportedStages": 0x20,
    "maxComputeWorkgroupSubgroups": 32,
    "minSubgroupSize": 32,
    "maxSubgroupSize": 32,
    "vendorID": 0x10DE,
    "shaderSMCount": 46,
}


def target_with(shapes=(), **changes):
    """Every other field is 1."""
    chain = Chain("", ())
    for field, (name, offset) in FIELDS.items():
        struct.pack_into("I", chain._parts[name], offset, (USUAL | changes).get(field, 1))
    listed = [MatrixShape(0, None, sizes, types, 0, 3) for sizes, types in shapes]
    return vulkan_abilities.target_of(chain, chain, listed, is_hardware=True)


def test_the_largest_usable_shape_of_each_type():
    shapes = [((16, 8, 8), HALVES), ((16, 16, 16), HALVES), ((16, 8, 16), HALVES)]
    shapes += [((32, 32, 16), HALVES), ((16, 16, 32), NARROW_SUMS), ((16, 16, 32), BYTES)]
    target = target_with([*shapes, ((16, 16, 16), BRAIN)], shaderBFloat16Type=0)
    assert target.matrix_units == (MatrixUnit("f16", 16, 16, 16), MatrixUnit("i8", 16, 16, 32))
    assert (target.subgroup_size, target.multiprocessors, target.workgroup_bytes) == (32, 46, 49152)
    assert {"cooperativeMatrix", "vulkanMemoryModel"} <= vulkan_abilities.needs_of(target)


def test_intel_has_narrower_subgroups_and_fewer_registers():
    target = target_with([((8, 16, 16), BRAIN)], vendorID=0x8086, minSubgroupSize=8)
    assert (target.subgroup_size, target.vector_registers) == (16, 64)
    assert target.matrix_units == (MatrixUnit("bf16", 8, 16, 16),)


@pytest.mark.parametrize(
    "lack",
    [
        {"computeFullSubgroups": 0},
        {"requiredSubgroupSizeStages": 0},
        {"subgroupSupportedOperations": 0xF},
        {"maxComputeWorkgroupSubgroups": 4},
        {"minSubgroupSize": 4, "maxSubgroupSize": 4},
    ],
)
def test_subgroups_whose_size_cannot_be_demanded_are_not_used(lack):
    target = target_with([((16, 16, 16), HALVES)], **lack)
    assert not target.subgroup_size and not target.matrix_units
    assert "subgroupSizeControl" not in vulkan_abilities.needs_of(target)


@pytest.mark.parametrize(
    "lack", [{}, {"shaderDenormPreserveFloat16": 0}, {"denormBehaviorIndependence": 2}]
)
def test_float16_is_converted_by_the_device_only_if_that_is_exact(lack):
    assert ("f16" in target_with(**lack).features) == (not lack)
