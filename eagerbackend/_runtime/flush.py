"""Runs pending segments."""

from collections.abc import Sequence
from typing import Any

import torch

from eagerbackend._core import cpp, options
from eagerbackend._core.errors import NoKernel, UnsupportedOpError
from eagerbackend._core.interrupts import InterruptsDeferred
from eagerbackend._core.stats import counters
from eagerbackend._core.torch_internals import profiled
from eagerbackend._devices.device import Device
from eagerbackend._ir.pending import Cell, PendingOp, Segment, cells_of
from eagerbackend._runtime import replay
from eagerbackend._runtime.programs import Program, program_for, request_kernels
from eagerbackend._runtime.state import lock, queue
from eagerbackend._schedule.plan import Binding, bind

_failures: list[BaseException] = []  # the latest, for `flush_all` to report


def flush(segment: Segment, reason: str, count: int | None = None) -> None:
    """Run the segment, or its first `count` ops. If this raises, they are still pending."""
    count = len(segment.ops) if count is None else count
    if not _ran_in_cpp(segment, count, reason):
        _run(segment, *_planned(segment, count), reason)


def _planned(
    segment: Segment, count: int
) -> tuple[Sequence[PendingOp], Binding, Program, dict[Cell, None]]:
    ops, later = segment.ops[:count], cells_of(segment.ops[count:])
    binding = bind(ops, later)
    program = program_for(segment.device, ops, binding)
    if _suits_cpp(segment) and (launches := program.direct_launches()) is not None:
        cpp.fast_path.learn_program(segment, count, binding.alive, program, launches)
    return ops, binding, program, later


def _suits_cpp(segment: Segment) -> bool:
    is_on = cpp.fast_path is not None and options.current.fast_path
    return is_on and segment.device._launches_directly


def _ran_in_cpp(segment: Segment, count: int, reason: str) -> bool:
    return _suits_cpp(segment) and cpp.fast_path.run_known(segment, count, reason)


def _run(
    segment: Segment,
    ops: Sequence[PendingOp],
    binding: Binding,
    program: Program,
    later: dict[Cell, None],
    reason: str,
) -> None:
    device = segment.device
    cells = [*binding.cells, *later]
    if program.aten_calls:
        counters.flush_reasons[reason] = counters.flush_reasons.get(reason, 0) + 1
    try:
        if device._rehearsed is not None:
            device._rehearsed |= {one.kernel: one.label for one in program.plan.launches}
            raise NoKernel("a bundle is being recorded")
        _load(program, ops)
        buffers = _allocate(device, program, cells)
    except (NoKernel, torch.OutOfMemoryError, _LostInput) as obstacle:
        why = str(obstacle) if isinstance(obstacle, NoKernel) else None
        with InterruptsDeferred():
            _one_by_one(device, ops, program, later, why)
            queue.retire(segment, cells, len(ops))
        return
    if program.plan.mutates:  # running it a second time would be wrong
        with InterruptsDeferred():
            _launch(program, binding, buffers)
            queue.retire(segment, cells, len(ops))
    else:
        _launch(program, binding, buffers)
        queue.retire(segment, cells, len(ops))


def flush_now(segment: Segment, reason: str) -> None:
    """Run a segment whose last op must not stay pending: that op is dropped if this raises."""
    last = segment.ops[-1]
    try:
        flush(segment, reason)
    except BaseException:
        if segment.ops:
            queue.withdraw_last(segment)
        raise
    for operand in (*last[0].mutated, *last[0].created):
        raise_if_lost(last[1][operand])


def raise_if_lost(cell: Cell) -> None:
    if cell.error is not None:
        raise _copy_of(cell.error)


def _copy_of(error: BaseException) -> BaseException:
    """The stored one must not gain a traceback, which would keep tensors alive."""
    return type(error)(*error.args)


def _load(program: Program, ops: Sequence[PendingOp]) -> None:
    if program.launchers is not None:
        return
    current = options.current
    try:
        program.load(wait=current.waits_for_kernels)
    except NoKernel as why:
        if current.strict:
            name = ops[program.plan.live_ops[-1]][0].name
            raise UnsupportedOpError._for_op(name, str(why)) from None
        raise


class _LostInput(Exception):
    """An earlier failure left a cell without a value."""


def _allocate(device: Device, program: Program, cells: Sequence[Cell]) -> list[Any]:
    """All memory is taken before the first launch, so that a failure leaves nothing half done."""
    allocate = device._pool.allocate
    buffers: list[Any] = [None] * program.plan.cell_count
    for number in program.plan.stored_cells:
        cell = cells[number]
        if cell.buffer is None:
            if cell.error is not None:
                raise _LostInput from cell.error
            cell.buffer = allocate(cell.nbytes)
        buffers[number] = cell.buffer
    return buffers + [allocate(nbytes) for nbytes in program.plan.scratch]


def _launch(program: Program, binding: Binding, buffers: list[Any]) -> None:
    assert program.launchers is not None
    bases = binding.bases + [0] * len(program.plan.scratch)
    scalars = binding.scalars + program.plan.sizes
    for launcher, operands, slots, label in program.launchers:
        with profiled(label):
            launcher.start(operands(buffers), operands(bases), slots(scalars))
    counters.launches += len(program.launchers)
    counters.cache_hits += len(program.launchers) - program.misses
    program.misses = 0
    counters.compiled_ops += program.aten_calls


def _one_by_one(
    device: Device,
    ops: Sequence[PendingOp],
    program: Program,
    later: dict[Cell, None],
    native_because: str | None,
) -> None:
    """The slow way round an obstacle. An op that fails spoils only what it writes."""
    live = [ops[position] for position in program.plan.live_ops]
    last_use = {cell: position for position, op in enumerate(live) for cell in op[1]}
    for position, op in enumerate(live):
        try:
            if native_because is None:
                _run_alone(device, op)
            else:
                replay.run(device, op, native_because)
        except Exception as error:
            _spoil(op, error)
        for cell in op[1]:
            finished = last_use[cell] == position and cell not in later
            if finished and cell.writer is not None and cell.owner() is None:
                cell.buffer = None


def _run_alone(device: Device, op: PendingOp) -> None:
    binding = bind([op], op[1])
    program = program_for(device, [op], binding)
    try:
        if program.launchers is None:
            program.load(wait=True)
    except NoKernel as why:
        replay.run(device, op, str(why))
    else:
        _launch(program, binding, _allocate(device, program, list(binding.cells)))


def _spoil(op: PendingOp, error: Exception) -> None:
    recipe, cells = op[:2]
    inherited = next((cell.error for cell in cells if cell.error is not None), None)
    failure = inherited or type(error)(f"{recipe.name} failed: {error}")
    _failures[:] = [failure]
    for operand in (*recipe.mutated, *recipe.created):
        cells[operand].buffer = None
        cells[operand].error = failure


def flush_all(reason: str) -> None:
    """Segments whose kernels are not loaded go last, so that those can be compiled together."""
    with lock:
        _failures.clear()
        cold: dict[Device, list[Program]] = {}
        for segment in list(queue.segments):
            if _ran_in_cpp(segment, len(segment.ops), reason):
                continue
            ops, binding, program, _ = _planned(segment, len(segment.ops))
            if program.launchers is None and segment.device._rehearsed is None:
                cold.setdefault(segment.device, []).append(program)
            else:
                _run(segment, ops, binding, program, {}, reason)
        for device, programs in cold.items():
            request_kernels(device, programs)
        while queue.segments:
            flush(next(iter(queue.segments)), reason)
        if _failures:
            raise _copy_of(_failures.pop())
