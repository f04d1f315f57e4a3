"""The handlers that compute a call from other aten calls, which come back to the backend."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from eagerbackend._core import options, random_order, torch_internals
from eagerbackend._devices.device import Device
from eagerbackend._frontend import fallback, handlers, named, placement, tensor
from eagerbackend._frontend.binding.builder import NATIVE_IS_FAST
from eagerbackend._frontend.composed import accelerator_ops, counter_random, masks
from eagerbackend._frontend.dispatch import Mode
from eagerbackend._frontend.schema import Args, Kwargs, Schema, tensors_in
from eagerbackend._frontend.tensor import Tensor

TORCH_DRAWS = "random numbers are drawn by torch"


def unversioned(schema: Schema) -> Collection[str]:
    """The written arguments whose versions autograd leaves to the kernel."""
    return schema.written if schema.base.startswith("_foreach_") else ()


def composed(
    kernel: Callable[..., Any], schema: Schema, args: Args, kwargs: Kwargs, default: Device | None
) -> Any:
    """What `kernel` makes on the CPU lands on the operands' device, unless that is named."""
    leaders = () if named.is_involved(args, kwargs) else tensors_in(args)
    device = next(filter(None, map(tensor.device_of, leaders)), default)
    with torch_internals.redispatching(Mode(device)):
        results = kernel(*args, **kwargs)
    if written := unversioned(schema):
        for name, value in schema.named(args, kwargs):
            if name in written:
                torch_internals.bump_versions([t for t in value if not t.is_inference()])
    return results


def composed_on_gpu(
    kernel: Callable[..., Any], schema: Schema, args: Args, kwargs: Kwargs, default: Device | None
) -> Any:
    if placement.choose(schema, args, kwargs, default).target.is_host:
        return fallback.run(schema, args, kwargs, default, NATIVE_IS_FAST)
    return composed(kernel, schema, args, kwargs, default)


def off_the_cpu(
    handler: Callable[..., Any], schema: Schema, args: Args, kwargs: Kwargs, default: Device | None
) -> Any:
    """For an op that takes more calls on a named device than on the CPU."""
    applies, kernel = accelerator_ops.SUBSTITUTES[schema.op]
    if named.is_involved(args, kwargs) and applies(*args):
        return composed(kernel, schema, args, kwargs, default)
    return handler(schema, args, kwargs, default)


def draw(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    random_order.wait_for_turn()
    if options.current.kernel_random and not schema.outs:
        in_kernel = functools.partial(counter_random.draw, schema)
        device = placement.choose(schema, args, kwargs, default)
        if (result := composed(in_kernel, schema, args, kwargs, device)) is not None:
            return result
    return fallback.run(schema, args, kwargs, default, TORCH_DRAWS)


def with_torch(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None, why: str) -> Any:
    """A library call on a host, and for a GPU a fallback."""
    is_host = placement.choose(schema, args, kwargs, default).target.is_host
    return fallback.run(schema, args, kwargs, default, NATIVE_IS_FAST if is_host else why)


def indexed(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    if masks.applies(*args):
        result = composed(masks.BY_NAME[schema.name], schema, args, kwargs, default)
        if result is not None:
            return result
    return handlers.recorded(schema, args, kwargs, default)


def clone(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """Torch clones a lazily negated operand before any other op gets to see it."""
    (x,) = args
    if type(x) is Tensor and (x.is_conj() or x.is_neg()):
        return composed(_resolved, schema, args, kwargs, default)
    return handlers.clone(schema, args, kwargs, default)


def _resolved(x: torch.Tensor, **layout: Any) -> torch.Tensor:
    if x.is_conj():
        return x.conj().clone(**layout).conj_physical_()
    negated: torch.Tensor = torch.ops.aten._neg_view(x)
    return negated.clone(**layout).neg_()


def summed_products(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Any:
    """A sum of products is one longer product. Torch rounds each of them to a narrow type."""
    x, a, b = args
    fits = a.dim() == b.dim() == 3 and a.shape[::2] == b.shape[:2] and a.numel() and b.numel()
    if not (fits and x.dtype == a.dtype == b.dtype and x.dtype in (torch.float32, torch.float64)):
        return with_torch(schema, args, kwargs, default, "torch rounds each partial product")

    def product(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: Any) -> torch.Tensor:
        return x.addmm(a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)

    return composed(product, schema, args, kwargs, default)


def ldexp(
    kernel: Callable[..., Any], schema: Schema, args: Args, kwargs: Kwargs, default: Device | None
) -> Any:
    """For a whole exponent, torch's code reads the memory itself."""
    if all(t.is_floating_point() for t in tensors_in(args)):
        return composed(kernel, schema, args, kwargs, default)
    return fallback.run(schema, args, kwargs, default, "there is no rule for a whole exponent")
