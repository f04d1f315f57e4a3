"""Sparse tensors on named devices. They are torch's own, with backend tensors as their parts.

Torch's code that only handles the parts runs as it is. What an optimizer does between a gradient
and a whole table is composed, so that the table stays where it is. The rest runs on the host.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from eagerbackend._core import options, timeline, torch_internals
from eagerbackend._core.errors import DeviceError, UnsupportedOpError
from eagerbackend._core.stats import count_fallback
from eagerbackend._core.torch_internals import CPU
from eagerbackend._frontend import dispatch, placement
from eagerbackend._frontend.call import AtenCall
from eagerbackend._frontend.schema import map_tensors

REASON = "a tensor is sparse"
_COMPRESSED = torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc
LAYOUTS = torch.sparse_coo, *_COMPRESSED
# Torch's sparse kernels for these never touch memory themselves.
_ON_PARTS = set(
    """_coalesced _dimI _dimV _indices _nnz _sparse_coo_tensor_with_dims _values ccol_indices clone
    _sparse_coo_tensor_with_dims_and_tensors col_indices copy copy_sparse_to_sparse crow_indices
    dense_dim empty empty_like indices is_coalesced resize resize_as_sparse row_indices sparse_dim
    sparse_resize sparse_resize_and_clear values zero zeros permute unsqueeze _sparse_broadcast_to
    neg""".split()
)
# The same, for a tensor of coordinates and a number.
_SCALINGS = "mul", "div", "pow"


def register(kernels: torch.library.Library, key: str) -> None:
    """For calls whose tensors are all sparse, and so none is of our class."""
    for kind in ("Sparse", "SparseCsr"):
        for op in torch_internals.ops_with_kernels(f"{kind}CPU"):
            kernels.impl(op, functools.partial(dispatch.below_python, op), kind + key)
    for op in torch_internals.ops_with_kernels("NestedTensorCPU"):
        kernels.impl(op, _refuse_nested, f"NestedTensor{key}")


def _refuse_nested(*args: Any, **kwargs: Any) -> NoReturn:
    """Its parts are not tensors, so they cannot be ours."""
    raise DeviceError("a nested tensor on eagerbackend's devices needs layout=torch.jagged")


def _layouts(call: AtenCall) -> list[Any]:
    return [call.kwargs.get("layout"), *(t.layout for _, t in call.tensors())]


def _named_places(call: AtenCall) -> list[Any]:
    places = [call.kwargs.get("device"), *(t.device for _, t in call.tensors())]
    return list(filter(placement.is_name, places))


def is_involved(call: AtenCall) -> bool:
    return any(layout in LAYOUTS for layout in _layouts(call)) and bool(_named_places(call))


def handle(call: AtenCall) -> Any:
    place = _named_places(call)[0]
    current = placement.thread.index
    if place.index is not None:  # torch makes a new tensor's parts on the current device
        placement.thread.index = place.index
    try:
        with torch_internals.redispatching(None):
            kernel = _kernel_for(call)
            return kernel(*call.args, **call.kwargs) if kernel else _on_host(call, place)
    finally:
        placement.thread.index = current


def _kernel_for(call: AtenCall) -> Callable[..., Any] | None:
    schema = call.schema
    is_compressed = any(layout in _COMPRESSED for layout in _layouts(call))
    kernel = torch_internals.kernel_at(schema.op, "SparseCsrCPU" if is_compressed else "SparseCPU")
    if kernel is None:
        return torch_internals.kernel_at(schema.op, "CompositeExplicitAutograd")
    if schema.name in _WITH_TABLES and _is_table_and_entries(*call.args):
        return _WITH_TABLES[schema.name]
    return kernel if schema.base in _ON_PARTS or _is_scaling(call) else None


def _is_scaling(call: AtenCall) -> bool:
    if call.schema.base not in _SCALINGS or call.schema.outs:
        return False
    x, factor = call.args
    return isinstance(x, Tensor) and x.is_sparse and not isinstance(factor, Tensor)


def _is_table_and_entries(table: Tensor, entries: Any) -> bool:
    if table.layout is not torch.strided or not isinstance(entries, Tensor):
        return False
    is_alike = all(getattr(table, x) == getattr(entries, x) for x in ("shape", "dtype", "device"))
    return is_alike and entries.is_sparse and entries.sparse_dim() > 0


def _add_entries(table: Tensor, entries: Tensor, alpha: Any = 1) -> Tensor:
    indices, values = torch_internals.sparse_parts(entries)
    if len(indices) == 1:
        return table.index_add_(0, indices[0], values, alpha=alpha)
    return table.index_put_(tuple(indices), values * alpha, accumulate=True)


def _read_entries(table: Tensor, mask: Tensor) -> Tensor:
    indices = torch_internals.sparse_parts(mask)[0].clone()
    flags: Any = {"is_coalesced": mask.is_coalesced(), "check_invariants": False}
    return torch.sparse_coo_tensor(indices, table[tuple(indices)], table.shape, **flags)


_WITH_TABLES: dict[str, Callable[..., Tensor]] = {
    "aten.add_.Tensor": _add_entries,
    "aten.add.Tensor": lambda table, *rest, **alpha: _add_entries(table.clone(), *rest, **alpha),
    "aten.sparse_mask.default": _read_entries,
}


def _on_host(call: AtenCall, place: torch.device) -> Any:
    schema, operands = call.schema, call.tensors()
    for other in _named_places(call):
        if other.index not in (None, placement.thread.index):
            raise DeviceError(f"{schema.name} got operands on {place} and on {other}")
    with timeline.span(timeline.FALLBACKS, schema.name, REASON):
        # A kernel may look at `requires_grad`, to keep what its gradient needs.
        copies = {id(t): t.cpu().requires_grad_(t.requires_grad) for _, t in operands}
        if placement.is_name(call.kwargs.get("device")):
            call = call._replace(kwargs=call.kwargs | {"device": CPU})
        results = call.run_on(copies, _natively)
        if options.current.strict:
            raise UnsupportedOpError._for_op(schema.name, REASON)
        for name, target in operands:
            if name in schema.written and copies[id(target)] is not target:
                _write_back(target, copies[id(target)], is_unary=len(operands) == 1)
        count_fallback(schema.name, REASON)
        return map_tensors(lambda t: t if id(t) in copies else t.to(place), results)


def _natively(call: AtenCall) -> Any:
    with torch_internals.native():
        return call.run()


def _values_of(t: Tensor) -> Tensor:
    return torch_internals.sparse_parts(t)[1] if t.is_sparse else t.values()


def _write_back(target: Tensor, new: Tensor, *, is_unary: bool) -> None:
    if target.layout is torch.strided:
        target.resize_(new.shape)
    elif is_unary and _values_of(target).shape == _values_of(new).shape:
        target, new = _values_of(target), _values_of(new)  # so that views of them see it
    elif not target.is_sparse:
        target.resize_as_sparse_(new.to(target.device))
    target.copy_(new)
