"""Checks the indices of an op from the host, with no wait where it can."""

from collections.abc import Sequence

import torch

from eagerbackend._core import options, torch_internals
from eagerbackend._core.lock import lock
from eagerbackend._core.sizes import substitution
from eagerbackend._frontend.binding.lowering import DTYPES
from eagerbackend._ir.ranges import Range, range_after
from eagerbackend._ir.recipe import Op
from eagerbackend._ops.rule import Bound
from eagerbackend._runtime import checks
from eagerbackend._runtime import storage as storages

_OPS_LOOKED_AT = 128


def are_in_range(
    bounds: Sequence[Bound], tensors: Sequence[torch.Tensor], sizes: Sequence[int]
) -> bool:
    """Whether the host can tell that the indices are valid. If not, a kernel has to."""
    actual = substitution(sizes)

    def holds(bound: Bound) -> bool:
        index, start, stop = tensors[bound.operand], actual(bound.start), actual(bound.stop)
        is_certain = (known := pending_range(index)) and start <= known.low and known.high < stop
        return is_certain or _is_seen(index, start, stop, actual(bound.ignored))

    return bool(bounds) and all(map(holds, bounds))


def pending_range(index: torch.Tensor) -> Range | None:
    """Of the values that its pending ops can write."""
    with lock:
        cell = storages.cell_of(index)
        if cell is None or (segment := cell.writer) is None or segment.is_running:
            return None
        ops = [Op(*segment.op(i)) for i in range(segment.op_count)[-_OPS_LOOKED_AT:]]
        written = (op.slots[i] for op in reversed(ops) for i in op.recipe.written)
        slot = next((slot for slot in written if segment.cell(slot) is cell), None)
    try:
        return range_after(ops, slot, DTYPES[index.dtype])
    except RecursionError:  # a long chain of integer ops
        return None


def _is_seen(index: torch.Tensor, start: int, stop: int, ignored: int | None) -> bool:
    """A small index is fetched, and then stays on the host for its later uses. A kernel's check
    would also run the pending ops that read the index, before they can fuse with this one."""
    cell = storages.cell_of(index)
    if cell is not None and not (
        cell.attached or (cell.device.target.is_host and cell.writer is None)
    ):
        if cell.nbytes > storages.SMALL_BYTES or options.current.defer_checks:
            return False
        storages.settle(index, checks.REASON)
    values = storages.peek(index)
    with torch_internals.native():
        values = values[tuple(slice(None if stride else 1) for stride in values.stride())]
        values = values if ignored is None else values[values != ignored]
        ends = values.aminmax() if values.numel() else ()
        return all(start <= end.item() < stop for end in ends)
