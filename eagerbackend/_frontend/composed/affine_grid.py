"""Torch computes `affine_grid` from `linspace` and `bmm`, so a GPU runs its code."""

import torch

from eagerbackend._core.torch_internals import composite_kernel
from eagerbackend._frontend.composed.decompositions import decomposition

if _kernel := composite_kernel(torch.ops.aten.affine_grid_generator.default, implicit=False):
    decomposition("affine_grid_generator", trial=None)(_kernel)
