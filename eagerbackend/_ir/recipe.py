"""What is known of an op before it runs: how to compute it, and on what."""

import itertools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eagerbackend._core.dtypes import FLOATS, HALVES
from eagerbackend._core.sizes import Formula
from eagerbackend._ir.step import Step

_serials = itertools.count()
_PACKED = "u8", "i8", "i16", "i32"  # what quantized weights are kept in


class Layout(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """How many elements lie between its first and its last, inclusive."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return self.span * self.dtype.itemsize

    def fills(self, nbytes: int) -> bool:
        """Whether it has an element in every place of a storage of this size."""
        return self.nbytes == nbytes == math.prod(self.shape) * self.dtype.itemsize

    def with_sizes(self, change: Callable[[Any], Any]) -> "Layout":
        return Layout(self.dtype, tuple(map(change, self.shape)), tuple(map(change, self.strides)))


class LibraryCall(NamedTuple):
    """An op for torch's own kernel. Its `arguments` are constants, slots and lists of those, and
    the formula gives the sizes and then the strides of each operand."""

    name: str
    overload: str
    has_out: bool  # the result follows the arguments
    arguments: Sequence[Any]
    results: Sequence[int]  # those of its returns that are defined
    formula: Formula


@dataclass(eq=False, slots=True)
class Recipe:
    """How to compute an aten op, in sizes that follow from an `Op`'s inputs.

    Its operands are the call's tensors, and then its new results. It has steps, or else it is a
    library call.
    """

    name: str
    steps: Sequence[Step]
    layouts: Sequence[Layout]
    mutated: Sequence[int]
    created: Sequence[int]
    temporaries: dict[int, int]  # operand to bytes
    numbers: Sequence[Any]  # scalar slots -1, -2, ...
    run_natively: Callable[[Sequence[Any], Sequence[int], Sequence[Any]], list[Any]]
    library_call: LibraryCall | None = None
    is_aten_call: bool = True
    read: frozenset[int] = field(init=False)  # the operands whose values matter
    is_heavy: bool = False  # a library call or a contraction, even one that is written out
    is_elementwise: bool = field(init=False)
    unpacks: bool = field(init=False)  # it reads integers that may be a quantized weight
    widens: bool = field(init=False)  # it makes floats of those, or of narrower floats
    weights: Sequence[int] = ()  # operands of which a packed copy may be kept
    prepared: Mapping[int, int] = field(default_factory=dict)  # such temporaries, and their weights
    channels_last: Sequence[int] = ()  # images that had better lie so
    # The recipe for operands of other strides, given all layouts and an op's inputs.
    lower: Callable[[Sequence[Layout], Sequence[Any]], "Recipe"] | None = None
    fingerprint: bytes = field(init=False)  # four bytes that stand for the name
    serial: int = field(default_factory=_serials.__next__)
    native: object = None  # the C++ module's form of this table

    def __post_init__(self) -> None:
        given = range(len(self.layouts) - len(self.created))
        loaded = {load.operand for step in self.steps for load in step.loads()}
        loaded |= {w.operand for step in self.steps for w in step.writes if w.accumulate}
        self.read = frozenset(given if self.library_call else loaded.intersection(given))
        self.is_heavy |= self.is_library_call or any(step.contractions for step in self.steps)
        self.is_elementwise = not (self.is_heavy or any(any(s.reduced) for s in self.steps))
        read = {load.dtype for step in self.steps for load in step.loads()}
        made = FLOATS & {write.index_map.dtype for step in self.steps for write in step.writes}
        self.unpacks = not read.isdisjoint(_PACKED)
        self.widens = bool((made and self.unpacks) or (made - HALVES and read & HALVES))
        self.fingerprint = zlib.crc32(self.name.encode()).to_bytes(4)

    @property
    def is_library_call(self) -> bool:
        return self.library_call is not None

    @property
    def factors(self) -> set[int]:
        """The operands that its products multiply."""
        return {
            access.operand
            for step in self.steps
            for node in step.contractions
            if node.op == "product"
            for access in step.maps_under(*node.args[:2])
            if 0 <= access.operand < len(self.layouts)
        }

    @property
    def written(self) -> tuple[int, ...]:
        return (*self.mutated, *self.created)


class Op(NamedTuple):
    """One recorded call. `slots` number the cells of its operands, across a run of ops.

    `inputs` are the sizes and strides of its tensors and its size arguments, in the order of the
    arguments, and then the offset of each tensor.
    """

    recipe: Recipe
    slots: tuple[int, ...]
    inputs: tuple[int, ...]
    scalars: tuple[Any, ...]

    @property
    def offsets(self) -> tuple[int, ...]:
        """In elements, for each operand."""
        created = len(self.recipe.created)
        return (*self.inputs[len(self.inputs) - len(self.slots) + created :], *[0] * created)
