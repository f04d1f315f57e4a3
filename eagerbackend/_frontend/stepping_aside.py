"""How the backend makes way for a tracer, or for code that reads memory itself.

The mode hands each call on, and what cannot take a backend tensor gets a plain one on its memory.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core.nn_internals import map_nested_tensors
from eagerbackend._core.torch_internals import Op, schema_of
from eagerbackend._frontend.schema import Args, Kwargs, tensors_in
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._runtime import storage as storages

_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def call_with_numbers(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript keeps numbers as tensors. Dispatch unwraps them, and few ops take them back."""
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if not lacks_tensor(error):
            raise
    if tensors_in(args):  # an overload that takes numbers promotes dtypes as this call would
        with contextlib.suppress(RuntimeError):
            return op.overloadpacket(*args, **kwargs)
    operands = [
        torch.scalar_tensor(value, dtype=_WIDEST[type(value)])
        if type(value) in _WIDEST and isinstance(formal.type, torch.TensorType)
        else value
        for value, formal in zip(args, schema_of(op).arguments, strict=False)
    ]
    return op(*operands, **kwargs)


def lacks_tensor(error: RuntimeError) -> bool:
    return "Expected a value of type 'Tensor'" in str(error)


def call_on_plain(
    function: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    keep: Callable[[torch.Tensor], torch.Tensor] = lambda result: result,
) -> Any:
    """A returned operand comes back as itself, and any other result as ``keep(result)``."""
    lent: dict[int, torch.Tensor] = {}
    known: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # the first keeps the id in use

    def lend(t: torch.Tensor) -> torch.Tensor:
        if id(t) not in lent:
            lent[id(t)] = plain = storages.lend(t) if isinstance(t, Tensor) else t
            known[id(plain)] = plain, t
        return lent[id(t)]

    def restore(result: torch.Tensor) -> torch.Tensor:
        if id(result) not in known:
            known[id(result)] = result, keep(result)
        return known[id(result)][1]

    args, kwargs = map_nested_tensors(lend, (args, kwargs))
    return map_nested_tensors(restore, function(*args, **kwargs))
