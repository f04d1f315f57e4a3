"""Ties a torch storage to its cell, and keeps one rule:

    a storage points at host memory only while that memory holds its current values.

Such a storage is *attached*, and torch's own kernels can run on its tensors. On a host device the
memory is the device buffer itself; on a GPU it is a copy. While an attached storage is *on loan*
(to numpy, say), its host memory is the only truth, and no op on it is left pending.
"""

import weakref
from typing import Any

import torch

from eagerbackend._core import cpp, torch_internals
from eagerbackend._core.stats import counters
from eagerbackend._core.torch_internals import borrowed_storage, storage_of, swap_memory
from eagerbackend._devices.device import Device
from eagerbackend._devices.pool import AdoptedBuffer
from eagerbackend._ir.pending import Cell, Layout
from eagerbackend._runtime import transfer
from eagerbackend._runtime.flush import flush, raise_if_lost
from eagerbackend._runtime.state import lock

# A result this small stays readable on the host, and reaches the device when a kernel needs it.
SMALL_BYTES = 64 << 10


def byte_offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def cell_of(tensor: torch.Tensor) -> Cell | None:
    return getattr(storage_of(tensor), "_cell", None)


def give_cell(storage: Any, device: Device, nbytes: int) -> Cell:
    cell = storage._cell = Cell(device, nbytes, weakref.ref(storage))
    return cell


def adopt(storage: Any, device: Device, *, has_values: bool = True) -> Cell:
    """Make a storage that torch allocated, and that nothing else uses, live on `device`."""
    cell = give_cell(storage, device, storage.nbytes())
    cell.attached = True
    if cell.nbytes > SMALL_BYTES:
        with lock:
            to_device(storage, cell) if has_values or device._is_host else detach(storage, cell)
    return cell


def to_device(storage: Any, cell: Cell) -> None:
    """Give a cell, whose values are on the host alone, its buffer."""
    device, address = cell.device, storage.data_ptr()
    cell.nbytes = storage.nbytes()
    if device._is_host:  # pending ops must be able to keep the memory after the storage dies
        owner = borrowed_storage(address, cell.nbytes)
        cell.buffer = AdoptedBuffer(device._pool, owner, address, cell.nbytes)
        swap_memory(storage, owner)
        return
    buffer = device._pool.allocate(cell.nbytes)
    transfer.upload(device, buffer, 0, address, cell.nbytes)
    cell.buffer = buffer
    if cell.nbytes > SMALL_BYTES:
        detach(storage, cell)


def detach(storage: Any, cell: Cell) -> None:
    cell.attached = False
    swap_memory(storage, borrowed_storage(0, cell.nbytes))


def compute(cell: Cell, reason: str) -> None:
    if cell.writer is not None:
        flush(cell.writer, reason)
    raise_if_lost(cell)


def attach(storage: Any, cell: Cell, reason: str) -> None:
    if cell.attached:
        return
    compute(cell, reason)
    device = cell.device
    if cell.buffer is None:  # never written
        memory = torch.UntypedStorage(cell.nbytes, device="cpu")
    elif device._is_host:
        memory = borrowed_storage(cell.buffer.address, cell.nbytes)
    else:
        memory = transfer.download(device, cell.buffer, 0, cell.nbytes)
    swap_memory(storage, memory)
    cell.attached = True


def attach_for_writing(storage: Any, cell: Cell, reason: str, *, resizable: bool = False) -> None:
    attach(storage, cell, reason)
    while cell.readers:
        flush(next(iter(cell.readers)), reason)
    if not cell.device._is_host:
        cell.buffer = None
    elif resizable and cell.buffer is not None and not cell.loans:
        _return_to_torch(storage, cell)


def _return_to_torch(storage: Any, cell: Cell) -> None:
    """Let the storage own its memory, since torch cannot resize what it only borrows."""
    if isinstance(cell.buffer, AdoptedBuffer):
        memory = cell.buffer.block
    else:
        memory = torch.UntypedStorage(cell.nbytes, device="cpu")
        cell.device._download(cell.buffer, 0, memory.data_ptr(), cell.nbytes)
    swap_memory(storage, memory)
    cell.buffer = None


def rehome(storage: Any, cell: Cell, device: Device) -> None:
    """Move a storage, with every view of it, to another device."""
    attach_for_writing(storage, cell, "move", resizable=True)
    if cell.buffer is None:
        cell.device = device


