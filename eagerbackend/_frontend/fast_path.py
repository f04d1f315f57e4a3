"""Starts the optional C++ fast path in `csrc/fast_path`, and tells it what Python has decided.

Building it takes longer than a short program runs, so only a program that makes many calls does.
"""

import enum
import inspect
import os
import threading
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any, NamedTuple

from eagerbackend._compiler import extension, notices
from eagerbackend._core import cpp, options, torch_internals
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.stats import count_fallback, counters, log
from eagerbackend._devices import openmp
from eagerbackend._devices.pool import AdoptedBuffer, Buffer, Pool
from eagerbackend._frontend import fallback, hazards, random_order, record
from eagerbackend._frontend.schema import Schema
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._ir import pending
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.budgets import enforce_budgets
from eagerbackend._runtime.flush import flush, flush_now
from eagerbackend._runtime.state import lock, queue

CALLS_BEFORE_BUILDING = 500


class Kind(enum.IntEnum):
    VIEW = 0
    COMPOSED = 1
    ALLOCATION = 2
    COMPUTED = 3
    FRESH = 4
    PASSED = 5
    DRAWN = 6


class Shortcut(NamedTuple):
    """How the fast path may take an op's calls."""

    kind: Kind
    reason_on_host: str | None = None  # why host devices run it natively
    is_recorded: bool = False
    written: Collection[str] = ()  # arguments that a native or a composed kernel writes to


is_undecided = True  # whether `consider` has anything left to do
_offered: list[tuple[Schema, Shortcut]] = []
_calls = 0
_build: Future[None] | None = None
_starting = threading.Lock()


def offer(schema: Schema, shortcut: Shortcut) -> None:
    if cpp.fast_path is None:
        _offered.append((schema, shortcut))
        return
    constants = [schema.scalars.get(name) for name in schema.names]
    recorded = constants if shortcut.is_recorded else None
    written = [schema.names.index(name) for name in shortcut.written]
    cpp.fast_path.take_over(
        schema, *schema.full_name, shortcut.kind, shortcut.reason_on_host, written, recorded
    )


def consider(mode_type: type) -> None:
    """Count a call that Python took, and build or load the fast path when it is time to."""
    global _calls, is_undecided
    if not options.current.fast_path or not _starting.acquire(blocking=False):
        return
    try:
        _calls += 1
        if not (is_undecided and _is_ready()):
            return
        loaded = extension.load()
        connections = _connections(mode_type)
        for callback in filter(inspect.isfunction, (*connections.values(), Pool.allocate)):
            torch_internals.hide_from_dynamo(callback)
        loaded.connect(connections)
        cpp.fast_path, is_undecided = loaded, False
        while _offered:
            offer(*_offered.pop())
    except extension.BuildError as error:
        is_undecided = False
        log.info("the C++ fast path is not used: %s", error)
    finally:
        _starting.release()


def _is_ready() -> bool:
    global _build
    if _calls < CALLS_BEFORE_BUILDING:
        return _calls == 1 and extension.is_built()
    waits = options.current.compile == "wait"
    if _build is None:
        log.info("building the C++ fast path in %s", extension.library_path().parent)
        _build = extension.start_build(in_spare_time=not waits)
        if waits:
            notices.wait([_build], lambda *_: "building the C++ fast path, once")
    return _build.done() and _build.result() is None


def _connections(mode_type: type) -> dict[str, Any]:
    """What the fast path uses of the package."""
    return torch_internals.key_sets() | openmp.addresses() | {
        "tensor_type": Tensor, "mode_type": mode_type, "cell_type": pending.Cell,
        "segment_type": pending.Segment, "no_kernel": NoKernel, "options": options.current,
        "counters": counters, "queue": queue, "acquire": lock.acquire, "release": lock.release,
        "prepare": hazards.prepare, "submit": record.submit, "enforce_budgets": enforce_budgets,
        "attach": storages.attach, "flush": flush, "wrap": fallback.wrap,
        "count_fallback": count_fallback, "segment_ops": pending.SEGMENT_OPS,
        "total_ops": pending.TOTAL_OPS, "dead_bytes": pending.DEAD_BYTES,
        "small_bytes": storages.SMALL_BYTES, "adopted_buffer_type": AdoptedBuffer,
        "swap_memory": torch_internals.swap_memory, "buffer_type": Buffer, "flush_now": flush_now,
        "wait_for_turn": random_order.wait_for_turn,
    }  # fmt: skip


def _after_fork() -> None:
    """The thread that builds is not inherited."""
    global _starting, is_undecided
    _starting = threading.Lock()
    is_undecided = False


os.register_at_fork(after_in_child=_after_fork)
