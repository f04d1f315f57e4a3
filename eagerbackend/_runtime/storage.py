"""Ties a torch storage to its cell, and keeps one rule:

    a storage points at host memory only while that memory holds its current values.

Such a storage is *attached*, and torch's own kernels can run on its tensors. On a host device the
memory is the device buffer itself; on a GPU it is a copy. While an attached storage is *on loan*
(to numpy, say), its host memory is the only truth, and no op on it is left pending.

CPU kernels refuse a *named* storage, one on a device such as ``iree:1``. They get its *alias*: a
CPU storage on the same memory, which is also what keeps that memory alive.
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from eagerbackend._core import cpp, options, runtime, torch_internals
from eagerbackend._core.errors import UnsupportedOpError
from eagerbackend._core.lock import lock
from eagerbackend._core.stats import counters
from eagerbackend._core.torch_internals import CPU, borrowed_storage, storage_of, swap_memory
from eagerbackend._devices.device import Device
from eagerbackend._ir.recipe import Layout
from eagerbackend._runtime import checks, queue, thin_views, transfer
from eagerbackend._runtime.failures import raise_if_lost
from eagerbackend._runtime.flush import flush_until
from eagerbackend._runtime.queue import Cell, Segment

# On a GPU, a native result this small stays on the host until a kernel needs it.
SMALL_BYTES = 64 << 10


def pointer_of(storage: Any) -> int:
    """Where it points now. One that was handed out may have a `data_ptr` of its own."""
    return torch.UntypedStorage.data_ptr(storage)


def byte_offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tensor.dtype, tuple(tensor.shape), tensor.stride())


def cell_of(tensor: torch.Tensor) -> Cell | None:
    return queue.cell_of(storage_of(tensor))


def own_cell(storage: Any) -> Cell:
    cell = queue.cell_of(storage)
    assert cell is not None
    return cell


def has_cell(storage: Any) -> bool:
    return queue.cell_of(storage) is not None


def point_at(storage: Any, memory: Any) -> None:
    """`memory` is a CPU storage, which the caller gives up."""
    if storage.device != CPU:
        storage._alias, memory._named = memory, weakref.ref(storage)
        memory = borrowed_storage(pointer_of(memory), memory.nbytes(), storage.device)
        swap_memory(storage, borrowed_storage(0, 0, storage.device))  # its size may change
    swap_memory(storage, memory)


def alias_of(storage: Any) -> Any:
    """The storage itself, unless it is named."""
    if storage.device == CPU:
        return storage
    if (cell := queue.cell_of(storage)) and not cell.attached:
        alias = borrowed_storage(0, storage.nbytes())
        alias._named = weakref.ref(storage)
        return alias
    if not hasattr(storage, "_alias"):  # the matcher makes none
        address = pointer_of(storage)
        owner = borrowed_storage(address, storage.nbytes(), storage.device)
        swap_memory(storage, owner)
        point_at(storage, _borrowing((owner, cell and cell.buffer), address, owner.nbytes()))
    return storage._alias


def named_for(memory: Any, place: torch.device) -> Any:
    """The storage whose alias a CPU storage is. If there is none, a new one at `place`."""
    storage = getattr(memory, "_named", lambda: None)()
    if storage is None and place != CPU:
        point_at(storage := borrowed_storage(0, 0, place), memory)
    return memory if storage is None else storage


def owner_of(memory: Any) -> Any:
    """The storage that a CPU storage is the alias or a loan of, or else that one itself."""
    lender = getattr(memory, "_keep_alive", None)
    return lender if torch.is_storage(lender) and has_cell(lender) else named_for(memory, CPU)


def _borrowing(owner: Any, address: int, nbytes: int) -> Any:
    memory = borrowed_storage(address, nbytes)
    memory._keep_alive = owner
    return memory


def _give_up_memory(storage: Any) -> Any:
    """A storage that owns this one's memory, which it only borrows from now on."""
    alias = alias_of(storage)
    owner = borrowed_storage(pointer_of(alias), alias.nbytes())
    swap_memory(alias, owner)
    if alias is not storage:
        owner._keep_alive, alias._keep_alive = getattr(alias, "_keep_alive", None), owner
    return owner


def adopt(storage: Any, device: Device, *, has_values: bool = True) -> None:
    """Make a storage that torch allocated, and that nothing else uses, live on `device`."""
    with lock:
        cell = queue.give_cell(storage, device)
        cell.attached = True
        if device.target.is_host or (cell.nbytes > SMALL_BYTES and has_values):
            to_device(storage, cell)
        elif not has_values and (cell.nbytes > SMALL_BYTES or storage.device != CPU):
            detach(storage, cell)


