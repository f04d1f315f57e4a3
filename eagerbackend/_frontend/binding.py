"""Works out, once for each signature of an op, everything that recording a call needs."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from eagerbackend._core.dtypes import FLOATS, INTEGERS, TORCH_NAMES, finite_range
from eagerbackend._core.errors import NoKernel
from eagerbackend._devices.device import Device
from eagerbackend._frontend import gpu_limits
from eagerbackend._frontend.overlap import overlaps_itself
from eagerbackend._frontend.schema import Args, Kwargs, Schema
from eagerbackend._frontend.template import NUMBER_DTYPES, Template
from eagerbackend._ir import trace
from eagerbackend._ir.pending import Layout, Recipe
from eagerbackend._ir.value import Value
from eagerbackend._ops.rule import Call, require
from eagerbackend._runtime.transfer import nbytes_of

DTYPES = {getattr(torch, name): short for short, name in TORCH_NAMES.items()}


class NothingToCompute(NoKernel):
    """Every result is empty, so the op is no more than an allocation."""


class NeedsResize(NoKernel):
    """An ``out=`` tensor is empty, and has to take this layout first."""

    def __init__(self, operand: int, layout: Layout) -> None:
        self.operand, self.layout = operand, layout


@dataclass(slots=True)
class Binding:
    """`returned` gives the operand behind each result. Scalars outside `low` to `high` may be ones
    that torch rejects, so `check_scalars` asks it."""

    recipe: Recipe
    results: list[tuple[Any, ...]]
    returned: list[int | None]
    guard: Recipe | None
    dtype: str  # that its scalars are converted to
    low: float
    high: float
    template: Template
    pointwise: bool
    extents: list[int]  # the bytes that each input spans
    is_simple: bool  # it neither writes to an operand nor can fail on its data

    @property
    def takes_infinity(self) -> bool:
        return self.dtype in FLOATS and self.low < 0

    def check_scalars(self, scalars: Sequence[Any]) -> None:
        """For a call with a scalar outside `low` to `high`."""
        unusual = [x for x in scalars if not self.low <= x <= self.high]
        if self.takes_infinity and all(map(math.isinf, unusual)):
            return
        self.template.probe(scalars)
        # What torch does with an integer that does not fit differs from op to op.
        low, high = finite_range(
            "i64" if self.dtype in FLOATS or self.dtype == "bool" else self.dtype
        )
        fits = all(low <= x <= high for x in unusual if type(x) is int or self.dtype in INTEGERS)
        require(fits, "a scalar is outside the range of its dtype")


def _short_dtype(dtype: torch.dtype) -> str:
    require(dtype in DTYPES, f"there is no kernel for {str(dtype).removeprefix('torch.')}")
    return DTYPES[dtype]


def bind(schema: Schema, args: Args, kwargs: Kwargs, scalars: list[Any], device: Device) -> Binding:
    template = Template(schema, args, kwargs)
    _check_options(template)
    binding = _Builder(template, scalars, not device._is_host).build(scalars)
    if not device._is_host:
        for recipe in filter(None, (binding.recipe, binding.guard)):
            gpu_limits.check_recipe(device, recipe)
    return binding


def _check_options(template: Template) -> None:
    given = template.given
    require(not any(type(value) is complex for value in given.values()), "a scalar is complex")
    require(given.get("layout") in (None, torch.strided), "its result is not strided")
    require(getattr(given.get("device"), "type", "cpu") == "cpu", "it leaves for another device")
    require(not given.get("pin_memory"), "its result is pinned")


class _Builder:
    def __init__(self, template: Template, scalars: list[Any], on_gpu: bool) -> None:
        self.template, self.schema = template, template.schema
        self.layouts = list(template.layouts)
        self.inputs = [self._memory(operand) for operand in range(len(self.layouts))]
        self.probed, common = template.probe(scalars)
        if not any(result is not None and result.numel() for result in self.probed):
            raise NothingToCompute
        dtypes = [None if result is None else _short_dtype(result.dtype) for result in self.probed]
        shapes = [() if result is None else tuple(result.shape) for result in self.probed]
        self.call = Call(dtypes, shapes, _short_dtype(common), self.result, on_gpu=on_gpu)
        self.outputs: dict[int, Value] = {}
        made = (position for position, dtype in enumerate(dtypes) if dtype)
        fresh = {position: len(self.inputs) + i for i, position in enumerate(made)}
        self.operands = dict(enumerate(template.targets)) or fresh
        self.layouts += [] if template.targets else [Layout(None, (), ())] * len(fresh)

    def _memory(self, operand: int) -> Value:
        dtype, shape, strides = self.layouts[operand]
        return trace.memory(operand, _short_dtype(dtype), shape, strides)

    def result(self, position: int, shape: Sequence[int]) -> Value:
        if position not in self.outputs:
            operand, probed, shape = self.operands[position], self.probed[position], tuple(shape)
            layout = Layout(probed.dtype, shape, self.template.stand_ins.strides_for(shape, probed))
            if self.template.targets:
                self._check_target(operand, layout)
            else:
                self.layouts[operand] = layout
            self.outputs[position] = self._memory(operand)
        return self.outputs[position]

    def _check_target(self, operand: int, wanted: Layout) -> None:
        target = self.layouts[operand]
        assert self.schema.rule is not None
        exact = target.dtype == wanted.dtype
        require(exact or self.schema.rule.pointwise, "the dtype of `out` changes the computation")
        if target.shape != wanted.shape:
            require(0 in target.shape and self.schema.outs, "out is resized")
            raise NeedsResize(operand, wanted)

    def build(self, scalars: list[Any]) -> Binding:
        call, template, schema = self.call, self.template, self.schema
        assert schema.rule is not None
        symbols = [trace.argument(i, NUMBER_DTYPES[type(x)]) for i, x in enumerate(scalars)]
        args, kwargs = template.fill(self.inputs, symbols)
        kwargs = {name: value for name, value in kwargs.items() if name not in schema.outs}
        values = schema.rule.lower(call, *schema.with_defaults(args), **kwargs)
        for position, value in enumerate(values if isinstance(values, tuple) else [values]):
            dtype = call.dtypes[position]
            if dtype is not None and value is not (target := self.result(position, value.shape)):
                call.write(target, value.to(dtype))

        written = {write.walk.operand for step in call.steps for write in step.writes}
        mutated = sorted(written & set(range(len(self.inputs))))
        for operand in mutated:
            require(not overlaps_itself(self.layouts[operand]), "its target overlaps itself")
        created = {
            operand: nbytes_of(layout)
            for operand, layout in enumerate(self.layouts)
            if operand >= len(self.inputs)
        }
        recipe = Recipe(
            schema.name, call.steps, self.layouts, mutated, created, call.temporaries, call.sizes,
            template.run_natively,
        )  # fmt: skip
        results = [(*self.layouts[operand], nbytes) for operand, nbytes in created.items()]
        returned = [self.operands.get(position) for position in range(len(call.dtypes))]
        guard, scalar_type = self._guard(), self._scalar_type()
        simple = guard is None and not mutated
        pointwise, extents = schema.rule.pointwise, [*map(nbytes_of, template.layouts)]
        return Binding(
            recipe, results, returned, guard, *scalar_type, template, pointwise, extents, simple
        )

    def _scalar_type(self) -> tuple[str, float, float]:
        call = self.call
        dtype = next((d for d in call.dtypes if d not in (None, "bool")), None) or call.common
        low, high = finite_range(dtype)
        if call.scalars_must_be_positive:
            low = math.ulp(0.0) if dtype in FLOATS else 1
        return dtype, low, high

    def _guard(self) -> Recipe | None:
        """A recipe on the same inputs whose one result is nonzero if the op must raise."""
        checks = [c for c in self.call.forbidden if _reads_memory(c) and 0 not in c.shape]
        if not checks:
            return None
        guard = trace.Trace(on_gpu=self.call.on_gpu)
        flags = (guard.reduce("max", c.to("i32"), range(c.rank)).permute() for c in checks)
        count = len(self.inputs)
        guard.write(trace.memory(count, "i32", (), ()), functools.reduce(operator.or_, flags))
        layouts = [*self.layouts[:count], Layout(torch.int32, (), ())]

        template = self.template

        def without_a_kernel(tensors: list[Any], scalars: Sequence[Any]) -> list[torch.Tensor]:
            raised = torch.zeros((), dtype=torch.int32, device="cpu")
            try:
                template.run_natively([tensor.clone() for tensor in tensors[:count]], scalars)
            except (RuntimeError, IndexError):
                raised += 1
            return [raised]

        return Recipe(
            self.schema.name, guard.steps, layouts, (), {count: 4}, guard.temporaries,
            self.call.sizes, without_a_kernel, is_aten_call=False,
        )  # fmt: skip


def _reads_memory(value: Value) -> bool:
    return value.op == "load" or any(map(_reads_memory, value.args))
