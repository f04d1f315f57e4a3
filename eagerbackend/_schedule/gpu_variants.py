"""The forms of a GPU kernel that depend on a launch's sizes and alignment."""

import functools
import itertools
import math

from eagerbackend._core.dtypes import HALVES, ITEMSIZE
from eagerbackend._core.kernel import (
    DYNAMIC,
    GPU_FEW_ROWS,
    NO_BUFFER,
    Access,
    Geometry,
    Kernel,
    Node,
    lies_across,
    sides_of,
)
from eagerbackend._core.sizes import larger
from eagerbackend._core.target import Target
from eagerbackend._ir.step import nodes_under
from eagerbackend._schedule.gpu_tiling import points_visited

_FEWEST_COLUMNS, _FEWEST_WEIGHTS = 16, 1 << 12  # that are worth a kernel for few rows


def variant_of(kernel: Kernel, geometry: Geometry, target: Target) -> Kernel:
    if target.wide_from is not None and _needs_width(kernel, geometry, target.wide_from):
        kernel = kernel._replace(is_wide=True)
    kernel = _with_few_rows(_with_lanes(kernel, geometry, target), geometry, target)
    return _for_matrix_units(_with_factors_in_fours(kernel, geometry), geometry, target)


def _needs_width(kernel: Kernel, geometry: Geometry, limit: int) -> bool:
    """Whether a count or a position in a GPU's launch can reach `limit`."""
    sizes, node = geometry.sizes, kernel.contraction
    if node is None:
        counts = [points_visited(kernel, geometry)]
    else:  # its loops never count the whole iteration space
        sides = zip(sizes, kernel.reduced, strict=True)
        counts = [math.prod(sizes) // (kept := math.prod(n for n, flag in sides if not flag)), kept]
    for offset, strides in zip(geometry.offsets, geometry.strides, strict=True):
        spans = (larger(s, -s) * (n - 1) for s, n in zip(strides, sizes, strict=True))
        counts.append(larger(offset, -offset) + sum(spans))
    shifts = [n.args[0] for n in kernel.nodes if n.op == "load" and n.args]
    shifts += [store.shift for store in kernel.stores if store.shift is not None]
    positions = [kernel.nodes[i] for i in shifts] + [n for n in kernel.nodes if n.op == "index"]
    return any(n.dtype == "i64" for n in positions) or functools.reduce(larger, counts) >= limit


def _is_in_runs(geometry: Geometry, access: int, dim: int, length: int) -> bool:
    """Whether an access goes along `dim` in aligned runs of this length."""
    strides = geometry.strides[access]
    steps = geometry.sizes[dim], geometry.offsets[access], *strides[:dim], *strides[dim + 1 :]
    return strides[dim] == 1 and not any(n % length for n in steps)


def _with_lanes(kernel: Kernel, geometry: Geometry, target: Target) -> Kernel:
    """With vector loads and stores, if the launch has enough points and its layout allows."""
    sizes, dim, node = geometry.sizes, kernel.vector_dim, kernel.contraction
    is_narrow = all(ITEMSIZE[dtype] <= 2 for dtype in kernel.buffers)
    lanes = 8 if is_narrow and target.backend == "cuda" else 4
    if target.vectors_from is None or kernel.is_scattered or (node and node.op != "product"):
        return kernel
    if kernel.first("exchange"):
        return kernel
    if math.prod(sizes[: dim + 1]) < target.vectors_from or sizes[dim] % lanes:
        return kernel
    if node and dim in sides_of(kernel)[0]:
        return kernel
    stored, visited = {store.access for store in kernel.stores}, _accesses_by_element(kernel)

    def marked(number: int, access: Access) -> Access:
        if number not in visited or not access.strides[dim]:
            return access
        if geometry.strides[number][dim] == 0 and number not in stored:
            kind = 0
        else:
            is_vector = access.buffer != NO_BUFFER and _is_in_runs(geometry, number, dim, lanes)
            kind = 1 if is_vector else DYNAMIC
        return access._replace(strides=(*access.strides[:dim], kind, *access.strides[dim + 1 :]))

    accesses = tuple(marked(*numbered) for numbered in enumerate(kernel.accesses))
    has_vectors = any(accesses[number].strides[dim] == 1 for number in visited)
    return kernel._replace(accesses=accesses, lanes=lanes) if has_vectors else kernel


def _accesses_by_element(kernel: Kernel) -> set[int]:
    """All but those that only a product's factors use."""
    read = _accesses_under(kernel, *(store.value for store in kernel.stores), but="product")
    return read | {store.access for store in kernel.stores}


def _with_few_rows(kernel: Kernel, geometry: Geometry, target: Target) -> Kernel:
    """If its sums are products with a few rows, each thread takes all of those."""
    terms = _plain_products(kernel) if kernel.shares_rows else []
    if not terms:
        return kernel
    sizes, kept = geometry.sizes, [d for d, flag in enumerate(kernel.reduced) if not flag]

    def idle_dims(factor: int) -> frozenset[int]:
        maps = [geometry.strides[access] for access in _accesses_under(kernel, factor)]
        return frozenset(d for d in kept if sizes[d] > 1 and all(own[d] == 0 for own in maps))

    def count(dims: frozenset[int]) -> int:
        return math.prod(sizes[dim] for dim in dims)

    sides = {tuple(sorted(map(idle_dims, term.args), key=count)) for term in terms}
    (rows, columns), *others = sides
    if others or not rows or rows & columns or kernel.vector_dim in rows:
        return kernel
    if count(rows) > GPU_FEW_ROWS or count(columns) < _FEWEST_COLUMNS:
        return kernel
    most = next(n for n in (2, 4, GPU_FEW_ROWS) if count(rows) <= n)
    sums = len(terms) * most * (1 if kernel.reduced[-1] else kernel.lanes)
    if 2 * sums > target.vector_registers + 1 or math.prod(sizes) < _FEWEST_WEIGHTS * count(rows):
        return kernel

    def marked(access: Access, strides: tuple[int, ...]) -> Access:
        kinds = enumerate(zip(access.strides, strides, strict=True))
        return Access(access.buffer, tuple(0 if d in rows and not s else k for d, (k, s) in kinds))

    accesses = tuple(map(marked, kernel.accesses, geometry.strides))
    return kernel._replace(accesses=accesses, few_rows=tuple(sorted(rows)), most_rows=most)


def _plain_products(kernel: Kernel) -> list[Node]:
    """The terms of its sums, if all are products, and it stores only what follows from the sums."""
    sums = [node for node in kernel.nodes if node.op == "reduce"]
    terms = [kernel.nodes[node.args[0]] for node in sums]
    below = nodes_under(kernel.nodes, (node.args[0] for node in sums))
    strides = (kernel.accesses[store.access].strides for store in kernel.stores)
    is_plain = (
        all((node.attr, term.op) == ("sum", "mul") for node, term in zip(sums, terms, strict=True))
        and not any(node.op == "reduce" for node in below)
        and not any(any(itertools.compress(own, kernel.reduced)) for own in strides)
    )
    return terms if is_plain else []


def _accesses_under(kernel: Kernel, *roots: int, but: str = "") -> set[int]:
    nodes = nodes_under(kernel.nodes, roots, but)
    return {node.attr for node in nodes if node.op in ("load", "index")}


def _for_matrix_units(kernel: Kernel, geometry: Geometry, target: Target) -> Kernel:
    if (node := kernel.contraction) is None or not target.matrix_units:
        return kernel
    choose = _product_form if node.op == "product" else _attention_form
    return kernel._replace(matrix_form=choose(kernel, node, geometry, target))


def _with_factors_in_fours(kernel: Kernel, geometry: Geometry) -> Kernel:
    node = kernel.contraction
    if node is None or node.op != "product" or node.dtype != "f32" or node.attr.side < 64:
        return kernel

    def narrow(factor: int) -> int:
        cast = kernel.nodes[factor]
        is_widened = cast.op == "cast" and kernel.nodes[cast.args[0]].dtype in HALVES
        return cast.args[0] if is_widened else factor

    are_aligned = _are_in_runs(kernel, geometry, [*map(narrow, node.args)], 4)
    return kernel._replace(has_factors_in_fours=are_aligned)


def _are_in_runs(kernel: Kernel, geometry: Geometry, factors: list[int], length: int) -> bool:
    """Whether a product has two factors that are plain loads, in aligned runs of this length."""

    def is_aligned(factor: int, side: list[int]) -> bool:
        load = kernel.nodes[factor]
        dim = side[-1] if lies_across(kernel, factor, side) else len(geometry.sizes) - 1
        return load.op == "load" and not load.args and _is_in_runs(geometry, load.attr, dim, length)

    return len(factors) == 2 and all(map(is_aligned, factors, sides_of(kernel)[1:]))


def _product_form(kernel: Kernel, node: Node, geometry: Geometry, target: Target) -> str:
    casts = [kernel.nodes[arg] for arg in node.args[:2]]
    if node.attr.side < 64 or any(cast.op != "cast" for cast in casts):
        return ""
    factors = [cast.args[0] for cast in casts]
    dtype, other = (kernel.nodes[factor].dtype for factor in factors)
    sum_type = "f32" if dtype in HALVES else "i32"
    if dtype != other or node.dtype != sum_type or not target.unit_for(dtype):
        return ""
    are_copied = _are_in_runs(kernel, geometry, [*factors, *node.args[2:]], 16 // ITEMSIZE[dtype])
    return "copied" if are_copied else "staged"


def _attention_form(kernel: Kernel, node: Node, geometry: Geometry, target: Target) -> str:
    """It has only operands with channels to copy, and not a mask or a logsumexp."""
    inputs, outputs = (3, 1) if node.op == "attention" else (4, 2)
    accesses = [kernel.nodes[arg].attr for arg in node.args[1:][:inputs]]
    accesses += [store.access for store in kernel.stores[: outputs * (not kernel.split)]]
    dtype, *others = {kernel.buffers[kernel.accesses[access].buffer] for access in accesses}
    if others or not target.unit_for(dtype):
        return ""
    last = len(geometry.sizes) - 1
    return "copied" if all(_is_in_runs(geometry, one, last, 8) for one in accesses) else "staged"
