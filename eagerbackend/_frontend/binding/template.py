"""An aten call that can be made again on other operands: on stand-ins, or for real."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.sizes import Guards, hint
from eagerbackend._frontend import placement
from eagerbackend._frontend.binding.signature import NUMBER_DTYPES
from eagerbackend._frontend.binding.stand_ins import StandIns
from eagerbackend._frontend.schema import Args, Kwargs, Schema, tensors_in
from eagerbackend._ir.complex_value import Complex
from eagerbackend._ir.recipe import Layout
from eagerbackend._ir.value import Value
from eagerbackend._ops.indexing import MASK_INDEX
from eagerbackend._ops.shapes import Shapes


class Rejected(NoKernel):
    """Native torch raised for the stand-ins. The real call runs natively, to raise in its words."""


class Slot(NamedTuple):
    """Stands for one of a call's tensors, inputs or scalars: `source` is 0, 1 or 2."""

    source: int
    position: int


class _ComplexScalar(NamedTuple):
    """Its parts are two of the call's scalars, from `position` on."""

    position: int


_TENSOR, _INPUT, _SCALAR = range(3)
# In place, these have no functional twin.
_OWN_ARGUMENTS = """copy fill zero polygamma random_bits random_uniform random_normal
    random_integers random_bernoulli""".split()


def _is_input(value: Any) -> bool:
    return isinstance(value, Slot) and value.source == _INPUT


def _filled(value: Any, sources: Sequence[Sequence[Any]]) -> Any:
    if isinstance(value, Slot):
        return sources[value.source][value.position]
    if isinstance(value, _ComplexScalar):
        real, imag = sources[_SCALAR][value.position :][:2]
        return Complex(real, imag) if isinstance(real, Value) else complex(real, imag)
    return [_filled(item, sources) for item in value] if isinstance(value, list) else value


class Template:
    """A call with its tensors, sizes and run-time scalars taken out, in the order of `describe`.

    `layouts` and `inputs` are traced by `guards`.
    """

    def __init__(self, schema: Schema, args: Args, kwargs: Kwargs, guards: Guards) -> None:
        self.schema, self._guards = schema, guards
        self.layouts: list[Layout] = []
        self.inputs: list[Any] = []
        self.scalar_arguments: list[int] = []  # their positions in the schema
        self.given = {name: self._slotted(name, x) for name, x in schema.named(args, kwargs)}
        self._positional = len(args)
        self._defined: list[bool] = []  # which results the probe gave
        self.targets: list[int] = [0] if schema.in_place else []
        self.targets += [self.given[name].position for name in schema.outs]

    def _slotted(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shape, strides = (tuple(map(self._input, x)) for x in (value.shape, value.stride()))
            self.layouts.append(Layout(value.dtype, shape, strides))
            return Slot(_TENSOR, len(self.layouts) - 1)
        if isinstance(value, list | tuple):
            return [self._slotted(name if name in self.schema.sizes else "", x) for x in value]
        if type(value) is int and name in self.schema.sizes:
            self._input(value)
            return Slot(_INPUT, len(self.inputs) - 1)
        if type(value) in NUMBER_DTYPES and self.schema.is_scalar(name, value):
            self.scalar_arguments.append(self.schema.names.index(name))
            return Slot(_SCALAR, len(self.scalar_arguments) - 1)
        if type(value) is complex and name in self.schema.scalars:
            self.scalar_arguments += [self.schema.names.index(name)] * 2
            return _ComplexScalar(len(self.scalar_arguments) - 2)
        return torch_internals.CPU if placement.is_name(value) else value

    @property
    def has_complex_scalar(self) -> bool:
        return any(isinstance(value, _ComplexScalar) for value in self.given.values())

    def _input(self, value: int) -> Any:
        self.inputs.append(self._guards.input(value))
        return self.inputs[-1]

    def fill(self, *sources: Sequence[Any]) -> tuple[Any, Any]:
        """The arguments, for some tensors, inputs and scalars."""
        items = [(name, _filled(value, sources)) for name, value in self.given.items()]
        args = tuple(value for _, value in items[: self._positional])
        return args, dict(items[self._positional :])

    def for_rule(self, *sources: Sequence[Any]) -> tuple[Any, Any]:
        """As `fill`, with the defaults and without ``out=``."""
        args, kwargs = self.fill(*sources)
        given = {name: value for name, value in kwargs.items() if name not in self.schema.outs}
        return self.schema.with_defaults(args), given

    def run_natively(self, *sources: Sequence[Any]) -> list[torch.Tensor]:
        """Run the op on plain tensors, and return the results that it allocates."""
        args, kwargs = self.fill(*sources)
        results = self.schema.call(*args, **kwargs)
        returned = results if isinstance(results, tuple) else [results]
        return [] if self.targets else list(itertools.compress(returned, self._defined))

    def size_arguments(self) -> list[list[Any]]:
        """Each as a shape."""
        given = (value for name, value in self.given.items() if name in self.schema.sizes)
        lists = (value if isinstance(value, list) else [value] for value in given)
        return [[self.inputs[x.position] for x in one if _is_input(x)] for one in lists]

    def shapes_by_rule(
        self, probed: Sequence[Any], layouts: Sequence[Layout], inputs: Sequence[Any], scalars: Any
    ) -> Shapes:
        """Those of the results, for operands of these layouts."""
        assert self.schema.shape_rule is not None
        args, kwargs = self.for_rule(layouts, inputs, scalars)
        return self.schema.shape_rule.formula(probed, *args, **kwargs)

    def inputs_for(self, stand_ins: StandIns) -> list[int]:
        return [stand_ins.size(hint(size)) for size in self.inputs]

    def probe(self, stand_ins: StandIns, scalars: Sequence[Any]) -> tuple[list[Any], torch.dtype]:
        """The results of the op's functional form on stand-ins, and the operands' common dtype."""
        with torch_internals.native():
            args, kwargs = self.fill(stand_ins.tensors(), self.inputs_for(stand_ins), scalars)
            try:
                if self.targets:
                    results = self._probe_with_targets(args, kwargs)
                else:
                    results = self.schema.call(*args, **kwargs)
            except Rejected:
                raise
            except Exception as error:
                # An invalid call raises when it runs, so only a valid one ever shows this reason.
                reason = f"it could not be tried on stand-in operands ({error})"
                raise Rejected(MASK_INDEX if self._has_mask_index() else reason) from None
            operands: Any = [
                x for x in args[:2] if isinstance(x, torch.Tensor | bool | int | float | complex)
            ]
            common = torch.result_type(*(operands * 2)[:2]) if operands else torch.float64
        returned = list(results) if isinstance(results, tuple) else [results]
        self._defined = [result is not None for result in returned]
        return returned, common

    def _has_mask_index(self) -> bool:
        """Then the shapes that fit depend on values, which stand-ins do not have."""
        indices = self.given.get("indices")
        slots = filter(None, indices) if isinstance(indices, list) else ()
        return any(self.layouts[x.position].dtype in (torch.bool, torch.uint8) for x in slots)

    def _probe_with_targets(self, args: Args, kwargs: Kwargs) -> Any:
        schema = self.schema
        results = args[0]
        if not (schema.in_place and schema.base in _OWN_ARGUMENTS):
            inputs = {name: value for name, value in kwargs.items() if name not in schema.outs}
            results = getattr(torch.ops.aten, schema.base)(*args, **inputs)
        for name, result in zip(schema.outs, tensors_in(results), strict=False):
            if kwargs[name].shape != result.shape and kwargs[name].numel():
                raise Rejected("out is resized")
        schema.call(*args, **kwargs)
        return results
