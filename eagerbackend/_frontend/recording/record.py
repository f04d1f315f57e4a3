"""Records an aten call that has a rule, or is a library call."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from eagerbackend._core import cpp, options
from eagerbackend._core.caches import Cache, Variants
from eagerbackend._core.caller import users_frame
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.lock import lock
from eagerbackend._core.torch_internals import CPU
from eagerbackend._devices.device import Device
from eagerbackend._frontend.binding.builder import (
    NATIVE_IS_FAST,
    Binding,
    Refusal,
    bind,
)
from eagerbackend._frontend.binding.signature import Signature, describe
from eagerbackend._frontend.binding.template import Rejected
from eagerbackend._frontend.call import AtenCall
from eagerbackend._frontend.recording import foreign, hazards, uploads, verify
from eagerbackend._frontend.recording.known_indices import are_in_range
from eagerbackend._frontend.tensor import Tensor, device_of, pending
from eagerbackend._ir.recipe import Layout, Recipe
from eagerbackend._runtime import budgets, checks, queue, room
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.flush import flush, run_all

MOST_SIGNATURES = 4096
_signatures = Cache[Variants[Binding | Refusal]](MOST_SIGNATURES)


def record(call: AtenCall) -> Any:
    """Return the op's results, still pending. Raise `NoKernel` if it has to run natively."""
    if call.schema.sizes:  # the matcher counts a size among the inputs even if it is the default
        call = call._replace(args=tuple(call.schema.with_defaults(call.args)))
    given = describe(call.schema, call.args, call.kwargs)
    homes = set(map(device_of, given.tensors)) - {None}
    is_together = len(homes) == 1
    device = (is_together and homes.pop()) or call.device()
    binding, numbers = _binding_for(call, given, device)
    recipe = binding.recipe
    binding.check_scalars(given.scalars)
    is_heavy_on_host = recipe.is_heavy and device.target.is_host
    if is_heavy_on_host and foreign.is_better_at_once(recipe, given.tensors):
        raise NoKernel(NATIVE_IS_FAST)
    if device.target.is_gpu:
        uploads.notice(device, recipe, given.tensors)
    tensors = [*given.tensors]
    if not is_together:  # a 0-d operand follows the others from another device
        tensors = [t if device_of(t) in (device, None) else storages.peek(t) for t in tensors]
    if binding.data_check is not None and not are_in_range(binding.bounds, tensors, given.sizes):
        _check_data(binding, device, tensors, given)
    is_verified = options.current.verify and not recipe.is_library_call
    check = verify.prepare(binding, tensors, given) if is_verified else None

    results, sizes = [], iter(numbers)
    for dtype, shape, _ in map(recipe.layouts.__getitem__, recipe.created):
        results.append(Layout(dtype, (*islice(sizes, len(shape)),), (*islice(sizes, len(shape)),)))
    flush_reason = "verify" if check else None if options.current.fuse else "fuse is off"
    place = call.place_on(device)
    tensors += _submit(binding, recipe, device, place, tensors, results, given, flush_reason)
    if check:
        check(tensors)
    if len(binding.returned) == 1:
        return tensors[binding.returned[0]]  # type: ignore[index]
    return tuple(None if operand is None else tensors[operand] for operand in binding.returned)


def _binding_for(call: AtenCall, given: Signature, device: Device) -> tuple[Binding, list[int]]:
    key = given.key, device.target if device.target.is_host else device, options.current.bundle
    if (variants := _signatures.get(key)) is None:
        with lock:
            variants = _signatures.get(key) or _signatures.add(key, Variants())
    if cpp.module is not None:  # now, or it would be told the table of a retry with another rank
        cpp.module.remember_signature(call.schema, variants)
    if (found := variants.find(given.sizes)) is None:
        formula, decision = bind(call.schema, call.args, call.kwargs, given.scalars, device)
        with lock:
            variants.add(formula, decision)
            found = variants.find(given.sizes)
        assert found is not None
    if isinstance(found[0], Refusal):
        raise NoKernel(found[0].reason or "")
    return found[0], found[1]


def _submit(
    binding: Binding,
    recipe: Recipe,
    device: Device,
    place: torch.device,
    tensors: Sequence[torch.Tensor],
    layouts: Sequence[Layout],
    given: Signature,
    flush_reason: str | None,
) -> list[Tensor]:
    """Queue the op, and return its new results. It runs at once if there is a `flush_reason`."""
    if _is_short_of_memory(recipe, device, layouts):
        # Older work gets its memory first, as it would have natively.
        run_all(room.REASON, lambda older: older.device is device)
        flush_reason = flush_reason or (room.REASON if recipe.is_heavy else None)
    for operand in recipe.read:
        if (cell := storages.cell_of(tensors[operand])) and cell.error is not None:
            storages.compute(tensors[operand], room.REASON)  # a pending op may overwrite it
    segment = None
    try:
        while True:
            with lock:
                if (obstacle := hazards.must_run_first(recipe, tensors)) is None:
                    results = [pending(device, place, *layout) for layout in layouts]
                    operands = foreign.Operands(device, recipe, tensors, results)
                    cells, inputs = operands.cells, (*given.sizes, *operands.offsets)
                    hazards.prepare(binding, recipe, device, tensors, cells, inputs)
                    segment = queue.append(device, recipe, cells, inputs, given.scalars)
                    storages.pin(operands.attached, 1)
                    flush_reason = flush_reason or operands.flush_reason
                    break
            flush(obstacle, foreign.SHARED_WRITE)
    finally:  # a signal that was held back may raise as the lock is let go
        if segment is not None and flush_reason:
            operands.run_now(flush_reason)
    if not flush_reason:
        budgets.enforce(segment)
    return results


def _is_short_of_memory(recipe: Recipe, device: Device, results: Sequence[Layout]) -> bool:
    is_asked = bool(recipe.mutated) or recipe.is_heavy
    return is_asked and not room.is_enough(device, sum(layout.nbytes for layout in results))


def _check_data(
    binding: Binding, device: Device, tensors: Sequence[torch.Tensor], given: Signature
) -> None:
    check = binding.data_check
    assert check is not None
    settings = options.current
    is_deferred = settings.defer_checks and not (device.target.is_host or settings.verify)
    flush_reason = None if is_deferred else checks.REASON
    (flag,) = _submit(binding, check, device, CPU, tensors, check.layouts[-1:], given, flush_reason)
    if is_deferred:
        frame = users_frame()
        place = f", at {frame.f_code.co_filename}:{frame.f_lineno}," if frame else ""
        checks.defer(flag, binding.recipe.name + place)
    elif checks.is_raised(flag):
        raise Rejected("its data did not pass the check for errors")
