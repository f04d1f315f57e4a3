"""What each aten op computes, in terms of primitives that lower correctly."""

from eagerbackend._ops import (  # noqa: F401 - each registers its rules
    activations,
    attention,
    complex_numbers,
    convolution,
    distances,
    elementwise,
    fills,
    indexing,
    interpolation,
    losses,
    masking,
    matmul,
    norms,
    pooling,
    reductions,
    scans,
    scattering,
    searching,
    shaping,
    sorting,
    special,
)
from eagerbackend._ops.rule import RULES

__all__ = ["RULES"]
