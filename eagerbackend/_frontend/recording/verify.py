"""Checks each recorded op against native torch, as soon as it is called."""

import math
import traceback
from collections.abc import Callable
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._core.caller import users_frame
from eagerbackend._core.errors import ParityError
from eagerbackend._frontend.binding.builder import Binding
from eagerbackend._frontend.binding.signature import Signature
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime import thin_views

# The defaults of torch.testing.assert_close, as (relative, absolute).
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


def prepare(binding: Binding, tensors: list[Any], call: Signature) -> Callable[[list[Any]], None]:
    """Run the op natively on copies. The returned function takes our operands, results included."""
    recipe = binding.recipe
    inputs = [_strided_copy(tensor) for tensor in tensors]
    with torch_internals.native():
        expected = [*map(_strided_copy, inputs)]
        expected += recipe.run_natively(expected, call.sizes, call.scalars)

    def check(ours: list[Any]) -> None:
        for operand in (*recipe.mutated, *recipe.created):
            actual = storages.peek(ours[operand])
            with torch_internals.native():
                wrong = _mismatches(actual, expected[operand])
                if wrong.any() and not _as_accurate(
                    binding, inputs, call, operand, actual, expected
                ):
                    raise ParityError(
                        _report(recipe.name, inputs, actual, expected[operand], wrong)
                    )

    return check


def _strided_copy(tensor: torch.Tensor) -> torch.Tensor:
    source = storages.peek(tensor)
    with torch_internals.native():
        if thin_views.is_thin(source):
            return thin_views.packed(source)
        whole = source.as_strided((storages.layout_of(source).span,), (1,))
        return whole.clone().as_strided(source.shape, source.stride())


def _mismatches(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    if (tolerances := _TOLERANCES.get(actual.dtype.to_real())) is None:
        return actual != expected
    return ~torch.isclose(_widest(actual), _widest(expected), *tolerances, equal_nan=True)


def _widest(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def _as_accurate(
    binding: Binding,
    inputs: list[torch.Tensor],
    call: Signature,
    operand: int,
    actual: torch.Tensor,
    expected: list[torch.Tensor],
) -> bool:
    """Sums in another order round differently, and native torch may be the one further off."""
    if binding.pointwise or not (actual.is_floating_point() or actual.is_complex()):
        return False
    exact = [_widest(x) if x.is_floating_point() or x.is_complex() else x for x in inputs]
    try:
        exact += binding.recipe.run_natively(exact, call.sizes, call.scalars)
    except RuntimeError:
        return False
    truth = _widest(exact[operand])
    native_error = (expected[operand] - truth).abs().nan_to_num(0.0, 0.0).max()
    near = (actual - truth).abs() <= 4 * native_error
    return bool(
        (near | ~_mismatches(actual, truth) | ~_mismatches(actual, expected[operand])).all()
    )


def _report(
    name: str,
    inputs: list[torch.Tensor],
    actual: torch.Tensor,
    expected: torch.Tensor,
    wrong: torch.Tensor,
) -> str:
    error = (_widest(actual) - _widest(expected)).abs().nan_to_num(math.inf, math.inf) * wrong
    worst = tuple(int(i) for i in torch.unravel_index(error.nan_to_num(0.0).argmax(), error.shape))
    described = ", ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in inputs)
    place = "".join(traceback.format_stack(users_frame(), limit=1)).strip()
    return (
        f"{name} differs from native torch in {int(wrong.sum())} of {wrong.numel()} elements\n"
        f"  inputs: {described or 'none'}\n"
        f"  largest error: {error[worst].item():.6g} at {worst}, "
        f"got {actual[worst].item()} for {expected[worst].item()}\n"
        f"  called at: {place}"
    )
