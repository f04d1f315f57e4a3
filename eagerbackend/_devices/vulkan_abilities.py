"""What kernels may use of a Vulkan device, by its properties and features."""

from collections.abc import Iterable

from eagerbackend._core.kernel import EXACT_HALVES, GPU_WORKGROUP, KEEPS_NAN
from eagerbackend._core.target import MatrixUnit, Target
from eagerbackend._devices import targets
from eagerbackend._devices.vulkan_structures import Chain, MatrixShape

_COMPUTE_STAGE, _BASIC_AND_SHUFFLE, _SUBGROUP_SCOPE, _NO_INDEPENDENCE = 0x20, 0x11, 3, 2
_WITH_LARGE_REGISTER_FILES = 0x1002, 0x10DE, 0x10005  # AMD, NVIDIA, and Mesa's software
_INTEL = 0x8086
_F16, _F32, _I8, _I32, _BF16 = 0, 1, 3, 5, 1000141000
_MATRIX_TYPES = {(_F16, _F16, _F32, _F32): "f16", (_BF16, _BF16, _F32, _F32): "bf16"}
_MATRIX_TYPES[_I8, _I8, _I32, _I32] = "i8"

# The features that have to be enabled for each thing.
_TYPE_NEEDS = {
    "f64": ["shaderFloat64"],
    "i64": ["shaderInt64"],
    "i16": ["shaderInt16", "storageBuffer16BitAccess"],
    "i8": ["shaderInt8", "storageBuffer8BitAccess"],
    EXACT_HALVES: ["shaderFloat16"],
}
_SUBGROUP_NEEDS = ["subgroupSizeControl", "computeFullSubgroups"]
_MATRIX_NEEDS = {
    dtype: ["cooperativeMatrix", "vulkanMemoryModel", *own]
    for dtype, own in {
        "f16": ["shaderFloat16"],
        "bf16": ["shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"],
        "i8": ["shaderInt8"],
    }.items()
}
_HALF_CONTROLS = """shaderSignedZeroInfNanPreserveFloat16 shaderDenormPreserveFloat16
    shaderRoundingModeRTEFloat16 shaderRoundingModeRTEFloat32""".split()


def target_of(
    properties: Chain, flags: Chain, shapes: Iterable[MatrixShape], *, is_hardware: bool
) -> Target:
    read = properties.read
    target = targets.vulkan(
        _features(properties, flags),
        buffer_range=min(read("maxStorageBufferRange"), read("maxMemoryAllocationSize", "Q")),
        bindings=read("maxPerStageDescriptorStorageBuffers"),
        is_hardware=is_hardware,
    )
    size = _subgroup_size(properties, flags)
    has_matrices = read("cooperativeMatrixSupportedStages") & _COMPUTE_STAGE
    units = _matrix_units(shapes if has_matrices else (), size)
    counted = read("shaderSMCount") or read("activeComputeUnitCount")
    return target._replace(
        vector_registers=256 if read("vendorID") in _WITH_LARGE_REGISTER_FILES else 64,
        workgroup_bytes=read("maxComputeSharedMemorySize"),
        multiprocessors=counted or target.multiprocessors,
        subgroup_size=size,
        matrix_units=tuple(u for u in units if all(map(flags.read, _MATRIX_NEEDS[u.dtype]))),
    )


def needs_of(target: Target) -> set[str]:
    """The features to enable."""
    needs = {need for name in target.features for need in _TYPE_NEEDS.get(name, ())}
    needs |= {need for unit in target.matrix_units for need in _MATRIX_NEEDS[unit.dtype]}
    return needs.union(_SUBGROUP_NEEDS if target.subgroup_size else ())


def _features(properties: Chain, flags: Chain) -> set[str]:
    features = {name for name, needs in _TYPE_NEEDS.items() if all(map(flags.read, needs))}
    widths = (32, 64) if "f64" in features else (32,)
    if all(properties.read(f"shaderSignedZeroInfNanPreserveFloat{bits}") for bits in widths):
        features.add(KEEPS_NAN)
    is_separate = properties.read("denormBehaviorIndependence") != _NO_INDEPENDENCE
    if not (is_separate and KEEPS_NAN in features and all(map(properties.read, _HALF_CONTROLS))):
        features.discard(EXACT_HALVES)
    return features


def _subgroup_size(properties: Chain, flags: Chain) -> int:
    """Zero unless a pipeline can demand it: a kernel for another size is silently wrong. An Intel
    thread's registers are shared out among its lanes."""
    read = properties.read
    wanted = 16 if read("vendorID") == _INTEL else 32
    size: int = min(max(wanted, read("minSubgroupSize")), read("maxSubgroupSize"))
    is_offered = (
        all(map(flags.read, _SUBGROUP_NEEDS))
        and read("requiredSubgroupSizeStages") & _COMPUTE_STAGE
        and read("subgroupSupportedOperations") & _BASIC_AND_SHUFFLE == _BASIC_AND_SHUFFLE
        and size * read("maxComputeWorkgroupSubgroups") >= GPU_WORKGROUP
    )
    return size if is_offered and 8 <= size <= 64 else 0


def _matrix_units(shapes: Iterable[MatrixShape], size: int) -> list[MatrixUnit]:
    """For each type the largest, of those that the kernels can share out among subgroups."""
    largest = {}
    for shape in sorted(shapes, key=lambda shape: tuple(shape.sizes)):
        dtype, (rows, columns, depth) = _MATRIX_TYPES.get(tuple(shape.components)), shape.sizes
        is_tiled = {rows, columns} <= {8, 16} and depth in (8, 16, 32 if dtype == "i8" else 16)
        is_shared = max(rows, columns) <= size <= 2 * rows
        is_plain = shape.scope == _SUBGROUP_SCOPE and not shape.saturates
        if dtype and is_tiled and is_shared and is_plain:
            largest[dtype] = MatrixUnit(dtype, rows, columns, depth)
    return sorted(largest.values())
