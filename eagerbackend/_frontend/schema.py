"""What an op's schema says about its arguments, worked out once for each op."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.torch_internals import Op, TensorBase
from eagerbackend._ops import RULES
from eagerbackend._ops.library_calls import LIBRARY_CALLS
from eagerbackend._ops.shapes import SHAPES

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# These write to arguments without saying so in their schemas.
_UNDECLARED_WRITES = dict.fromkeys(
    ("aten::native_batch_norm", "aten::batch_norm_update_stats"), ("running_mean", "running_var")
)
_MAY_BE_A_NUMBER = ("Tensor", "number", "float")
_SHAPE_ARGUMENTS = ("size", "normalized_shape")
_JOINS = "cat", "stack", "block_diag", "_chunk_cat"
# A join of more pieces, or one whose shape changes more often along the list, is left to `joining`.
MOST_PIECES, MOST_CHANGES = 64, 8


class Schema:
    def __init__(self, op: Op) -> None:
        schema = torch_internals.schema_of(op)
        self.op = op
        self.call = torch_internals.entry_point(op)
        self.name = str(op)
        self.text = str(schema)
        self.full_name = schema.name, schema.overload_name
        self.arguments = list(schema.arguments)
        self.names = [argument.name for argument in self.arguments]
        self._tensor_arguments = {a.name for a in self.arguments if "Tensor" in str(a.type)}
        self.outs = [argument.name for argument in self.arguments if argument.is_out]
        declared = [a.name for a in self.arguments if a.alias_info and a.alias_info.is_write]
        self.written = {*declared, *_UNDECLARED_WRITES.get(schema.name, ())}
        self.returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        self.returns_lists = any("List" in str(result.type) for result in schema.returns)
        # Attention ops carry the tag for the sake of their optional dropout.
        self.is_random = (
            torch.Tag.nondeterministic_seeded in op.tags and "attention" not in self.name
        )
        self.base = schema.name.partition("::")[2]
        self.in_place = self.base.endswith("_") and declared[:1] == self.names[:1] != self.outs[:1]
        if self.in_place:
            self.base = self.base.replace("__i", "__") if self.base[:2] == "__" else self.base[:-1]
        overload = schema.overload_name or "default"
        self.rule = RULES.get(f"{self.base}.{overload}") or RULES.get(self.base)
        is_join = op.namespace == "aten" and self.base in _JOINS and overload in ("default", "out")
        self.list_limits = (MOST_PIECES, MOST_CHANGES) if is_join else None
        self.shape_rule = SHAPES.get(self.base)
        self.is_library_call = self.base in LIBRARY_CALLS and overload == "default" and not declared
        if "names" in self.names or "imname" in self.text:  # named tensors
            self.rule, self.is_library_call = None, False
        sizes = self.shape_rule.sizes if self.shape_rule else _SHAPE_ARGUMENTS
        self.sizes = set(sizes).intersection(self.names)  # the arguments that are inputs
        constants = self.rule.constants if self.rule else {}
        # For each argument that can be a run-time scalar, the values that are constants instead.
        self.scalars = {
            argument.name: constants.get(argument.name, ())
            for argument in self.arguments
            if str(argument.type).removeprefix("Optional[").startswith(_MAY_BE_A_NUMBER)
            and constants.get(argument.name, ()) is not None
        }

    def is_scalar(self, name: str, number: float) -> bool:
        """Whether it is passed to the kernel, as opposed to being part of it."""
        return name in self.scalars and number not in self.scalars[name]  # type: ignore[operator]

    def named(self, args: Args, kwargs: Kwargs) -> Iterable[tuple[str, Any]]:
        positional = zip(self.names, args)  # noqa: B905 - the keyword is slow, and this is hot
        return [*positional, *kwargs.items()] if kwargs else positional

    def tensors(self, args: Args, kwargs: Kwargs) -> list[tuple[str, torch.Tensor]]:
        """Each tensor of a call, with the name of its argument."""
        given = (pair for pair in self.named(args, kwargs) if pair[0] in self._tensor_arguments)
        return [(name, tensor) for name, value in given for tensor in tensors_in(value)]

    def with_defaults(self, args: Args) -> list[Any]:
        omitted = (a.default_value for a in self.arguments[len(args) :] if not a.kwarg_only)
        return [*args, *omitted]


def lacks_tensor(error: RuntimeError) -> bool:
    """Dispatch turns wrapped numbers into Python numbers, which most overloads do not take back."""
    return "Expected a value of type 'Tensor'" in str(error)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, TensorBase):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, TensorBase):
        return change(value)
    if type(value) is dict:
        return {name: map_tensors(change, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([map_tensors(change, item) for item in value])
    return value