def settle(tensor: torch.Tensor) -> None:
    """Attach the tensor's storage, for torch code that is about to read it directly."""
    storage = storage_of(tensor)
    if (cell := getattr(storage, "_cell", None)) is not None:
        with lock:
            attach(storage, cell, "read")


def take_in(tensor: torch.Tensor, device: Device) -> None:
    """For a backend tensor that was pointed at a plain storage, which others may write to."""
    storage = storage_of(tensor)
    if not hasattr(storage, "_cell"):
        cell = give_cell(storage, device, storage.nbytes())
        cell.attached, cell.loans = True, 1


def share(tensor: torch.Tensor, *, resizable: bool = False) -> None:
    """Put the tensor's memory on loan for good: its address is about to be known outside."""
    storage = storage_of(tensor)
    if (cell := getattr(storage, "_cell", None)) is not None:
        with lock:
            attach_for_writing(storage, cell, "read", resizable=resizable)
            cell.loans += 1


class _Loan:
    def __init__(self, storage: Any, cell: Cell) -> None:
        self._storage, self._cell = storage, cell
        cell.loans += 1

    def __del__(self) -> None:
        self._cell.loans -= 1


def lend(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor on the same memory, which is on loan for as long as that tensor's storage."""
    storage = storage_of(tensor)
    if (cell := getattr(storage, "_cell", None)) is not None:
        with lock:
            attach_for_writing(storage, cell, "read")
            storage = storage if storage.is_shared() else _loan_storage(storage, cell)
    return view_like(tensor, storage)


def _loan_storage(storage: Any, cell: Cell) -> Any:
    """Views that are lent together get one storage, so that they are also saved as views."""
    lent = getattr(storage, "_lent", lambda: None)()
    if lent is None or lent.data_ptr() != storage.data_ptr():
        lent = borrowed_storage(storage.data_ptr(), storage.nbytes())
        lent._loan, storage._lent = _Loan(storage, cell), weakref.ref(lent)
    return lent


def peek(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor with the current values, to read at once. It may share their memory."""
    storage = storage_of(tensor)
    offset = byte_offset(tensor)
    cell = getattr(storage, "_cell", None)
    if cell is None:
        return view_like(tensor, storage)
    with lock:
        compute(cell, "read")
        if cell.device._is_host:
            counters.bytes_to_host += tensor.nbytes
        elif not cell.attached and cell.buffer is not None:
            nbytes = transfer.span(tensor.shape, tensor.stride()) * tensor.itemsize
            return view_like(tensor, transfer.download(cell.device, cell.buffer, offset, nbytes), 0)
        attach(storage, cell, "read")
        memory = borrowed_storage(storage.data_ptr(), storage.nbytes())
        memory._keep_alive = storage, cell.buffer
    return view_like(tensor, memory)


def item(tensor: torch.Tensor) -> Any:
    """`peek(tensor).item()`, without the plain tensor where it can, as optimizers call it."""
    if cpp.fast_path is not None and (value := cpp.fast_path.item(tensor)) is not None:
        return value
    storage = storage_of(tensor)
    cell = getattr(storage, "_cell", None)
    with lock:
        if cell is not None and cell.device._is_host:
            attach(storage, cell, "read")
            counters.bytes_to_host += tensor.itemsize
        else:
            tensor = peek(tensor)
        with torch_internals.native():
            return torch_internals.TensorBase.item(tensor)


torch_internals.hide_from_dynamo(item)


def copy_out(tensor: torch.Tensor) -> torch.Tensor:
    """A plain copy, with the strides that `clone` would give."""
    values = peek(tensor)
    with torch_internals.native():
        return values.clone()


def copy_with_storage(tensor: torch.Tensor, copies: dict[int, Any]) -> torch.Tensor:
    """A plain copy with the same layout. Through `copies`, views of one storage stay so."""
    settle(tensor)
    storage = storage_of(tensor)
    if id(storage) not in copies:
        with torch_internals.native():
            copies[id(storage)] = storage.clone()
    return view_like(tensor, copies[id(storage)])


def view_like(tensor: torch.Tensor, storage: Any, offset: int | None = None) -> torch.Tensor:
    plain = transfer.view_of(
        storage,
        Layout(tensor.dtype, tensor.shape, tensor.stride()),
        byte_offset(tensor) if offset is None else offset,
    )
    if tensor.is_neg() or tensor.is_conj():
        torch_internals.copy_lazy_signs(tensor, plain)
    return plain
