"""Runs an op's rule on symbolic operands, and writes what it gives to the results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagerbackend._core.dtypes import TORCH_NAMES
from eagerbackend._core.sizes import substitution
from eagerbackend._core.target import Target
from eagerbackend._frontend.binding.template import Template
from eagerbackend._frontend.schema import Schema
from eagerbackend._ir import trace
from eagerbackend._ir.complex_value import Complex
from eagerbackend._ir.recipe import Layout, Recipe
from eagerbackend._ir.value import Value
from eagerbackend._ops.complex_numbers import BY_PARTS, COMPLEX_BEATS_NATIVE, COMPLEX_RULES, MIXED
from eagerbackend._ops.rule import Call, require

DTYPES = {getattr(torch, name): short for short, name in TORCH_NAMES.items()}
_PARTS = {torch.complex64: "f32", torch.complex128: "f64"}

Result = Callable[[int, Sequence[int]], Any]  # the memory of the result at a position


def short_dtype(dtype: torch.dtype) -> str:
    """For a complex one, that of its parts."""
    short = DTYPES.get(dtype) or _PARTS.get(dtype, "")
    require(short, f"there is no kernel for {str(dtype).removeprefix('torch.')}")
    return short


def memory(operand: int, layout: Layout) -> Value | Complex:
    make = Complex.memory if layout.dtype.is_complex else trace.memory
    return make(operand, short_dtype(layout.dtype), layout.shape, layout.strides)


def lower_real(schema: Schema, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    assert schema.rule is not None
    values = schema.rule.lower(call, *args, **kwargs)
    for position, value in enumerate(values if isinstance(values, tuple) else [values]):
        dtype = call.dtypes[position]
        if dtype is not None and value is not (target := call.result(position, value.shape)):
            call.write(target, value.to(dtype))


def recipe_of(
    template: Template,
    call: Call,
    layouts: Sequence[Layout],
    mutated: Sequence[int],
    created: Sequence[int],
) -> Recipe:
    return Recipe(
        template.schema.name, call.steps, layouts, mutated, created, call.temporaries, call.sizes,
        template.run_natively, is_heavy=call.is_heavy, weights=call.weights, prepared=call.prepared,
        channels_last=sorted(call.channels_last),
    )  # fmt: skip


class Again:
    """A recipe's `lower`. `results` are the operand for each position."""

    def __init__(
        self,
        call: Call,
        template: Template,
        scalars: Sequence[Value],
        results: dict[int, int],
        *written: Sequence[int],
    ) -> None:
        # Without its `result`, which would keep the tensors that the op was tried on.
        self._call = functools.partial(
            Call, dtypes=call.dtypes, common=call.common, target=call.target, is_wide=False,
            has_complex_result=False,
        )  # fmt: skip
        self._shapes, self._template, self._scalars = call.shapes, template, scalars
        self._results, self._written = results, written

    def __call__(self, layouts: Sequence[Layout], inputs: Sequence[Any]) -> Recipe:
        template, actual = self._template, substitution(inputs)
        operands: list[Any] = [memory(*numbered) for numbered in enumerate(layouts)]
        results: Any = {position: memory(o, layouts[o]) for position, o in self._results.items()}
        shapes = [tuple(map(actual, shape)) for shape in self._shapes]
        call = self._call(shapes=shapes, result=lambda position, _: results[position])
        lower_real(template.schema, call, *template.for_rule(operands, inputs, self._scalars))
        return recipe_of(template, call, layouts, *self._written)


def lower_complex(schema: Schema, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if schema.base in BY_PARTS:
        return _lower_by_parts(schema, call, args, kwargs)
    value = COMPLEX_RULES[schema.base](call, *args, **kwargs)
    require(isinstance(value, Complex) == call.has_complex_result, MIXED)
    target: Any = call.result(0, value.shape)
    if value is target:
        return None
    if isinstance(value, Value):
        return call.write(target, value)
    parts = value.parts
    if schema.in_place or schema.outs:  # the second part may need what the first overwrites
        parts = [call.materialize(part.expand(target.shape)) for part in parts]
    for own, part in zip(target.parts, parts, strict=True):
        call.write(own, part)


def _lower_by_parts(
    schema: Schema, call: Call, args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    sources = args[0] if isinstance(args[0], list) else args[:1]
    is_complex = call.has_complex_result and all(isinstance(x, Complex) for x in sources)
    require(is_complex, MIXED)
    whole: Result = call.result
    for part in (0, 1):
        call.result = lambda position, shape, part=part: whole(position, shape).parts[part]  # type: ignore[misc]
        own = [x.parts[part] for x in sources]
        lower_real(schema, call, [own if sources is args[0] else own[0], *args[1:]], kwargs)


def beats_native(schema: Schema, target: Target, layouts: Sequence[Layout], args: Any) -> bool:
    """Whether a host takes this call of a rule that it otherwise leaves to torch."""
    assert schema.rule is not None
    dtypes = {layout.dtype for layout in layouts}
    judge = schema.rule.beats_native if dtypes <= DTYPES.keys() else None
    if dtypes and dtypes <= _PARTS.keys():
        judge = COMPLEX_BEATS_NATIVE.get(schema.base)
    return judge is not None and judge(target, *args)


def has_complex_rule(schema: Schema) -> bool:
    return schema.base in COMPLEX_RULES or schema.base in BY_PARTS
