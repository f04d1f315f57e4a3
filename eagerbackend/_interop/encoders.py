"""Keeps torch's transformer layers on a named device in inference.

Their "fast path" is one op for a whole layer, on a nested tensor, and only the host could run it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from eagerbackend._core import nn_internals
from eagerbackend._core.wrapping import Function, patch


def install() -> None:
    torch.backends.mha.set_fastpath_enabled(False)
    patch(nn.TransformerEncoder, "__call__", _with_padding_cleared)  # TorchScript reads `forward`
    nn_internals.trace_in_place_of(nn.TransformerEncoder.__call__, nn.Module.__call__)


def _with_padding_cleared(call: Function, encoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A nested tensor leaves out the padding at the ends of rows, which then comes back as 0."""
    result = call(encoder, *args, **kwargs)
    given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
    padding = given.get("src_key_padding_mask")
    if padding is None or given.get("mask") is not None or not _would_nest(encoder, result):
        return result
    padding = padding.bool()
    is_at_the_ends = (padding[:, 1:] >= padding[:, :-1]).all()
    cleared = result.new_zeros(1, 1, result.shape[-1])
    cleared = cleared if encoder.norm is None else encoder.norm(cleared)
    return torch.where(padding[..., None] & is_at_the_ends, cleared, result)


def _would_nest(encoder: Any, result: Tensor) -> bool:
    if type(encoder).forward is not nn.TransformerEncoder.forward or torch.compiler.is_compiling():
        return False
    is_inference = not (encoder.layers[0].training or result.requires_grad)
    is_allowed = encoder.use_nested_tensor and not torch.is_autocast_enabled()
    return is_inference and is_allowed and result.dim() == 3
