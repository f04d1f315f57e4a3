"""The calls that are tried for one entry of `module_db`, in one dtype.

Parameters and buffers are operands of the trial. So they are backend tensors, they are compared
afterwards, and the whole trial can be run again in float64.
"""

import copy
import functools

import torch
from torch import nn
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db
from torch.utils._pytree import tree_leaves

import eagerbackend as eb
from tests.conformance.samples import Trial, float_tensors, gradient_seed, seeded

ENTRIES = {info.name: info for info in module_db}


def dtypes_of(info):
    return sorted(info.supported_dtypes("cpu"), key=str)


def _state(module):
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: t for name, t in state.items() if not nn.parameter.is_lazy(t)}


def _holding(template, state):
    with eb.backend(None):
        module = copy.deepcopy(template)
    for path, t in state.items():
        prefix, _, name = path.rpartition(".")
        owner = module.get_submodule(prefix)
        was_parameter = isinstance(getattr(owner, name), nn.Parameter)
        setattr(owner, name, nn.Parameter(t, t.requires_grad) if was_parameter else t)
    return module


def _forward(template, state, args, kwargs):
    module = _holding(template, state)
    with torch.no_grad():
        return module(*args, **kwargs), _state(module)


def _backward(template, state, args, kwargs):
    module = _holding(template, state)
    result = module(*args, **kwargs)
    if outputs := [t for t in float_tensors(result) if t.requires_grad]:
        torch.autograd.backward(outputs, [gradient_seed(t.shape, t.dtype) for t in outputs])
    leaves = float_tensors([args, kwargs, list(module.parameters())])
    return result, [t.grad for t in leaves if t.is_leaf], dict(module.named_buffers())


def _build(info, sample, dtype, training):
    given = sample.constructor_input
    return info.module_cls(*given.args, **given.kwargs).to(dtype).train(training)


def _trial(kind, run, module, sample):
    args, kwargs = sample.forward_input.args, sample.forward_input.kwargs
    shapes = [list(t.shape) for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    mode = "train" if module.training else "eval"
    label = f"{mode} {sample.desc} {shapes} ({module.extra_repr()})"
    return Trial(kind, functools.partial(run, module), (_state(module), args, kwargs), label)


def trials(info, dtype):
    for training in (True, False):
        given = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": training}
        for sample in seeded(functools.partial(info.module_inputs_func, info, **given)):
            if sample.forward_input is None:
                continue
            module = _build(info, sample, dtype, training)
            if info.is_lazy:
                yield _trial("first call", _forward, copy.deepcopy(module), sample)
                inputs = sample.forward_input
                module.initialize_parameters(*inputs.args, **inputs.kwargs)
            # Without gradients, some modules take a path of their own.
            yield _trial("forward", _forward, module, sample)
            yield _trial("backward", _backward, module, sample)
        if info.module_error_inputs_func is not None:
            for case in seeded(functools.partial(info.module_error_inputs_func, info, **given)):
                if case.error_on is ModuleErrorEnum.FORWARD_ERROR:
                    sample = case.module_error_input
                    yield _trial("error", _forward, _build(info, sample, dtype, training), sample)