def to_device(storage: Any, cell: Cell) -> None:
    """Give a cell, whose values are on the host alone, its buffer."""
    device, address = cell.device, pointer_of(storage)
    cell.nbytes = storage.nbytes()
    if device.target.is_host:  # pending ops must be able to keep the memory after the storage dies
        cell.buffer = device.adopt(_give_up_memory(storage))
        return
    buffer = device.allocate(cell.nbytes)
    transfer.upload(device, buffer, 0, address, cell.nbytes)
    cell.buffer = buffer
    if cell.nbytes > SMALL_BYTES:
        detach(storage, cell)


def detach(storage: Any, cell: Cell) -> None:
    cell.attached = False
    swap_memory(storage, borrowed_storage(0, cell.nbytes, storage.device))
    vars(storage).pop("_alias", None)
    if (home := getattr(storage, "_home", None)) is not None:  # only its address is still needed
        runtime.discard_pages(home.data_ptr(), home.nbytes())


def _in_the_way(read: Sequence[Any], written: Sequence[Any]) -> Segment | None:
    for storage in (*read, *written):
        if (cell := queue.cell_of(storage)) and cell.writer:
            return cell.writer
    for storage in written:
        if (cell := queue.cell_of(storage)) and cell.readers:
            return cell.readers[0]
    return None


@contextlib.contextmanager
def idle(reason: str, read: Sequence[Any] = (), written: Sequence[Any] = ()) -> Iterator[None]:
    """Holds the lock, once no op is left to write these storages, or to read the `written`."""
    cells = filter(None, map(queue.cell_of, (*read, *written)))
    if checks.deferred and any(not (cell.attached or cell.device.target.is_host) for cell in cells):
        checks.raise_deferred()
    while True:
        with lock:
            if _in_the_way(read, written) is None:
                yield
                return
        for storage in read:  # one by one, since there may be very many
            flush_until(functools.partial(_in_the_way, [storage], ()), reason)
        for storage in written:
            flush_until(functools.partial(_in_the_way, (), [storage]), reason)


def compute(tensor: torch.Tensor, reason: str) -> None:
    flush_until(lambda: _in_the_way([storage_of(tensor)], ()), reason)
    if (cell := cell_of(tensor)) is not None:
        raise_if_lost(cell)


def attach(storage: Any, *, writable: bool = False, resizable: bool = False) -> Cell:
    """For a storage that is `idle`."""
    raise_if_lost(cell := own_cell(storage))
    device = cell.device
    if not cell.attached:
        if (home := getattr(storage, "_home", None)) is not None:
            memory = _borrowing(home, home.data_ptr(), cell.nbytes)
            if cell.buffer is not None:
                transfer.download_to(device, cell.buffer, 0, home.data_ptr(), cell.nbytes)
        elif cell.buffer is None:  # never written
            memory = torch.UntypedStorage(cell.nbytes, device="cpu")
        elif device.target.is_host:
            memory = _borrowing(cell.buffer, cell.buffer.address, cell.nbytes)
        else:
            memory = transfer.download(device, cell.buffer, 0, cell.nbytes)
        point_at(storage, memory)
        cell.attached = True
    if writable and device.target.is_gpu:
        cell.buffer = None
        if resizable and hasattr(storage, "_home"):
            point_at(storage, vars(storage).pop("_home"))
        if resizable and not (alias_of(storage).resizable() or cell.loans or cell.pins):
            with torch_internals.native():
                point_at(storage, alias_of(storage).clone())
    elif resizable and cell.buffer is not None and not (cell.loans or cell.pins):
        _return_to_torch(storage, cell)
    return cell


def fix_address(storage: Any) -> int:
    """The host address that the storage has from now on, whenever it is attached.

    On a GPU that is the address of its *home*, which takes no memory while the values are away.
    """
    cell = own_cell(storage)
    is_host = cell.device.target.is_host
    with idle("read", written=[storage] if is_host else []):
        if is_host:  # now, since a move to memory that torch can resize changes the address
            attach(storage, resizable=True)
        if is_host or (cell.loans and None in cell.loans):
            return pointer_of(storage)
        if not hasattr(storage, "_home") and cell.attached:
            storage._home = _give_up_memory(storage)
        elif not hasattr(storage, "_home"):
            storage._home = torch.UntypedStorage(cell.nbytes, device="cpu")
        return int(storage._home.data_ptr())


def pin(storages: Sequence[Any], change: int) -> None:
    """While a storage is pinned, another thread's op cannot detach it. Call it under the lock."""
    for storage in storages:
        cell = own_cell(storage)
        cell.pins += change
        cell.nbytes = storage.nbytes()


def _return_to_torch(storage: Any, cell: Cell) -> None:
    """Let the storage own its memory, since torch cannot resize what it only borrows."""
    memory = cell.buffer.owner
    if not torch.is_storage(memory) or memory.nbytes() != cell.nbytes:
        memory = torch.UntypedStorage(cell.nbytes, device="cpu")
        ctypes.memmove(memory.data_ptr(), cell.buffer.address, cell.nbytes)
    point_at(storage, memory)
    cell.buffer = None


