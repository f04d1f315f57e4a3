"""What is made of `arange` and `linspace`, whose rules are in `_ops/sequences.py`."""

from typing import Any

import torch
from torch import Tensor

from eagerbackend._core.torch_internals import native
from eagerbackend._frontend.composed.decompositions import as_in_torch, decomposition
from eagerbackend._ops.rule import require

as_in_torch("""bartlett_window blackman_window hamming_window hann_window affine_grid_generator
    linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor""")

# A rule is tried without its out, which here decides the dtype.
decomposition("arange.out arange.start_out", trial=None)(torch.arange)
decomposition("linspace.out", trial=None)(torch.linspace)


@decomposition("logspace", trial=lambda start, end, steps, base: (start, end, min(steps, 2), base))
def _logspace(start: Any, end: Any, steps: int, base: float, **settings: Any) -> Tensor:
    """Torch rounds the ends and their distance, and goes on in float64."""
    dtype = settings.get("dtype") or torch.get_default_dtype()
    ends = [x.item() if isinstance(x, Tensor) else x for x in (start, end)]
    is_real = dtype in (torch.float32, torch.float64) and complex not in map(type, ends)
    require(is_real, f"there is no kernel for {str(dtype).removeprefix('torch.')}")
    with native():
        first, last = torch.tensor(ends, dtype=dtype, device="cpu")
        start, end, step = first.item(), last.item(), (last - first).item() / max(steps - 1, 1)
    places = torch.arange(steps, dtype=torch.float64, device=settings.get("device"))
    early, late = start + places * step, end + (places - (steps - 1)) * step
    return torch.pow(base, early.where(places < max(steps // 2, 1), late)).to(dtype)


@decomposition(
    "kaiser_window.default kaiser_window.periodic kaiser_window.beta",
    trial=lambda length, *rest: (min(length, 2), *rest),
)
def _kaiser_window(length: int, periodic: bool = True, beta: float = 12, **settings: Any) -> Tensor:
    if length < 2:
        return torch.ones(length, **settings)
    dtype = settings.get("dtype") or torch.get_default_dtype()
    work, middle = torch.promote_types(dtype, torch.float32), (length + periodic - 1) / 2
    places = torch.arange(length, dtype=work, device=settings.get("device"))
    heights = (1 - ((places - middle) / middle).square()).abs().sqrt()
    return ((beta * heights).i0() / places.new_full((), beta).i0()).to(dtype)
