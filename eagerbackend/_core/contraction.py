"""What the node of a contraction says of itself. Its operands are the node's arguments."""

from typing import Literal, NamedTuple

from eagerbackend._core.recurrent_cells import CellKind

ProductForm = Literal["dots", "stream", "panels", "window", "tiles"]
AttentionForm = Literal["dots", "panels", "queries", "keys"]
LEAST_DOTTED_DEPTH = 64  # of a product in the form "dots": a vector of bytes


class Product(NamedTuple):
    """The sum, over the reduced dimensions, of the product of the first two arguments."""

    form: ProductForm  # its inner loop. A GPU has only "tiles"
    side: int = 0  # of a GPU's tile

    @property
    def shares_kernels(self) -> bool:
        """Whether others like it, on one of its operands, may join its kernel."""
        return self.form in ("dots", "stream", "panels")


class Attention(NamedTuple):
    """A whole kernel's work, forward or backward. Its arguments start with the scale."""

    form: AttentionForm  # a CPU's inner loop, or whose tiles a GPU's workgroups take
    is_causal: bool
    has_mask: bool
    width: int = 0  # of a head on a GPU, in tiles


class Recurrence(NamedTuple):
    """A whole kernel's work on a CPU: all steps of a recurrent layer."""

    form: CellKind
    is_backward: bool
    is_packed: bool


Contraction = Product | Attention | Recurrence
