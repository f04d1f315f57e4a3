"""Works out, once for each signature of an op, everything that recording a call needs."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.dtypes import FLOATS, TORCH_NAMES, finite_range
from eagerbackend._core.errors import NoKernel
from eagerbackend._dispatch import gpu_limits
from eagerbackend._dispatch.overlap import overlaps_itself
from eagerbackend._dispatch.schema import Args, Kwargs, Schema, tensors_in
from eagerbackend._dispatch.stand_ins import StandIns
from eagerbackend._engine.transfer import nbytes_of
from eagerbackend._graph import trace
from eagerbackend._graph.pending import Layout, Recipe
from eagerbackend._graph.value import Value
from eagerbackend._ops.rule import Call, require
from eagerbackend._runtime.device import Device

DTYPES = {getattr(torch, name): short for short, name in TORCH_NAMES.items()}
NUMBER_DTYPES = {bool: "bool", int: "i64", float: "f64"}
_SHAPE_ARGUMENTS = ("size", "normalized_shape")


class Rejected(NoKernel):
    """Native torch raised for the stand-ins. The real call runs natively, to raise in its words."""


class NothingToCompute(NoKernel):
    """Every result is empty, so the op is no more than an allocation."""


class NeedsResize(NoKernel):
    """An ``out=`` tensor is empty, and has to take this layout first."""

    def __init__(self, operand: int, layout: Layout) -> None:
        self.operand, self.layout = operand, layout


class _TensorSlot(NamedTuple):
    position: int


class _ScalarSlot(NamedTuple):
    position: int


class Template:
    """A call with its tensors and run-time scalars taken out, in the order that `record` sees."""

    def __init__(self, schema: Schema, args: Args, kwargs: Kwargs) -> None:
        self.schema = schema
        self.layouts: list[Layout] = []
        self._scalar_count = 0
        self.given = {name: self._slotted(name, x) for name, x in schema.named(args, kwargs)}
        self._positional = len(args)
        self.targets: list[int] = [0] if schema.in_place else []
        self.targets += [self.given[name].position for name in schema.outs]

    def _slotted(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self.layouts.append(Layout(value.dtype, tuple(value.shape), value.stride()))
            return _TensorSlot(len(self.layouts) - 1)
        if isinstance(value, list | tuple):
            return [self._slotted("", item) for item in value]
        constants = self.schema.scalars.get(name)
        if type(value) in NUMBER_DTYPES and constants is not None and value not in constants:
            self._scalar_count += 1
            return _ScalarSlot(self._scalar_count - 1)
        return value

    def fill(self, tensors: Sequence[Any], scalars: Sequence[Any], **more: Any) -> tuple[Any, Any]:
        def filled(value: Any) -> Any:
            if isinstance(value, _TensorSlot | _ScalarSlot):
                return (tensors if isinstance(value, _TensorSlot) else scalars)[value.position]
            return [filled(item) for item in value] if isinstance(value, list) else value

        items = [(name, filled(value)) for name, value in (self.given | more).items()]
        return tuple(value for _, value in items[: self._positional]), dict(
            items[self._positional :]
        )

    def run_natively(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> list[torch.Tensor]:
        """Run the op on plain tensors, and return the results that it allocates."""
        args, kwargs = self.fill(tensors, scalars)
        results = self.schema.call(*args, **kwargs)
        return [] if self.targets else tensors_in(results)

    @functools.cached_property
    def stand_ins(self) -> StandIns:
        assert self.schema.rule is not None
        shapes = [self.given[name] for name in _SHAPE_ARGUMENTS if name in self.given]
        return StandIns(self.layouts, shapes, self.schema.rule)

    def probe(self, scalars: Sequence[Any]) -> tuple[list[Any], torch.dtype]:
        """The results of the op's functional form on stand-ins, and the operands' common dtype."""
        schema, stand_ins = self.schema, self.stand_ins
        shapes = {n: stand_ins.shape(self.given[n]) for n in _SHAPE_ARGUMENTS if n in self.given}
        with torch_internals.native():
            args, kwargs = self.fill([stand_ins.tensor(x) for x in self.layouts], scalars, **shapes)
            try:
                if self.targets:
                    results = self._probe_with_targets(args, kwargs)
                else:
                    results = schema.call(*args, **kwargs)
            except Exception as error:
                raise Rejected(f"native torch rejects a call like it ({error})") from None
            operands: Any = [
                x for x in args[:2] if isinstance(x, torch.Tensor | bool | int | float)
            ]
            common = torch.result_type(*(operands * 2)[:2]) if operands else torch.float64
        return list(results) if isinstance(results, tuple) else [results], common

    def _probe_with_targets(self, args: Args, kwargs: Kwargs) -> Any:
        schema = self.schema
        results = args[0]
        if not (schema.in_place and schema.base in ("copy", "fill", "zero")):
            inputs = {name: value for name, value in kwargs.items() if name not in schema.outs}
            results = getattr(torch.ops.aten, schema.base)(*args, **inputs)
        for name, result in zip(schema.outs, tensors_in(results), strict=False):
            require(
                kwargs[name].shape == result.shape or not kwargs[name].numel(), "out is resized"
            )
        schema.call(*args, **kwargs)
        return results


@dataclass(slots=True)
class Binding:
    """`returned` gives the operand behind each result. Scalars outside `low` to `high` may be ones
    that torch rejects, so `check_scalars` asks it."""

    recipe: Recipe
    results: list[tuple[Any, ...]]
    returned: list[int | None]
    guard: Recipe | None
    low: float
    high: float
    template: Template
    pointwise: bool
    extents: list[int]  # the bytes that each input spans
    is_simple: bool  # it neither writes to an operand nor can fail on its data

    def check_scalars(self, scalars: Sequence[Any]) -> None:
        for scalar in scalars:
            if not self.low <= scalar <= self.high and not (
                math.isinf(scalar) and self.low < -(2.0**15) and isinstance(self.high, float)
            ):
                require(type(scalar) is not int or -(2**63) <= scalar < 2**63, "a huge integer")
                self.template.probe(scalars)
                return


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
            require(exact or target.dtype != torch.bool, "out is resized")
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
        guard, (low, high) = self._guard(), self._scalar_range()
        simple = guard is None and not mutated
        pointwise, extents = schema.rule.pointwise, [*map(nbytes_of, template.layouts)]
        return Binding(
            recipe, results, returned, guard, low, high, template, pointwise, extents, simple
        )

    def _scalar_range(self) -> tuple[float, float]:
        call = self.call
        dtype = next((d for d in call.dtypes if d not in (None, "bool")), None) or call.common
        low, high = finite_range(dtype)
        if call.scalars_must_be_positive:
            low = math.ulp(0.0) if dtype in FLOATS else 1
        return low, high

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
