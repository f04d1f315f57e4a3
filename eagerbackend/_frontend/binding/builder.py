"""Works out everything that recording a call needs, once for all calls that are like it."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from eagerbackend._core.caches import Variants
from eagerbackend._core.dtypes import FLOATS, INTEGERS, finite_range
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.sizes import Formula, Guards, hint, hints
from eagerbackend._devices.device import Device
from eagerbackend._frontend.binding import gpu_limits, lowering
from eagerbackend._frontend.binding.lowering import DTYPES, short_dtype
from eagerbackend._frontend.binding.signature import NUMBER_DTYPES
from eagerbackend._frontend.binding.stand_ins import StandIns
from eagerbackend._frontend.binding.template import Rejected, Template
from eagerbackend._frontend.schema import Args, Kwargs, Schema
from eagerbackend._ir import trace
from eagerbackend._ir.overlap import overlaps_itself
from eagerbackend._ir.recipe import Layout, LibraryCall, Recipe
from eagerbackend._ir.value import Value
from eagerbackend._ops.any_layout import takes_any_layout
from eagerbackend._ops.library_calls import WITH_OUT
from eagerbackend._ops.rule import Bound, Call, require
from eagerbackend._ops.shapes import Shapes

NO_COMPLEX_RULE = "there is no kernel for complex numbers"
NATIVE_IS_FAST = "torch's own CPU kernel is at least as fast"


class NeedsResize(Exception):
    """An ``out=`` tensor is empty, and has to take this layout first."""

    def __init__(self, operand: int, layout: Layout) -> None:
        self.operand, self.layout = operand, layout


class Refusal(NamedTuple):
    """The call runs natively, at once. With no reason, its results are empty."""

    reason: str | None


@dataclass(slots=True)
class Binding:
    """Its formula gives the sizes and then the strides of each new result, and then the bounds.

    `returned` gives the operand behind each result. Scalars outside `low` to `high` may be ones
    that torch rejects, so `check_scalars` asks it.
    """

    recipe: Recipe
    returned: list[int | None]
    data_check: Recipe | None
    bounds: Sequence[Bound]  # if they hold, that check will pass
    dtype: str  # that its scalars are converted to
    low: float
    high: float
    takes_infinity: bool
    template: Template
    stand_ins: StandIns
    pointwise: bool
    harmless: Variants[bool] = field(default_factory=Variants)  # operands that share a storage

    def check_scalars(self, scalars: Sequence[Any]) -> None:
        unusual = [x for x in scalars if not self.low <= x <= self.high]
        if not unusual or (self.takes_infinity and all(map(math.isinf, unusual))):
            return
        self.template.probe(self.stand_ins, scalars)
        # What torch does with an integer that does not fit differs from op to op.
        low, high = finite_range(
            "i64" if self.dtype in FLOATS or self.dtype == "bool" else self.dtype
        )
        fits = all(low <= x <= high for x in unusual if type(x) is int or self.dtype in INTEGERS)
        require(fits, "a scalar is outside the range of its dtype")


def bind(
    schema: Schema, args: Args, kwargs: Kwargs, scalars: Sequence[Any], device: Device
) -> tuple[Formula, Binding | Refusal]:
    """What to do with the call, and with any other that passes the formula's guards."""
    guards = Guards()
    template = Template(schema, args, kwargs, guards)
    try:
        _check_options(template)
        binding = _Builder(template, scalars, guards, device).build()
    except Rejected:
        raise  # it stands for no other call: another scalar value may be acceptable
    except NoKernel as why:
        return guards.formula([]), Refusal(str(why) or None)
    created = (binding.recipe.layouts[operand] for operand in binding.recipe.created)
    outputs = [n for x in created for n in (*x.shape, *x.strides)]
    for _, start, stop, ignored in binding.bounds:
        outputs += start, stop, start if ignored is None else ignored
    return guards.formula(outputs), binding


def _check_options(template: Template) -> None:
    given = template.given
    require(not any(type(value) is complex for value in given.values()), "a constant is complex")
    require(given.get("layout") in (None, torch.strided), "its result is not strided")
    require(getattr(given.get("device"), "type", "cpu") == "cpu", "it leaves for another device")
    require(not given.get("pin_memory"), "its result is pinned")


