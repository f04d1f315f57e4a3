"""Adds up the spans of `_core.timeline`, in memory that does not grow with the program's length."""

import functools
import inspect
import math
import os
import site
import sysconfig
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from eagerbackend._core import timeline
from eagerbackend._core.caller import PACKAGE, users_frame
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import NO_BUFFER, SCHEDULE_WORDS, Geometry, Kernel
from eagerbackend._devices.device import Device

FALLBACK, FLUSH, RECOMPILE, COMPILE = KINDS = "fallback", "flush", "recompile", "compile"
_MOST_SLICES = 512


class Line(NamedTuple):
    file: str
    number: int


class Cause(NamedTuple):
    """`line` is the user's. `inside` is that of an installed library which it called, if any."""

    kind: str
    reason: str
    line: Line | None
    inside: Line | None


@dataclass
class Cost:
    count: int = 0
    seconds: float = 0.0
    names: Counter[str] = field(default_factory=Counter)  # of ops or kernels


@dataclass
class KernelUse:
    device: Device
    label: str
    kernel: Kernel
    launches: int = 0
    seconds: float = 0.0
    nbytes: int = 0
    operations: int = 0  # of its products
    sizes: tuple[int, ...] = ()  # of its largest launch


@functools.cache
def _is_installed(file: str) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), *sysconfig.get_paths().values()]
    return file.startswith(("<frozen", PACKAGE, *(f"{folder}{os.sep}" for folder in folders)))


def _lines() -> tuple[Line | None, Line | None]:
    inner = outer = users_frame()
    while outer is not None and _is_installed(outer.f_code.co_filename):
        outer = outer.f_back
    frames = (inner, None) if outer in (None, inner) else (outer, inner)
    line, inside = (f and Line(inspect.getfile(f), f.f_lineno) for f in frames)
    return line, inside


def _traffic(kernel: Kernel, geometry: Geometry) -> int:
    """The bytes that a launch has to move, if it reads and writes each of its elements once."""
    read, written = Counter[int](), Counter[int]()
    uses = [(read, node.attr, bool(node.args)) for node in kernel.nodes if node.op == "load"]
    uses += [(written, store.access, store.shift is not None) for store in kernel.stores]
    for elements, access, is_indexed in uses:
        if (buffer := kernel.accesses[access].buffer) != NO_BUFFER:
            walked = list(zip(geometry.sizes, geometry.strides[access], strict=True))
            count = math.prod(size for size, stride in walked if stride or is_indexed)
            span = 1 + sum((size - 1) * abs(stride) for size, stride in walked)
            elements[buffer] = max(elements[buffer], count if is_indexed else min(count, span))
    return sum(n * ITEMSIZE[kernel.buffers[buffer]] for buffer, n in (read + written).items())


class Tally:
    """`slices` are equal stretches of time, each with its seconds by activity and name."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.slices: list[defaultdict[tuple[str, str], float]] = []
        self.slice_seconds = 1e-5
        self.seconds = dict.fromkeys(timeline.ACTIVITIES, 0.0)
        self.counts = Counter[str]()
        self.causes = defaultdict[Cause, Cost](Cost)
        self.kernels: dict[tuple[Device, str, Kernel], KernelUse] = {}
        self._uncharged: list[Cost] = []  # compiles whose wait has not ended
        self._requests = 0  # to the compiler, that have ended
        self._first_asked: dict[object, int] = {}
        self._lock = threading.RLock()

    def passes(self, span: timeline.Span, start: float, stop: float) -> None:
        start, stop = max(start - self.started, 0), max(stop - self.started, 0)
        with self._lock:
            self.seconds[span.activity] += stop - start
            while stop >= self.slice_seconds * _MOST_SLICES:
                self._coarsen()
            width = self.slice_seconds
            for number in range(int(start / width), int(stop / width) + 1):
                while len(self.slices) <= number:
                    self.slices.append(defaultdict(float))
                overlap = min(stop, (number + 1) * width) - max(start, number * width)
                self.slices[number][span.activity, span.name] += overlap

    def _coarsen(self) -> None:
        for kept, merged in zip(self.slices[::2], self.slices[1::2], strict=False):
            for key, seconds in merged.items():
                kept[key] += seconds
        self.slices, self.slice_seconds = self.slices[::2], 2 * self.slice_seconds

    def ends(self, span: timeline.Span) -> None:
        with self._lock:
            self.counts[span.activity] += 1
            if span.activity == timeline.KERNELS:
                self._count_launch(span)
            elif span.activity == timeline.COMPILING:
                for cost in self._uncharged:
                    cost.seconds += span.seconds / len(self._uncharged)
                self._uncharged.clear()
                self._requests += 1
            elif span.reason and span.activity != timeline.LIBRARY_CALLS:
                if span.activity == timeline.FALLBACKS:
                    cost = self._count(FALLBACK, span.reason, span.name)
                else:  # within the span of the op that needs its results, if an op does
                    cost = self._count(FLUSH, span.reason, span.outer.name if span.outer else "")
                cost.seconds += span.seconds + span.transfer_seconds

    def compiles(self, label: str, cause: str) -> None:
        """It is a recompile if that line has had a kernel for these ops on an earlier pass."""
        with self._lock:
            place = label, _lines()
            is_again = self._first_asked.setdefault(place, self._requests) < self._requests
            kind = RECOMPILE if is_again else COMPILE
            self._uncharged.append(self._count(kind, cause, label))

    def _count(self, kind: str, reason: str, name: str) -> Cost:
        cost = self.causes[Cause(kind, reason, *_lines())]
        cost.count += 1
        cost.names[name] += 1
        return cost

    def _count_launch(self, span: timeline.Span) -> None:
        device, kernel, words = span.launch
        key = device, span.name, kernel
        use = self.kernels.get(key) or self.kernels.setdefault(key, KernelUse(*key))
        geometry = Geometry.from_words(kernel, words[SCHEDULE_WORDS:])
        products = sum(node.op == "product" for node in kernel.nodes)
        use.launches += 1
        use.seconds += span.seconds
        use.nbytes += _traffic(kernel, geometry)
        use.operations += 2 * products * math.prod(geometry.sizes)
        use.sizes = max(use.sizes, geometry.sizes, key=math.prod)
