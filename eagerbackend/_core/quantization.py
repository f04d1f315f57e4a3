"""What torch's own kernels for quantized weights assume."""

import functools

import torch

from eagerbackend._core import torch_internals, torch_version

DYNAMIC_LEVELS = 127  # the highest. Torch leaves out a bit, so that AVX2's sums do not saturate
LEAST_DYNAMIC_SCALE = 6.1e-5
# Whether FBGEMM adds the zero point to a level that it has rounded. That decides ties.
ROUNDS_BEFORE_ZERO = torch_version.is_at_least("2.14")


@functools.cache
def nibble_block() -> int:
    """The columns whose nibbles torch packs together, as two halves, or 0 if it has another order.
    That depends on which of its kernels this processor gets."""
    with torch_internals.native():
        sixteenths = torch.arange(64, dtype=torch.int32, device="cpu") // 16
        weight = sixteenths[:, None].expand(64, 32).contiguous()
        first = int(torch.ops.aten._convert_weight_to_int4pack_for_cpu(weight, 2)[0, 0])
    return 32 * (first >> 4)
