"""What ``x[key] = value`` records in place of torch's own calls. The C++ module takes some of these
cases itself, and must record the same ops."""

from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.torch_internals import storage_of

_VIEWING = {int, slice, type(None), type(...)}


def is_a_fill(x: torch.Tensor, key: Any, value: Any) -> bool:
    """Torch would make a tensor of the number first."""
    if not _converts_alike(value, x.dtype):
        return False
    is_torchs = torch.Tensor.__setitem__ is torch_internals.TensorBase.__setitem__
    is_view = _VIEWING.issuperset(map(type, key if type(key) is tuple else [key]))
    return is_view and is_torchs and not torch_internals.are_functions_watched()


def _converts_alike(value: Any, dtype: torch.dtype) -> bool:
    """Torch converts an assigned number in its own way; these come out the same."""
    is_wide = dtype in (torch.float32, torch.float64)
    if type(value) is float:
        return is_wide and abs(value) < 1e38
    is_integer = type(value) in (int, bool) and -(2**63) <= value < 2**63
    return is_integer and (is_wide or dtype is torch.int64 or 0 <= value < 128)


def is_same_view(a: torch.Tensor, b: Any) -> bool:
    def view(t: torch.Tensor) -> tuple[Any, ...]:
        return t.dtype, t.shape, t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()

    is_on_same_storage = type(a) is type(b) and storage_of(a) is storage_of(b)
    return is_on_same_storage and view(a) == view(b)
