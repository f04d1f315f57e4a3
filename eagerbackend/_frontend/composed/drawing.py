"""The handler of random ops: whether kernels or torch draw, and from which generator."""

import functools
from typing import Any

import torch

from eagerbackend._core import options, random_order, torch_internals
from eagerbackend._devices import registry
from eagerbackend._frontend import fallback, random_keys
from eagerbackend._frontend.call import AtenCall
from eagerbackend._frontend.composed import distributions
from eagerbackend._frontend.composed.composing import composed
from eagerbackend._frontend.random_keys import TORCH_DRAWS
from eagerbackend._frontend.tensor import is_ordinary


def draw(call: AtenCall) -> Any:
    random_order.wait_for_turn()
    wanted = options.current.kernel_random
    is_cuda = registry.torch_type == "cuda" and call.is_named()
    if not ((wanted or is_cuda) and all(is_ordinary(tensor) for _, tensor in call.tensors())):
        return fallback.run(call, TORCH_DRAWS)

    call = call._replace(default=(device := call.device()))
    generator, bare = _without_generator(call)
    has_own = generator is not None and generator.device.type == "cuda"
    if not (has_own or random_keys.kernels_draw(is_named=is_cuda)):
        return fallback.run(call, TORCH_DRAWS)
    if is_cuda and generator is not None and not has_own:
        found = generator.device.type
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{found}'")
    if is_cuda:
        index = registry.torch_devices.index(device)
        keys = functools.partial(random_keys.for_cuda, index, generator)
    else:
        keys = functools.partial(random_keys.for_cpu, generator)

    result = composed(functools.partial(distributions.draw, call.schema, keys), bare)
    if result is not None:
        return result
    if from_others := torch_internals.composite_kernel(call.schema.op, implicit=False):
        return composed(from_others, call)
    if is_cuda and "generator" in call.schema.names:  # torch's kernels take only the CPU's kind
        seeded = torch.Generator().manual_seed(sum(keys()))
        call = bare._replace(kwargs=bare.kwargs | {"generator": seeded})
    return fallback.run(call, TORCH_DRAWS)


def _without_generator(call: AtenCall) -> tuple[Any, AtenCall]:
    """It is the last positional argument, if it is not given by name."""
    args, kwargs = call.args, dict(call.kwargs)
    generator = kwargs.pop("generator", None)
    if args and call.schema.names[len(args) - 1] == "generator":
        args, generator = args[:-1], args[-1]
    if generator is not None:
        generator = random_keys.stand_ins.get(torch_internals.identity_of(generator), generator)
    return generator, call._replace(args=args, kwargs=kwargs)
