"""An aten call that can be made again on other operands: on stand-ins, or for real."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.errors import NoKernel
from eagerbackend._frontend.schema import Args, Kwargs, Schema, tensors_in
from eagerbackend._frontend.stand_ins import StandIns
from eagerbackend._ir.pending import Layout
from eagerbackend._ops.rule import require

NUMBER_DTYPES = {bool: "bool", int: "i64", float: "f64"}
_SHAPE_ARGUMENTS = ("size", "normalized_shape")


class Rejected(NoKernel):
    """Native torch raised for the stand-ins. The real call runs natively, to raise in its words."""


class _TensorSlot(NamedTuple):
    position: int


class _ScalarSlot(NamedTuple):
    position: int


class Template:
    """A call with its tensors and run-time scalars taken out, in the order that `record` sees."""

    def __init__(self, schema: Schema, args: Args, kwargs: Kwargs) -> None:
        self.schema = schema
        self.layouts: list[Layout] = []
        self.scalar_arguments: list[int] = []  # their positions in the schema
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
            self.scalar_arguments.append(self.schema.names.index(name))
            return _ScalarSlot(len(self.scalar_arguments) - 1)
        return value

    def fill(self, tensors: Sequence[Any], scalars: Sequence[Any], **more: Any) -> tuple[Any, Any]:
        def filled(value: Any) -> Any:
            if isinstance(value, _TensorSlot | _ScalarSlot):
                return (tensors if isinstance(value, _TensorSlot) else scalars)[value.position]
            return [filled(item) for item in value] if isinstance(value, list) else value

        items = [(name, filled(value)) for name, value in (self.given | more).items()]
        args = tuple(value for _, value in items[: self._positional])
        return args, dict(items[self._positional :])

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