class _Builder:
    def __init__(
        self, template: Template, scalars: Sequence[Any], guards: Guards, device: Device
    ) -> None:
        self.template, self.schema, self.scalars = template, template.schema, scalars
        self.guards, self.device, self.target = guards, device, device.planning_target
        self.layouts = list(template.layouts)
        args, _ = template.fill(self.layouts, template.inputs, scalars)
        self.args = self.schema.with_defaults(args)
        self.is_library_call = self._is_left_to_torch()
        if not self.is_library_call:
            self.inputs = [lowering.memory(*numbered) for numbered in enumerate(self.layouts)]
        self._probe()
        first = len(self.layouts)
        made = (position for position, result in enumerate(self.probed) if result is not None)
        fresh = {position: first + i for i, position in enumerate(made)}
        self.operands = dict(enumerate(template.targets)) or fresh
        self.layouts += [] if template.targets else [Layout(None, (), ())] * len(fresh)
        self.created = range(first, len(self.layouts))

    def _is_left_to_torch(self) -> bool:
        rule, is_host = self.schema.rule, self.target.is_host
        if rule is not None and not (is_host and rule.native_on_host):
            return False
        require(is_host, "there is no rule for it")
        if rule and lowering.beats_native(self.schema, self.target, self.layouts, self.args):
            return False
        require(self.schema.is_library_call, NATIVE_IS_FAST)
        return True

    def _probe(self) -> None:
        rule, shape_rule = self.schema.rule, self.schema.shape_rule
        self.by_arithmetic = bool(
            (rule and rule.exact_probe) or (self.is_library_call and shape_rule)
        )
        shapes: Shapes = None
        if self.by_arithmetic:
            shapes = self._shapes_from_a_small_call() or self._shapes_from_the_same_call()
        else:
            self._try(self._stand_ins(kept=()))
        require(self._has_elements(), "")
        self.shapes: list[tuple[int, ...]] = []
        for position, result in enumerate(self.probed):
            if result is None or not (shapes or self.is_library_call):
                self.shapes.append(())
            else:
                shape = shapes[position] if shapes else self.stand_ins.real_shape(result)
                self.shapes.append(tuple(shape))

    def _stand_ins(self, kept: Iterable[int]) -> StandIns:
        rule = self.schema.rule
        indexes = not rule or rule.has_indices or rule.native_on_host
        return StandIns(self.layouts, self.template.size_arguments(), kept=kept, indexes=indexes)

    def _try(self, stand_ins: StandIns) -> None:
        self.stand_ins = stand_ins
        self.probed, self.common = self.template.probe(stand_ins, self.scalars)

    def _has_elements(self) -> bool:
        return any(result is not None and result.numel() for result in self.probed)

    def _shapes_by_rule(self, layouts: Sequence[Layout], inputs: Sequence[Any]) -> Shapes:
        if self.schema.shape_rule is None or not self._has_elements():
            return None
        return self.template.shapes_by_rule(self.probed, layouts, inputs, self.scalars)

    def _shapes_from_a_small_call(self) -> Shapes:
        """Any call that a shape rule covers stands for the others, so a small one will do."""
        template, shape_rule = self.template, self.schema.shape_rule
        if shape_rule is None:
            return None
        try:
            kept = [*shape_rule.kept(*self.args)]
        except IndexError:  # torch is going to reject it
            return None
        if (stand_ins := self._stand_ins(kept)).are_exact:
            return None
        try:
            self._try(stand_ins)
        except Rejected:
            return None
        small = self._shapes_by_rule(stand_ins.layouts, template.inputs_for(stand_ins))
        real = small and self._shapes_by_rule(self.layouts, template.inputs)
        if not (small and real):
            return None
        for result, *shapes in zip(self.probed, small, real, strict=False):
            # A dimension of size 1 shows no order.
            flat, real_flat = ([min(n, 2) for n in hints(shape)] for shape in shapes)
            if result is not None and (result.shape != tuple(shapes[0]) or flat != real_flat):
                return None
        return real

    def _shapes_from_the_same_call(self) -> Shapes:
        self._try(self._stand_ins(kept=self.template.inputs))
        if shapes := self._shapes_by_rule(self.layouts, self.template.inputs):
            return shapes
        [*map(int, self.template.inputs)]  # the call stands only for itself
        return [() if result is None else result.shape for result in self.probed]

    def _place(self, position: int, shape: Sequence[int]) -> int:
        """Give a result its layout, and return its operand."""
        operand, probed, shape = self.operands[position], self.probed[position], tuple(shape)

        def layout() -> Layout:
            if self.by_arithmetic:
                fits = hints(shape) == hints(self.shapes[position])
            else:
                fits = self.stand_ins.fits(shape, probed)
            require(fits, "its result has an unusual layout")
            return Layout(probed.dtype, shape, self.stand_ins.strides_for(shape, probed))

        if not self.template.targets:
            self.layouts[operand] = layout()
            return operand
        target = self.layouts[operand]
        assert self.schema.rule is not None
        exact = target.dtype == probed.dtype
        require(exact or self.schema.rule.pointwise, "the dtype of out changes the computation")
        if target.shape != shape:
            require(0 in target.shape and self.schema.outs, "out is resized")
            raise NeedsResize(operand, layout().with_sizes(hint))
        return operand

    def build(self) -> Binding:
        template, rule = self.template, self.schema.rule
        call = None if self.is_library_call else self._lowered(is_wide=False)
        recipe = self._recipe(call) if call else self._library_recipe()
        if gpu_limits.is_too_narrow(self.device, recipe):
            recipe = self._recipe(call := self._lowered(is_wide=True))
        data_check = self._data_check(call) if call else None
        if self.target.is_gpu:
            for one in filter(None, (recipe, data_check)):
                gpu_limits.check_recipe(self.device, one)
        dtypes = (DTYPES.get(result.dtype) for result in self.probed if result is not None)
        dtype = next((d for d in dtypes if d not in (None, "bool")), None)
        dtype = dtype or DTYPES.get(self.common, "f32")
        low, high = finite_range(dtype)
        if call and call.scalars_must_be_positive:
            low = math.ulp(0.0) if dtype in FLOATS else 1
        if call and call.takes_any_scalars:
            low, high = -math.inf, math.inf
        returned = [self.operands.get(position) for position in range(len(self.probed))]
        bounds = call.bounds if call and len(call.bounds) == len(call.forbidden) else ()
        return Binding(
            recipe, returned, data_check, bounds, dtype, low, high, dtype in FLOATS and low < 0,
            template, self.stand_ins, bool(rule and rule.pointwise),
        )  # fmt: skip

    def _library_recipe(self) -> Recipe:
        template, schema = self.template, self.schema
        require(not template.has_complex_scalar, NO_COMPLEX_RULE)
        for position in self.operands:
            self._place(position, self.shapes[position])
        sizes = [n for layout in self.layouts for n in (*layout.shape, *layout.strides)]
        arguments = [template.given.get(a.name, a.default_value) for a in schema.arguments]
        name, overload = schema.full_name
        if has_out := schema.base in WITH_OUT and not overload:
            overload = "out"
        formula = self.guards.formula(sizes, guarded=False)
        return Recipe(
            schema.name, (), self.layouts, (), self.created, {}, (), template.run_natively,
            LibraryCall(name, overload, has_out, arguments, list(self.operands), formula),
        )  # fmt: skip

    def _lowered(self, *, is_wide: bool) -> Call:
        schema = self.schema

        @functools.cache
        def result(position: int, shape: tuple[int, ...]) -> Any:
            operand = self._place(position, shape)
            return lowering.memory(operand, self.layouts[operand])

        results = [one for one in self.probed if one is not None]
        call = Call(
            [None if one is None else short_dtype(one.dtype) for one in self.probed],
            self.shapes,
            short_dtype(self.common),
            lambda position, shape: result(position, tuple(shape)),
            self.target,
            is_wide=is_wide,
            has_complex_result=any(one.is_complex() for one in results),
        )
        if is_complex := self._is_complex(call):
            require(lowering.has_complex_rule(schema), NO_COMPLEX_RULE)
            is_cast = any(self.layouts[i].dtype != results[0].dtype for i in self.template.targets)
            require(not is_cast, "its complex result is cast")
        lower = lowering.lower_complex if is_complex else lowering.lower_real
        arguments = self.template.for_rule(self.inputs, self.template.inputs, self._symbols())
        lower(schema, call, *arguments)
        return call

    def _symbols(self) -> list[Value]:
        return [trace.argument(i, NUMBER_DTYPES[type(x)]) for i, x in enumerate(self.scalars)]

    def _is_complex(self, call: Call) -> bool:
        has_operand = any(x.dtype.is_complex for x in self.layouts[: len(self.inputs)])
        return has_operand or self.template.has_complex_scalar or call.has_complex_result

    def _recipe(self, call: Call) -> Recipe:
        written = {write.operand for step in call.steps for write in step.writes}
        mutated = sorted(written & set(range(len(self.inputs))))
        for operand in mutated:
            require(not overlaps_itself(self.layouts[operand]), "its target overlaps itself")
        recipe = lowering.recipe_of(self.template, call, self.layouts, mutated, self.created)
        assert self.schema.rule is not None
        is_free = takes_any_layout(self.schema.base, self.schema.rule)
        if is_free and self.target.is_host and not self._is_complex(call):
            fixed = self.template, self._symbols(), self.operands, mutated, self.created
            recipe.lower = lowering.Again(call, *fixed)
        return recipe

    def _data_check(self, call: Call) -> Recipe | None:
        """A recipe on the same inputs whose one result is nonzero if the op must raise."""
        checks = [c for c in call.forbidden if _reads_memory(c) and 0 not in c.shape]
        if not checks:
            return None
        check = trace.Trace(self.target)
        flags = (check.reduce("max", c.to("i32"), range(c.rank)).permute() for c in checks)
        count, template = len(self.inputs), self.template
        check.write(trace.memory(count, "i32", (), ()), functools.reduce(operator.or_, flags))
        layouts = [*self.layouts[:count], Layout(torch.int32, (), ())]

        def without_a_kernel(tensors: Sequence[Any], *numbers: Any) -> list[torch.Tensor]:
            raised = torch.zeros((), dtype=torch.int32, device="cpu")
            try:
                template.run_natively([tensor.clone() for tensor in tensors[:count]], *numbers)
            except (RuntimeError, IndexError):
                raised += 1
            return [raised]

        recipe = Recipe(
            self.schema.name, check.steps, layouts, (), [count], check.temporaries, call.sizes,
            without_a_kernel, is_aten_call=False,
        )  # fmt: skip
        recipe.read = frozenset(range(count))  # without a kernel, it does
        return recipe


def _reads_memory(value: Value) -> bool:
    return value.op == "load" or any(map(_reads_memory, value.args))
