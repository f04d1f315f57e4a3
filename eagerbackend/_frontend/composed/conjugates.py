"""Torch hands its products operands that are lazily conjugated, and no kernel reads those."""

from typing import Any

from torch import Tensor

from eagerbackend._frontend.composed.decompositions import decomposition
from eagerbackend._frontend.tensor import device_of
from eagerbackend._ops.complex_products import beats_native, outweighs_a_copy


def _has_conjugate(a: Tensor, b: Tensor, *_: Any) -> bool:
    """Torch's BLAS reads one as it is, but only as a fallback, which a large product avoids."""
    if not (a.is_conj() or b.is_conj()) or (device := device_of(a) or device_of(b)) is None:
        return False
    is_large = a.dim() == b.dim() > 1 and outweighs_a_copy(a, b)
    return is_large or device.target.is_gpu or beats_native(device.target, a, b)


@decomposition("mm.default", trial=None, applies=_has_conjugate, on_host=True)
def _mm(a: Tensor, b: Tensor) -> Tensor:
    return a.resolve_conj().mm(b.resolve_conj())


@decomposition("bmm.default", trial=None, applies=_has_conjugate, on_host=True)
def _bmm(a: Tensor, b: Tensor) -> Tensor:
    return a.resolve_conj().bmm(b.resolve_conj())
