"""`equal` and `allclose` of large tensors, which then read only the answer."""

from typing import Any

from torch import Tensor

from eagerbackend._frontend.binding.lowering import DTYPES
from eagerbackend._frontend.composed.decompositions import as_in_torch, decomposition
from eagerbackend._frontend.tensor import device_of, is_ordinary
from eagerbackend._runtime.storage import SMALL_BYTES


def _are_large_and_alike(a: Tensor, b: Tensor, *_: Any) -> bool:
    is_alike = a.dtype == b.dtype and a.dtype in DTYPES and device_of(a) is device_of(b) is not None
    return is_alike and a.shape == b.shape and is_ordinary(a) and a.nbytes > SMALL_BYTES


decomposition("equal", trial=None, applies=_are_large_and_alike)(lambda a, b: bool((a == b).all()))
as_in_torch("allclose", applies=_are_large_and_alike)
