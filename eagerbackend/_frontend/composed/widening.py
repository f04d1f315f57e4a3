"""The precision in which composed ops work."""

import torch


def widened(t: torch.Tensor) -> torch.Tensor:
    return t.to(torch.promote_types(t.dtype, torch.float32))
