"""A kernel for matrix units has to agree with the portable one, on its first launches' own data."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from eagerbackend._compiler.workers import CompileError
from eagerbackend._core import torch_internals
from eagerbackend._core.dtypes import ITEMSIZE, TORCH_NAMES
from eagerbackend._core.errors import DeviceError
from eagerbackend._core.kernel import SCHEDULE_WORDS, Geometry, Kernel
from eagerbackend._devices.device import Device
from eagerbackend._schedule.sizing import words_of

# They round differently, and an epilogue such as a comparison makes much of that here and there.
_TOLERANCE, _SHARE_OF_OUTLIERS = 0.05, 0.01
_MOST_COMPARED = 1 << 22
_MOST_TRIES = 8  # on results that are all alike, as those of a weight that starts at zero


def portable(kernel: Kernel) -> Kernel:
    return kernel._replace(matrix_form="")


class CrossCheck:
    """It has code once that has agreed. If it does not, the portable kernel takes its place."""

    def __init__(self, device: Device, kernel: Kernel, other: Any) -> None:
        self._device, self._kernel, self._other, self._tries = device, kernel, other, 0
        self.code: Any = None
        self._own: Any = None

    def load(self, binary: Future[bytes]) -> None:
        try:
            self._own = self._device.load(binary.result(), self._kernel)
        except (CompileError, DeviceError) as error:
            self._drop(f"cannot be loaded ({error})")

    def _drop(self, why: str) -> None:
        self._own = None
        warnings.warn(
            f"a kernel for the matrix units of {self._device} ({self._device.name}) {why}. The "
            "portable one is slower, and takes its place. Please report this.",
            RuntimeWarning,
            stacklevel=1,
        )

    def start(self, block: Sequence[int], start: Callable[[Any, Sequence[int]], None]) -> None:
        """`start` takes code, and words in place of the first of the parameter `block`."""
        if self.code is not None:
            return start(self.code, ())
        device, kernel = self._device, self._kernel
        geometry = Geometry.from_words(kernel, block[SCHEDULE_WORDS:])
        words = words_of(device.target, portable(kernel), geometry, 1)
        if self._own is None:
            return start(self._other, words)
        written = _written_bytes(kernel, geometry)
        bases = block[len(words) :]

        def fetch(number: int) -> torch.Tensor:
            copy = torch.empty(written[number], dtype=torch.uint8, device="cpu")
            device.stream.download(copy.data_ptr(), bases[number], len(copy))
            return copy

        def restore(copies: dict[int, torch.Tensor]) -> None:
            for number, copy in copies.items():
                device.stream.upload(bases[number], copy.data_ptr(), len(copy))

        with torch_internals.native():
            before = {number: fetch(number) for number in written}
            start(self._other, words)
            expected = {number: fetch(number) for number in written}
            restore(before)
            start(self._own, ())
            pairs = [_changed(before[n], expected[n], fetch(n), kernel.buffers[n]) for n in written]
            if all(_agree(*pair) for pair in pairs):
                self._tries += 1
                if self._tries == _MOST_TRIES or any(_varies(values) for values, _ in pairs):
                    self.code = self._own
                return
            restore(expected)
        self._drop("differs from the portable one")


def _written_bytes(kernel: Kernel, geometry: Geometry) -> dict[int, int]:
    """How far into each buffer a launch writes. The results of parts follow one another."""
    ends: dict[int, int] = {}
    for store in kernel.stores:
        steps = zip(geometry.sizes, geometry.strides[store.access], strict=True)
        span = 1 + sum((size - 1) * max(stride, 0) for size, stride in steps)
        buffer = kernel.accesses[store.access].buffer
        end = geometry.offsets[store.access] + span * geometry.parts
        ends[buffer] = max(ends.get(buffer, 0), end * ITEMSIZE[kernel.buffers[buffer]])
    return ends


def _changed(
    before: torch.Tensor, expected: torch.Tensor, actual: torch.Tensor, dtype: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of each result, the elements that either has changed."""
    kind = getattr(torch, TORCH_NAMES[dtype])
    count = len(before) // kind.itemsize
    step = count // _MOST_COMPARED | 1
    rows = [x.view(count, -1)[::step] for x in (before, expected, actual)]
    is_changed = ((rows[1] != rows[0]) | (rows[2] != rows[0])).any(1)
    expected, actual = (x[is_changed].view(kind).double() for x in rows[1:])
    return expected, actual


def _varies(values: torch.Tensor) -> bool:
    finite = values[values.isfinite()]
    return bool((finite != finite[:1]).any())


def _agree(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    typical = expected.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt().nan_to_num().item()
    is_near = torch.isclose(actual, expected, _TOLERANCE, _TOLERANCE * typical, equal_nan=True)
    return bool((~is_near).sum() <= _SHARE_OF_OUTLIERS * len(is_near))
