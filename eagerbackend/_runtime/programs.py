"""Plans with their kernels loaded, cached so that a repeated group costs no analysis."""

import operator
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from eagerbackend._compiler import library, notices
from eagerbackend._compiler.workers import CompileError
from eagerbackend._core import cpp
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.kernel import Kernel
from eagerbackend._core.leaks import never_free
from eagerbackend._core.stats import counters
from eagerbackend._devices.device import Device, DirectLaunch, Launcher
from eagerbackend._ir.pending import PendingOp
from eagerbackend._schedule.launch import Launch
from eagerbackend._schedule.plan import Binding, Plan, make_plan

MOST_PROGRAMS = 1024
MOST_LOADED_KERNELS = 2048

Picker = Callable[[list[Any]], Sequence[Any]]
_Loaded = tuple[Launcher, Picker, Picker, str]  # picks operands and scalars; a name for profiles


def _picker(positions: tuple[int, ...]) -> Picker:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Program:
    def __init__(self, device: Device, plan: Plan, aten_calls: int) -> None:
        self.plan = plan
        self.aten_calls = aten_calls
        self.launchers: list[_Loaded] | None = None
        self.misses = 0  # launches of its next run that are no cache hits
        self._device = device

    def load(self, *, wait: bool) -> None:
        """Make `launchers`, or raise `NoKernel`."""
        device, launches = self._device, self.plan.launches
        binaries = request_kernels(device, [self])
        if not all(binary.done() for binary in binaries.values()):
            if not wait:
                raise NoKernel("its kernel is compiling in the background")
            started = time.perf_counter()
            notices.wait(binaries.values())
            counters.compile_seconds += time.perf_counter() - started
        self.launchers = [self._launcher(launch, binaries[launch.kernel]) for launch in launches]
        self.misses = sum(library.was_just_compiled(binary) for binary in binaries.values())

    def direct_launches(self) -> list[DirectLaunch] | None:
        """For the fast path, if the program has run before and needs no driver."""
        if self.launchers is None or self.misses:
            return None
        launches = [launcher.direct for launcher, *_ in self.launchers if launcher.direct]
        return launches if len(launches) == len(self.launchers) else None

    def _launcher(self, launch: Launch, binary: Future[bytes]) -> _Loaded:
        key = self._device, launch.kernel
        if key not in _loaded:
            try:
                _remember(_loaded, key, self._device._load(binary.result()), MOST_LOADED_KERNELS)
            except CompileError as error:
                raise NoKernel(str(error)) from None
        launcher = self._device._launcher(_loaded[key], launch.kernel, launch.geometry)
        return launcher, _picker(launch.operands), _picker(launch.scalars), f"iree::{launch.label}"


_programs: OrderedDict[tuple[Device, tuple[Any, ...]], Program] = OrderedDict()
_loaded: OrderedDict[tuple[Device, Kernel], Any] = OrderedDict()


def _forget_launchers() -> None:
    """They use threads that a forked child does not have, and freeing them could wait for those."""
    never_free([*_programs.values(), *_loaded.values()])
    _programs.clear()
    if cpp.fast_path is not None:
        cpp.fast_path.forget_programs()


os.register_at_fork(after_in_child=_forget_launchers)


def _remember(cache: OrderedDict[Any, Any], key: Any, value: Any, limit: int) -> None:
    cache[key] = value
    if len(cache) > limit:
        cache.popitem(last=False)


def request_kernels(device: Device, programs: Sequence[Program]) -> dict[Kernel, Future[bytes]]:
    labels = {one.kernel: one.label for program in programs for one in program.plan.launches}
    return library.request(labels, device._target)


def plan_for(device: Device, ops: Sequence[PendingOp], binding: Binding) -> Plan:
    return make_plan(ops, binding, on_gpu=not device._is_host, most_buffers=device._most_buffers)


def program_for(device: Device, ops: Sequence[PendingOp], binding: Binding) -> Program:
    program = _programs.get((device, binding.key))
    if program is None:
        plan = plan_for(device, ops, binding)
        program = Program(device, plan, sum(ops[i][0].is_aten_call for i in plan.live_ops))
        _remember(_programs, (device, binding.key), program, MOST_PROGRAMS)
    return program
