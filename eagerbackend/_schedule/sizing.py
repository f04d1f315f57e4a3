"""Plans a cluster for a target, and puts all that depends on its sizes in one row of integers."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from eagerbackend._core.kernel import SCHEDULE_WORDS, Geometry, Kernel
from eagerbackend._core.sizes import larger
from eagerbackend._core.target import Target
from eagerbackend._ir.recipe import Op
from eagerbackend._schedule import gpu_tiling, gpu_variants, tiling
from eagerbackend._schedule.interleaving import with_channels
from eagerbackend._schedule.layouts import Image
from eagerbackend._schedule.plan import make_plan


class Launch(NamedTuple):
    """`words` is a range of the outputs. `operands` number the cluster's cells and then the scratch
    buffers. `scalars` number the ops' scalars, the plan's constants and the outputs."""

    kernel: Kernel
    label: str
    words: tuple[int, int]
    operands: tuple[int, ...]
    scalars: tuple[int, ...]

    def sizes(self, outputs: list[int]) -> list[int]:
        return outputs[self.words[0] + SCHEDULE_WORDS + 1 :][: len(self.kernel.reduced)]


class Prepared(NamedTuple):
    """A weight's packed copy, which these `launches` make of the cell `source`. It is known by the
    `digest` of their kernels, and by their sizes. One that `is_optional` is made only to be kept,
    and has the address 0 until then."""

    source: int
    launches: Sequence[int]
    digest: int
    is_optional: bool


@dataclass(eq=False, slots=True)
class SizedPlan:
    """Its formula takes the number of threads and each op's inputs. The first of its outputs are
    the bytes of each scratch buffer, and then of each that is `prepared`."""

    launches: list[Launch]
    constants: list[float]
    stored_cells: Sequence[int]
    scratch_count: int
    prepared: Sequence[Prepared]
    launchers: list[Any] | None = None  # what starts each launch, once the kernels are loaded
    native_seconds: float = 0.0  # that its ops have taken without them


def sized_plan(
    target: Target,
    ops: Sequence[Op],
    wanted: Sequence[bool],
    images: dict[int, Image],
    threads: int,
) -> tuple[SizedPlan, list[Any]]:
    """With its outputs. The sizes may be traced."""
    plan = make_plan(ops, wanted, images, target)
    constants = [number for number in plan.numbers if type(number) is float]
    outputs = list(plan.scratch)
    given = sum(len(op.scalars) for op in ops)
    sources, next_constant = list(range(given)), itertools.count(given)
    for number in plan.numbers:
        if type(number) is float:
            sources.append(next(next_constant))
        else:
            sources.append(given + len(constants) + len(outputs))
            outputs.append(number)
    launches = []
    for kernel, geometry, operands, scalars, label in plan.launches:
        if target.is_host:
            kernel = with_channels(kernel, geometry)
        else:
            kernel = gpu_variants.variant_of(kernel, geometry, target)
        start = len(outputs)
        outputs += words_of(target, kernel, geometry, threads)
        own = tuple(sources[scalar] for scalar in scalars)
        launches.append(Launch(kernel, label, (start, len(outputs)), operands, own))
    prepared = [
        Prepared(source, own, _digest([launches[number].kernel for number in own]), is_optional)
        for source, own, is_optional in plan.prepared
    ]
    scratch_count = len(plan.scratch) - len(prepared)
    return SizedPlan(launches, constants, plan.stored_cells, scratch_count, prepared), outputs


def _digest(kernels: list[Kernel]) -> int:
    return int.from_bytes(hashlib.sha256(repr(kernels).encode()).digest()[:7])


def words_of(target: Target, kernel: Kernel, geometry: Geometry, threads: int) -> list[int]:
    """A launch's parameter block, up to its bases. A GPU's schedule is the first workgroup and the
    end of them, the threads of a row, how many workgroups one launch may have, and their work."""
    if target.is_gpu:
        groups, per_row, work = gpu_tiling.workgroups(kernel, geometry)
        schedule = [0, groups, per_row, larger(target.most_work // work, 1), work]
    else:
        schedule = tiling.schedule(kernel, geometry, threads)
    return [*schedule, *[0] * (SCHEDULE_WORDS - len(schedule)), *geometry.words(kernel)]
