"""The handlers that compute a call from other aten calls, which come back to the backend."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from eagerbackend._core import torch_internals
from eagerbackend._frontend import fallback, handlers, tensor
from eagerbackend._frontend.call import AtenCall, Handler
from eagerbackend._frontend.composed import accelerator_ops
from eagerbackend._frontend.dispatch import Mode
from eagerbackend._frontend.schema import Schema, tensors_in
from eagerbackend._frontend.tensor import Tensor


def unversioned(schema: Schema) -> Collection[str]:
    """The written arguments whose versions autograd leaves to the kernel."""
    return schema.written if schema.base.startswith("_foreach_") else ()


def composed(kernel: Callable[..., Any], call: AtenCall) -> Any:
    """What `kernel` makes on the CPU lands on the operands' device, unless that is named."""
    schema, args, kwargs, default = call
    leaders = () if call.is_named() else tensors_in(args)
    device = next(filter(None, map(tensor.device_of, leaders)), default)
    with torch_internals.redispatching(Mode(device)):
        results = kernel(*args, **kwargs)
    if written := unversioned(schema):
        for name, value in schema.named(args, kwargs):
            if name in written:
                torch_internals.bump_versions([t for t in value if not t.is_inference()])
    return results


def off_the_cpu(handler: Handler, call: AtenCall) -> Any:
    """For an op that takes more calls on a named device than on the CPU."""
    applies, kernel = accelerator_ops.SUBSTITUTES[call.schema.op]
    if call.is_named() and applies(*call.args):
        return composed(kernel, call)
    return handler(call)


def clone(call: AtenCall) -> Any:
    """Torch clones a lazily negated operand before any other op gets to see it."""
    (x,) = call.args
    if type(x) is Tensor and (x.is_conj() or x.is_neg()):
        return composed(_resolved, call)
    return handlers.recorded(call)


def _resolved(x: torch.Tensor, **layout: Any) -> torch.Tensor:
    if x.is_conj():
        return x.conj().clone(**layout).conj_physical_()
    negated: torch.Tensor = torch.ops.aten._neg_view(x)
    return negated.clone(**layout).neg_()


def summed_products(call: AtenCall) -> Any:
    """A sum of products is one longer product. Torch rounds each of them to a narrow type."""
    x, a, b = call.args
    fits = a.dim() == b.dim() == 3 and a.shape[::2] == b.shape[:2] and a.numel() and b.numel()
    if not (fits and x.dtype == a.dtype == b.dtype and x.dtype in (torch.float32, torch.float64)):
        rounding = functools.partial(fallback.run, reason="torch rounds each partial product")
        return handlers.on_gpu(rounding, call)

    def product(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: Any) -> torch.Tensor:
        return x.addmm(a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)

    return composed(product, call)


def ldexp(kernel: Callable[..., Any], call: AtenCall) -> Any:
    """For a whole exponent, torch's code reads the memory itself."""
    if all(t.is_floating_point() for t in tensors_in(call.args)):
        return composed(kernel, call)
    return fallback.run(call, "there is no rule for a whole exponent")
