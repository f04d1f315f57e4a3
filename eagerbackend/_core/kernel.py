"""The description of a kernel: all that decides its code, and nothing else.

A kernel visits every point of an iteration space of dynamic size. Sizes, strides, offsets,
addresses and scalars arrive at launch in one block of 8-byte words, in this order:

    schedule (`SCHEDULE_WORDS`), parts, sizes, each access's offset and dynamic strides,
    one base for each buffer, scalars

On a CPU a second argument is the thread's own `TILE_BYTES` of scratch memory.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from eagerbackend._core.target import Target

SCHEDULE_WORDS = 6
TRANSPOSE_TILE = 128
TILE_BYTES = 1536 << 10
GPU_WORKGROUP = 256
GPU_WORKGROUP_BYTES = 32 << 10  # the least that kernels can do with
GPU_BUSY_THREADS = 1 << 18  # they fill the largest GPUs
GPU_GRID_WIDTH = 32768
GPU_ATTENTION_TILE, GPU_MOST_CHANNELS = 32, 512
GPU_FEW_ROWS = 8  # of a product, that one thread can sum for
CUDA_MOST_WORDS = 512  # of a kernel's arguments
# Features of a Vulkan target. With the second, its own float16 conversions follow IEEE.
KEEPS_NAN, EXACT_HALVES = "nan", "f16"
DYNAMIC = -1
NO_BUFFER = -1

# What the CPU's contractions and their schedules agree on.
CONTRACTIONS = ("product", "attention", "attention_backward", "recurrence")
TILE_ROWS = 6
MOST_PACKED_COLUMNS = 192
MOST_PRODUCTS = 3
MOST_QUERIES = 128
MOST_CHANNELS = 256
# Torch's attention takes the keys in blocks of this size, which is a power of two.
TORCH_KEY_BLOCK = 512


class Node(NamedTuple):
    """One value of a scalar expression graph. `args` are positions of earlier nodes.

    The leaves are ``load`` and ``index`` (`attr` is an access; a load may have one argument that
    adds to its position or, on a CPU, a bool without which nothing is read), ``scalar`` (`attr` is
    a slot) and ``const`` (`attr` is the value's repr, which keeps -0.0 apart from 0.0).
    A ``reduce`` (`attr` is sum, prod, max or min) spans all
    reduced dimensions. So does a contraction, whose `attr` is a `Contraction`. An attention node is
    a whole kernel's work, and all its stores name it.
    A ``scan``, which only a CPU has, is a reduce (or a logsum) of the points up to its own.

    Only a GPU has the next two. An ``exchange`` is its first argument at the point whose last
    coordinate differs in the bits of the second, within a block of `attr` points. A ``bounded`` is
    its first argument, and ends the loop over the reduced points after as many as the second says.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    attr: Any = None


# How a store joins its value to what is there: not at all, by a sum (True, as bundles have it), or
# by prod, max or min.
Accumulation = bool | str


def kind_of(accumulate: Accumulation) -> str:
    return accumulate if isinstance(accumulate, str) else "sum"


def identity_of(kind: str, element: str) -> float:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if element[0] == "f":
        return math.inf if kind == "min" else -math.inf
    half = 1 << (int(element[1:]) - 1)
    return -half if kind == "max" else half - 1


class Store(NamedTuple):
    """Write node `value` through `access`, displaced by node `shift` if there is one."""

    access: int
    value: int
    shift: int | None = None
    accumulate: Accumulation = False


class Access(NamedTuple):
    """An index map of a buffer. Each stride is a small number or `DYNAMIC`."""

    buffer: int
    strides: tuple[int, ...]

    @property
    def is_transposed(self) -> bool:
        return self.strides[-2:] == (1, DYNAMIC)


class Kernel(NamedTuple):
    """With `split`, each of `parts` shares of the reduced points yields its own partial result."""

    reduced: tuple[bool, ...]
    split: bool
    buffers: tuple[str, ...]
    scalars: tuple[str, ...]
    accesses: tuple[Access, ...]
    nodes: tuple[Node, ...]
    stores: tuple[Store, ...]
    is_wide: bool = False  # on a GPU, it counts and addresses in 64 bits
    # On a GPU, the neighbours along `vector_dim` that a thread takes at once. They divide its size,
    # and the offset and other strides of each access whose stride there is marked as 1.
    lanes: int = 1
    # How factors reach a GPU's matrix units: "copied" in runs of 16 aligned bytes, or "staged".
    matrix_form: str = ""
    # On a CPU, runs of accesses that have the same strides, and offsets that go up by one.
    channels: tuple[tuple[int, ...], ...] = ()
    # On a GPU, the dimensions of a product's few rows, which each thread takes all of, and at most
    # how many those are.
    few_rows: tuple[int, ...] = ()
    most_rows: int = 0
    # On a GPU, whether both factors of a product are plain, and lie in aligned runs of four.
    has_factors_in_fours: bool = False

    def first(self, op: str) -> Node | None:
        return next((node for node in self.nodes if node.op == op), None)

    @property
    def contraction(self) -> Node | None:
        return next((node for node in self.nodes if node.op in CONTRACTIONS), None)

    @property
    def has_tiles(self) -> bool:
        """Whether a CPU's threads need scratch memory for it."""
        return self.contraction is not None or any(one.is_transposed for one in self.accesses)

    @property
    def shares_rows(self) -> bool:
        """Whether several threads of a GPU may share a row."""
        return any(self.reduced) and not self.is_scattered and self.contraction is None

    @property
    def uses_subgroups(self) -> bool:
        """On a GPU that has them."""
        return bool(self.shares_rows or self.matrix_form or self.first("exchange"))

    @property
    def is_scattered(self) -> bool:
        return any(store.shift is not None for store in self.stores)

    @property
    def vector_dim(self) -> int:
        """On a GPU, the last dimension, or that of a product's result."""
        return (self.reduced.count(False) if self.contraction else len(self.reduced)) - 1

    @property
    def words(self) -> int:
        """Of its parameter block, up to the last scalar."""
        accesses = sum(1 + access.strides.count(DYNAMIC) for access in self.accesses)
        geometry = 1 + len(self.reduced) + accesses
        return SCHEDULE_WORDS + geometry + len(self.buffers) + len(self.scalars)


def launch_convention(kernel: Kernel, target: Target) -> str:
    """What its code and its launch agree on, besides the description. A bundle's kernel is used
    only if that is unchanged, so change the words when the meaning of a parameter changes."""
    if target.is_gpu:
        return f"workgroups {SCHEDULE_WORDS} {GPU_WORKGROUP} {GPU_GRID_WIDTH} {GPU_ATTENTION_TILE}"
    tiles = TILE_BYTES, TRANSPOSE_TILE, TILE_ROWS, MOST_PACKED_COLUMNS, MOST_QUERIES, MOST_CHANNELS
    return f"groups {SCHEDULE_WORDS}" + f" with scratch for {tiles}" * kernel.has_tiles


def attention_rows(kernel: Kernel) -> int:
    """Those of a GPU's workgroup."""
    return GPU_ATTENTION_TILE * (2 if kernel.matrix_form else 1)


def sides_of(kernel: Kernel) -> tuple[list[int], list[int], list[int]]:
    """For a product on a GPU: the kept dimensions of its batch, its rows and its columns."""
    assert kernel.contraction is not None
    changes: list[set[int]] = []
    for node in kernel.nodes:
        strides = kernel.accesses[node.attr].strides if node.op in ("load", "index") else ()
        own = {dim for dim, stride in enumerate(strides) if stride}
        changes.append(own.union(*(changes[arg] for arg in node.args)))
    first, *others = (changes[arg] for arg in kernel.contraction.args)
    second = set[int]().union(*others)
    kept = [dim for dim, reduced in enumerate(kernel.reduced) if not reduced]
    batch, columns = [d for d in kept if d in first & second], [d for d in kept if d not in first]
    return batch, [dim for dim in kept if dim not in batch + columns], columns


def lies_across(kernel: Kernel, factor: int, side: list[int]) -> bool:
    """Whether a factor's neighbours in memory are along its side, and not along the depth."""
    node = kernel.nodes[factor]
    if node.op == "load" and any(kernel.accesses[node.attr].strides[dim] == 1 for dim in side):
        return True
    return any(lies_across(kernel, arg, side) for arg in node.args)


# The optional type of a Vulkan device that holds each dtype.
_HELD_IN = {"f64": "f64", "i64": "i64", "i16": "i16", "f16": "i16", "bf16": "i16"}
_HELD_IN |= {"i8": "i8", "u8": "i8"}


def optional_types(nodes: Iterable[Node], stored: Iterable[str]) -> frozenset[str]:
    """Those that these nodes need, and buffers of these dtypes."""
    needed = {"f64" if node.op == "pow" else _HELD_IN.get(node.dtype) for node in nodes}
    needed |= {"i8" if dtype == "bool" else _HELD_IN.get(dtype) for dtype in stored}
    needed |= {"i64"} if "f64" in needed else set()  # the math library works on its bits
    return frozenset(filter(None, needed))


_COSTS = {"load": 2, "div": 3, "sqrt": 3, "pow": 60, "fmod": 60, "const": 0, "scalar": 0}
_COSTS |= dict.fromkeys(("exp", "exp2", "expm1", "log", "log1p", "log2", "log10"), 20)
_COSTS |= dict.fromkeys(("sin", "cos", "tan", "atan", "tanh", "erf", "erfc"), 30)
_COSTS |= dict.fromkeys("lgamma digamma trigamma erfinv erfcx i0e i1e".split(), 60)
_COSTS |= dict.fromkeys("k0 k1 k0e k1e j0 j1 y0 y1".split(), 100) | {"zeta": 1000}
_COSTS |= dict.fromkeys(("threefry_0", "threefry_1"), 70) | {"scan": 19, "central_sin_pi": 6}


def cost_of(node: Node) -> int:
    """Roughly, its vector instructions."""
    return _COSTS.get(node.op.removeprefix("math.").replace("powf", "pow"), 1)


class Geometry(NamedTuple):
    """The values of one launch that the kernel leaves dynamic, in elements."""

    parts: int
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]

    def words(self, kernel: Kernel) -> list[int]:
        words = [self.parts, *self.sizes]
        for access, offset, strides in zip(
            kernel.accesses, self.offsets, self.strides, strict=True
        ):
            words.append(offset)
            words += [s for s, kind in zip(strides, access.strides, strict=True) if kind == DYNAMIC]
        return words

    @staticmethod
    def from_words(kernel: Kernel, words: Iterable[int]) -> "Geometry":
        rest, offsets, strides = iter(words), [], []
        parts, sizes = next(rest), tuple(next(rest) for _ in kernel.reduced)
        for access in kernel.accesses:
            offsets.append(next(rest))
            strides.append(tuple(next(rest) if k == DYNAMIC else k for k in access.strides))
        return Geometry(parts, sizes, tuple(offsets), tuple(strides))
