"""The forms of a GPU kernel that depend on a launch's sizes and alignment."""

import functools
import math
from collections.abc import Iterable

from eagerbackend._core.dtypes import HALVES, ITEMSIZE
from eagerbackend._core.kernel import (
    DYNAMIC,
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


def needs_width(kernel: Kernel, geometry: Geometry, limit: int) -> bool:
    """Whether a count or a position in a GPU's launch can reach `limit`."""
    sizes, node = geometry.sizes, kernel.contraction
    if node is None:
        counts = [math.prod(sizes)]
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


def with_lanes(kernel: Kernel, geometry: Geometry, target: Target) -> Kernel:
    """With vector loads and stores, if the launch has enough points and its layout allows."""
    sizes, dim, node = geometry.sizes, kernel.vector_dim, kernel.contraction
    is_narrow = all(ITEMSIZE[dtype] <= 2 for dtype in kernel.buffers)
    lanes = 8 if is_narrow and target.backend == "cuda" else 4
    if target.vectors_from is None or kernel.is_scattered or (node and node.op != "product"):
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
    needed = {store.value for store in kernel.stores}
    for number, node in reversed(list(enumerate(kernel.nodes))):
        if number in needed and node.op != "product":
            needed.update(node.args)
    leaves = (kernel.nodes[i] for i in needed if kernel.nodes[i].op in ("load", "index"))
    return {node.attr for node in leaves} | {store.access for store in kernel.stores}


def for_matrix_units(kernel: Kernel, geometry: Geometry) -> Kernel:
    if (node := kernel.contraction) is None:
        return kernel
    form = (_product_form if node.op == "product" else _attention_form)(kernel, node, geometry)
    return kernel._replace(matrix_form=form)


def _product_form(kernel: Kernel, node: Node, geometry: Geometry) -> str:
    casts = [kernel.nodes[arg] for arg in node.args[:2]]
    if node.attr.side < 64 or any(cast.op != "cast" for cast in casts):
        return ""
    factors = [cast.args[0] for cast in casts]
    if not _are_one_half(kernel.nodes[factor].dtype for factor in factors):
        return ""

    def is_copied(factor: int, side: list[int]) -> bool:
        load = kernel.nodes[factor]
        dim = side[-1] if lies_across(kernel, factor, side) else len(geometry.sizes) - 1
        return load.op == "load" and not load.args and _is_in_runs(geometry, load.attr, dim, 8)

    are_copied = len(node.args) == 2 and all(map(is_copied, factors, sides_of(kernel)[1:]))
    return "copied" if are_copied else "staged"


def _attention_form(kernel: Kernel, node: Node, geometry: Geometry) -> str:
    """It has only operands with channels to copy, and not a mask or a logsumexp."""
    inputs, outputs = (3, 1) if node.op == "attention" else (4, 2)
    accesses = [kernel.nodes[arg].attr for arg in node.args[1:][:inputs]]
    accesses += [store.access for store in kernel.stores[:outputs]]
    if not _are_one_half(kernel.buffers[kernel.accesses[access].buffer] for access in accesses):
        return ""
    last = len(geometry.sizes) - 1
    return "copied" if all(_is_in_runs(geometry, one, last, 8) for one in accesses) else ""


def _are_one_half(dtypes: Iterable[str]) -> bool:
    return set(dtypes) in [{half} for half in HALVES]
