"""Torch hands its products operands that are lazily conjugated, and no kernel reads those."""

from typing import Any

from torch import Tensor

from eagerbackend._frontend.composed.decompositions import decomposition


def _has_conjugate(a: Tensor, b: Tensor, *_: Any) -> bool:
    return a.is_conj() or b.is_conj()


@decomposition("mm.default", trial=None, applies=_has_conjugate, on_host=True)
def _mm(a: Tensor, b: Tensor) -> Tensor:
    return a.resolve_conj().mm(b.resolve_conj())


@decomposition("bmm.default", trial=None, applies=_has_conjugate, on_host=True)
def _bmm(a: Tensor, b: Tensor) -> Tensor:
    return a.resolve_conj().bmm(b.resolve_conj())
