"""What the node of a contraction says of itself. Its operands are the node's arguments."""

from typing import Literal, NamedTuple

from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.recurrent_cells import CellKind
from eagerbackend._core.target import Target

# What a CPU's convolutions and their schedules agree on. Together they fit its scratch memory.
WIDEST_PANEL = 64  # a multiple of every processor's
LIST_LANES, MOST_LISTED, MOST_TAPS = 8, 1 << 14, 1024  # addresses of pixels, for all taps
MOST_PIXELS, MOST_WEIGHT_ROWS, MOST_DEPTH = 384, 576, 8192
MOST_SPAN = 1 << 16  # of a window along a row
MOST_SQUARES, MOST_SQUARE_CHANNELS = 54, 14336  # of Winograd's; and times their channels

ProductForm = Literal["dots", "stream", "panels", "tiles"]
AttentionForm = Literal["dots", "panels", "queries", "keys"]
DropoutForm = Literal["", "seeds", "bits"]  # see `_core/dropout.py`
LEAST_DOTTED_DEPTH = 64  # of a product in the form "dots": a vector of bytes


class Product(NamedTuple):
    """The sum, over the reduced dimensions, of the product of the first two arguments."""

    form: ProductForm  # its inner loop. A GPU has only "tiles"
    side: int = 0  # of a GPU's tile

    @property
    def shares_kernels(self) -> bool:
        """Whether others like it, on one of its operands, may join its kernel."""
        return self.form in ("dots", "stream", "panels")


class Convolution(NamedTuple):
    """A CPU's product whose first argument is windows of an image. After the factors come whether
    padding is left out, and each padded side's position and length."""

    # All but "rows" read an image whose channels lie last. "weight" gives the weight's gradient.
    form: Literal["direct", "winograd", "weight", "rows"]
    group_size: int = 0  # of groups so small that several share a vector
    is_upright: bool = False  # its epilogue runs along the pixels, and not along the channels

    @property
    def shares_kernels(self) -> bool:
        return False


class Attention(NamedTuple):
    """A whole kernel's work, forward or backward. Its arguments are the scale, the operands and any
    mask. On a GPU there follow an alarm if it is causal, and the three operands of a dropout."""

    form: AttentionForm  # a CPU's inner loop, or whose tiles a GPU's workgroups take
    is_causal: bool
    has_mask: bool
    width: int = 0  # of a head on a GPU, in tiles
    slices: int = 1  # of the results' channels, each of which has workgroups of its own
    dropout: DropoutForm = ""


class Recurrence(NamedTuple):
    """A whole kernel's work on a CPU: all steps of a recurrent layer."""

    form: CellKind
    is_backward: bool
    is_packed: bool


Contraction = Product | Convolution | Attention | Recurrence


def vector_lanes(target: Target, dtype: str) -> int:
    """For register tiles. Where registers are narrower still, LLVM uses pairs of them."""
    return max(target.vector_bytes, 32) // ITEMSIZE[dtype]


def has_many_vectors(target: Target) -> bool:
    """Whether the registers hold 32 of those, as AVX-512's do. AVX2's and NEON's hold 16."""
    return target.vector_registers * target.vector_bytes >= 32 * vector_lanes(target, "i8")


def panel_width(target: Target, dtype: str) -> int:
    """The columns of a tile."""
    return vector_lanes(target, dtype) * (4 if has_many_vectors(target) else 2)
