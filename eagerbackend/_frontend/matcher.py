"""Starts the optional matcher in `csrc/matcher`, and gives it the routes that Python chose.

Building it takes longer than a short program runs, so only a program that makes many calls starts
the build. The program goes on meanwhile, and the matcher takes over when it is ready.
"""

import enum
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from eagerbackend._compiler import extension
from eagerbackend._core import (
    cpp,
    options,
    random_order,
    runtime,
    system,
    timeline,
    torch_internals,
)
from eagerbackend._core.lock import lock
from eagerbackend._core.stats import count_fallback, counters, log
from eagerbackend._devices import registry
from eagerbackend._frontend import fallback, named, placement, random_keys
from eagerbackend._frontend.binding.builder import NATIVE_IS_FAST, Binding
from eagerbackend._frontend.binding.template import Slot
from eagerbackend._frontend.composed import accelerator_ops, masks
from eagerbackend._frontend.dispatch import Mode
from eagerbackend._frontend.recording import foreign
from eagerbackend._frontend.schema import Schema
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._runtime import budgets, checks, room, storage
from eagerbackend._runtime.flush import flush

CALLS_BEFORE_BUILDING = 500
_CALLS_BETWEEN_LOOKS = 100


# The same as `Kind` in `csrc/matcher/dispatch.h`.
Kind = enum.IntEnum(
    "Kind",
    "VIEW COMPOSED ALLOCATION COMPUTED FRESH PASSED DRAWN COUNTING INDEXED CONVERTED ATTENDING",
    start=0,
)


class Shortcut(NamedTuple):
    """How the matcher may take an op's calls."""

    kind: Kind
    reason_on_host: str | None = None  # why host devices run it natively
    is_recorded: bool = False
    written: Collection[str] = ()  # arguments that a native or a composed kernel writes to
    keyed: torch_internals.Op | None = None  # draws the same numbers, given a tensor and a key


is_undecided = True  # whether `consider` has anything left to do
_messages: list[tuple[str, Any]] = []  # for a matcher that is not loaded yet
_calls = 0
_build: extension.Build | None = None


def _tell(function: str, *args: Any) -> None:
    with lock:
        if cpp.module is None:
            _messages.append((function, args))
        else:
            getattr(cpp.module, function)(*args)


def offer(schema: Schema, shortcut: Shortcut) -> None:
    kind, reason_on_host, is_recorded, written, keyed = shortcut
    roles = [(name in schema.sizes, schema.scalars.get(name)) for name in schema.names]
    positions = [schema.names.index(name) for name in written]
    details = positions, roles if is_recorded else None, keyed and Schema(keyed)
    _tell("take_over", schema, kind, reason_on_host, *details)


def name_devices(ops: Iterable[torch_internals.Op]) -> None:
    """Have it take calls on named devices, also from their own kernels for `ops`."""
    place = torch.device(registry.torch_type)
    schemas = [*map(Schema, ops)], Schema(accelerator_ops.ATTENTION)
    _tell(
        "name_devices",
        place,
        registry.torch_devices,
        placement.thread,
        named.LARGE_ELEMENTS,
        *schemas,
    )


def consider() -> None:
    """Count a call that Python took, and build or load the matcher when it is time to."""
    global _calls, is_undecided
    if not options.current.fast_path:
        return
    _calls += 1
    if _calls % _CALLS_BETWEEN_LOOKS != 1:
        return
    with lock:
        try:
            if is_undecided and _is_built():
                _load()
                is_undecided = False
        except extension.BuildError as error:
            is_undecided = False
            log.info("the matcher is not used: %s", error)


def _is_built() -> bool:
    global _build
    if _build is not None:
        return _build.is_done()
    if extension.is_built():
        return True
    if _calls > CALLS_BEFORE_BUILDING:
        log.info("building the matcher in %s", extension.binary_path().parent)
        _build = extension.Build(in_background=True)
    return False


def _load() -> None:
    module = extension.load()
    callbacks: dict[str, Any] = {
        "flush": flush, "enforce_budgets": budgets.enforce, "wrap": fallback.wrap,
        "count_fallback": count_fallback, "wait_for_turn": random_order.wait_for_turn,
        "has_room": room.is_enough, "cuda_key": random_keys.for_cuda,
    }  # fmt: skip
    for callback in callbacks.values():
        torch_internals.hide_from_dynamo(callback)
    module.connect(callbacks | torch_internals.key_sets() | {
        "tensor_type": Tensor, "mode_type": Mode, "binding_type": Binding, "slot_type": Slot,
        "options": options.current, "counters": vars(counters), "lock_depth": lock.depth_address,
        "listeners": timeline.listeners, "new_span": timeline.Span,
        "native_is_fast": NATIVE_IS_FAST, "snapshot_bytes": foreign.SNAPSHOT_BYTES,
        "fewest_true": masks.FEWEST_TRUE, "sparsest": masks.SPARSEST,
        "sample_side": masks.SAMPLE_SIDE,
        "small_bytes": storage.SMALL_BYTES, "deferred": checks.deferred, "runtime": runtime.service,
    })  # fmt: skip
    cpp.module = module
    while _messages:
        function, args = _messages.pop()
        _tell(function, *args)


def _after_fork() -> None:
    """The process that builds is not this one's child."""
    global _build
    _build = None


system.at_fork(after_in_child=_after_fork)