def will_overwrite(tensor: torch.Tensor) -> None:
    """A storage that a failure left without values gets new ones, if the tensor is all of it."""
    if (cell := cell_of(tensor)) is not None and layout_of(tensor).fills(cell.nbytes):
        cell.error = None


def rehome(tensor: torch.Tensor, device: Device) -> None:
    """Move a storage, with every view of it, to another device."""
    with idle("move", written=[storage := storage_of(tensor)]):
        cell = attach(storage, writable=True, resizable=True)
        if cell.buffer is None:
            cell.device = device


def settle(held: Any, reason: str = "read") -> None:
    """Attach a storage, or a tensor's, for torch code that is about to read it directly."""
    if has_cell(storage := _storage_in(held)):
        with idle(reason, [storage]):
            attach(storage)


def take_in(tensor: torch.Tensor, device: Device) -> None:
    """For a backend tensor that was pointed at a plain storage, which others may write to."""
    with lock:
        if not has_cell(storage := storage_of(tensor)):
            cell = queue.give_cell(storage, device)
            cell.attached, cell.loans = True, [None]


def share(held: Any, *, resizable: bool = False) -> None:
    """Put a storage, or a tensor's, on loan for good: its address is about to be known outside."""
    if has_cell(storage := _storage_in(held)):
        with idle("read", written=[storage]):
            attach(storage, writable=True, resizable=resizable).loans = [None]


def _storage_in(held: Any) -> Any:
    return storage_of(held) if isinstance(held, torch.Tensor) else held


def lend(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor on the same memory, which is on loan for as long as that tensor's storage."""
    return view_like(tensor, lend_storage(storage_of(tensor)))


def lend_storage(storage: Any) -> Any:
    if not has_cell(storage):
        return storage
    with idle("read", written=[storage]):
        cell = attach(storage, writable=True)
        return storage if alias_of(storage).is_shared() else _loan_storage(storage, cell)


def _loan_storage(storage: Any, cell: Cell) -> Any:
    """Views that are lent together get one storage, so that they are also saved as views."""
    lent = getattr(storage, "_lent", lambda: None)()
    if lent is None or lent.data_ptr() != pointer_of(storage):
        lent = _borrowing(storage, pointer_of(storage), storage.nbytes())
        loans = cell.loans = cell.loans or []
        loans.append(weakref.ref(lent, loans.remove))  # no Python runs when it ends
        storage._lent = loans[-1]
    return lent


def peek(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor with the current values, to read at once. It may share their memory."""
    if cpp.module is not None and (plain := cpp.module.peek(tensor)) is not None:
        return plain
    storage = storage_of(tensor)
    if (cell := queue.cell_of(storage)) is None:
        return view_like(tensor, storage)
    if not (cell.device.target.is_host or cell.attached):
        storage = storage_of(tensor := _packed_if_thin(tensor))
    with idle("read", [storage]):
        cell = own_cell(storage)
        raise_if_lost(cell)
        if cell.device.target.is_host:
            counters.bytes_to_host += tensor.nbytes
        elif not cell.attached and cell.buffer is not None:
            place = byte_offset(tensor), layout_of(tensor).nbytes
            return view_like(tensor, transfer.download(cell.device, cell.buffer, *place), 0)
        attach(storage)
        if cell.device.target.is_gpu and not cell.loans:  # another thread's op would free the copy
            with torch_internals.native():
                return view_like(tensor, storage).clone()
        memory = _borrowing((storage, cell.buffer), pointer_of(storage), storage.nbytes())
    return view_like(tensor, memory)


def _packed_if_thin(tensor: torch.Tensor) -> torch.Tensor:
    """By ordinary ops, on its device. `verify` would read the view, to check those."""
    if thin_views.is_thin(tensor) and not options.current.verify:
        with (
            contextlib.suppress(UnsupportedOpError),
            torch_internals.without_modes(),
            torch_internals.redispatching(None),
        ):
            return thin_views.packed(tensor)
    return tensor


def copy_out(tensor: torch.Tensor) -> torch.Tensor:
    """A plain copy, with the strides that `clone` would give."""
    values = peek(tensor)
    with torch_internals.native():
        return values.clone()


def copy_with_storage(tensor: torch.Tensor, copies: dict[int, Any]) -> torch.Tensor:
    """A plain copy with the same layout. Through `copies`, views of one storage stay so."""
    storage = storage_of(tensor)
    if id(storage) not in copies:
        with idle("read", [storage]), torch_internals.native():
            if has_cell(storage):
                attach(storage)
            copies[id(storage)] = alias_of(storage).clone()
    return view_like(tensor, copies[id(storage)])


def view_like(tensor: torch.Tensor, storage: Any, offset: int | None = None) -> torch.Tensor:
    """A plain CPU tensor."""
    offset = byte_offset(tensor) if offset is None else offset
    plain = transfer.view_of(alias_of(storage), layout_of(tensor), offset)
    if tensor.is_neg() or tensor.is_conj():
        torch_internals.copy_lazy_signs(tensor, plain)
    return plain
