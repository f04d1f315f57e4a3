"""The runs that are tried for one entry of `optim_db`, in one dtype."""

import functools
import itertools

import torch
from torch import nn
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_map_only

import eagerbackend as eb
from tests.conformance.samples import Trial, seeded

ENTRIES = {f"optim.{info.name}": info for info in optim_db}
STEPS = 7  # RAdam changes its formula at the sixth
_SHAPES = (4, 19), (3, 5), (7,)


def dtypes_of(info):
    real = [torch.float32, torch.float64]
    # One that takes a closure branches on values. In a half type a single rounding changes the
    # length of its history, and then even float64 gives nothing to compare with.
    real += [] if info.step_requires_closure else [torch.bfloat16, torch.float16]
    return real + [torch.complex64] * info.supports_complex


def _implementations(info):
    flags = ["foreach"] * ("foreach" in info.supported_impls)
    flags += ["fused"] * ("cpu" in info.supports_fused_on)
    single_tensor = dict.fromkeys(flags, False)
    return [single_tensor, *(single_tensor | {flag: True} for flag in flags)]


def _run(info, sparse, starts, draws, options):
    parameters = [nn.Parameter(t) for t in starts]
    optimizer = info.optim_cls(parameters, **options)

    def closure():
        optimizer.zero_grad()
        pairs = zip(parameters, draws[0], strict=True)
        loss = sum((p - target).abs().square().sum() for p, target in pairs)
        loss.backward()
        return loss

    for step, gradients in enumerate(draws):
        if info.step_requires_closure:
            optimizer.step(closure)
        else:
            for p, gradient in zip(parameters, gradients, strict=True):
                p.grad = gradient.to_sparse() if sparse else gradient.clone()
            if step == 2:  # the counts of steps then differ between parameters
                parameters[0].grad = None
            optimizer.step()
        eb.synchronize(*parameters)  # as the next forward pass would
    # A Python float in the state was read from a tensor, and has only that precision.
    as_tensor = functools.partial(torch.tensor, dtype=starts[0].dtype.to_real())
    state = tree_map_only(float, as_tensor, optimizer.state_dict()["state"])
    return [p.detach() for p in parameters], state


def _values(shapes, dtype):
    return [[torch.randn(shape, dtype=dtype) for shape in shapes] for _ in range(1 + STEPS)]


def _shapes_for(info):
    try:
        info.optim_cls([torch.zeros(shape) for shape in _SHAPES])
    except ValueError:  # it takes only matrices
        return [shape for shape in _SHAPES if len(shape) == 2]
    return _SHAPES


def trials(info, dtype):
    starts, *draws = seeded(lambda: _values(_shapes_for(info), dtype))
    layouts = [False] * (not info.only_supports_sparse_grads)
    layouts += [True] * (info.supports_sparse or info.only_supports_sparse_grads)
    inputs = info.optim_inputs_func(device="cpu", dtype=dtype)
    for given, flags, sparse in itertools.product(inputs, _implementations(info), layouts):
        options = given.kwargs | flags
        kind = "sparse steps" if sparse and len(layouts) > 1 else "steps"
        run = functools.partial(_run, info, sparse)
        yield Trial(kind, run, (starts, draws, options), f"{given.desc} {options}")
