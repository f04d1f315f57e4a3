"""What each aten op computes, in terms of primitives that lower correctly."""

from eagerbackend._ops import activations, elementwise, fills, losses, norms, reductions
from eagerbackend._ops.rule import RULES

__all__ = ["RULES", "activations", "elementwise", "fills", "losses", "norms", "reductions"]
