"""The differences from native torch that are accepted. The manual's table lists the same ones.

None is a list of excused entries: each is a test that a differing trial has to pass.
"""

import dataclasses
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from tests.support import plain


def _tensors(result):
    tensors = [t.detach() for t in tree_leaves(plain(result)) if isinstance(t, torch.Tensor)]
    dense_complex = (t.is_complex() and t.layout is torch.strided for t in tensors)
    return [
        torch.view_as_real(t.resolve_conj()) if split else t
        for t, split in zip(tensors, dense_complex, strict=True)
    ]


def _close(a, b):
    if not a.is_floating_point():
        return a == b
    rtol, atol = torch.testing._comparison.default_tolerances(a.dtype)
    return torch.isclose(a.double(), b.double(), rtol, atol, equal_nan=True)


def _changed(trial, change):
    @functools.cache  # a tensor that is given twice stays one tensor
    def changed(t):
        return change(t.detach()).requires_grad_(t.requires_grad)

    return dataclasses.replace(trial, operands=tree_map_only(torch.Tensor, changed, trial.operands))


def _in_float64(t):
    return t.double() if t.is_floating_point() else t.cdouble() if t.is_complex() else t


def _as_accurate(ours, native, truth):
    """No further from the float64 answer than thrice native torch, or than two roundings of the
    tensor's largest value."""
    if not ours.is_floating_point() or ours.dtype is torch.float64:
        return bool(_close(ours, native).all())
    scale = truth.abs().nan_to_num(0.0, 0.0).max() if truth.numel() else 0
    native_error = (native - truth).abs().nan_to_num(0.0, 0.0).max() if truth.numel() else 0
    allowed = max(3 * native_error, 2 * torch.finfo(ours.dtype).eps * scale)
    return bool((_close(ours, native) | ((ours - truth).abs() <= allowed)).all())


def _rounding(trial, ours, native, rerun):
    truth = _tensors(rerun(_changed(trial, _in_float64)))
    return len(truth) == len(ours) and all(map(_as_accurate, ours, native, truth))


def _either_loop(trial, ours, native, rerun):
    if trial.kind != "extremal":
        return False
    scalar = _tensors(rerun(_changed(trial, lambda t: torch.stack([t, t], -1)[..., 0])))
    return all(
        (_close(a, b) | _close(a, c)).all() for a, b, c in zip(ours, native, scalar, strict=True)
    )


def _native_ignores_strides(trial, ours, native, rerun):
    if trial.kind != "out":
        return False
    dense = _tensors(rerun(_changed(trial, torch.Tensor.contiguous)))
    disagrees = not all(_close(a, b).all() for a, b in zip(native, dense, strict=True))
    return disagrees and all(_close(a, b).all() for a, b in zip(ours, dense, strict=True))


def _native_loses_nan(trial, ours, native, rerun):
    """Only where the first operand is NaN, and the result here is too. Elsewhere they may round."""
    if trial.kind != "extremal":
        return False
    (first, *others), (result, *_) = _tensors(trial.operands), ours
    if len(others) != 1 or first.shape != result.shape:
        return False
    with _OpNames() as names:
        rerun(trial)
    mended = torch.where(first.isnan() & result.isnan(), result, native[0])
    return "polynomial" in names.text and _rounding(trial, ours, [mended], rerun)


class _OpNames(TorchDispatchMode):
    text = ""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.text += str(op)
        return op(*args, **(kwargs or {}))


def _has_matmul(trial, rerun):
    with FlopCounterMode(display=False) as counter:
        rerun(trial)
    return counter.get_total_flops() > 0


def _ill_conditioned(trial, ours, native, rerun):
    """Only where sums feed other ops: an op that has a jump must jump at the right place."""
    if not (trial.kind == "steps" or _has_matmul(trial, rerun)):
        return False
    generator = torch.Generator().manual_seed(0)

    def nudged(t):
        if t.is_complex():
            return torch.complex(nudged(t.real), nudged(t.imag))
        if not t.is_floating_point():
            return t
        towards = t * torch.randint(0, 3, t.shape, generator=generator)
        return torch.where(t.isfinite(), t.nextafter(towards), t)

    others = [_tensors(rerun(_changed(trial, nudged))) for _ in range(16)]
    others = [native, *(x for x in others if [t.shape for t in x] == [t.shape for t in native])]
    return all(
        _close(a, b).all() or (a - b).abs().max() <= 2 * max((c - b).abs().max() for c in moved)
        for a, b, *moved in zip(ours, native, *others, strict=True)
    )


class _StableOrder(TorchDispatchMode):
    """Sorts stably where torch leaves the order open."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs := kwargs or {}))
        name = op.overloadpacket.__name__
        if name not in ("sort", "topk", "kthvalue", "mode") or not args[0].dim():
            return results
        given = {a.name: a.default_value for a in op._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        dim, down = given["dim"], given.get("largest", given.get("descending", False))
        values, order = args[0].sort(stable=True, dim=dim, descending=down)
        if name in ("sort", "topk"):
            for result, own in zip(results, (values, order), strict=True):
                result.copy_(own.narrow(dim, 0, result.shape[dim]))
        elif name == "kthvalue":
            results[1].copy_(order.select(dim, given["k"] - 1).view(results[1].shape))
        else:
            mode = results[0] if given["keepdim"] else results[0].unsqueeze(dim)
            results[1].copy_(order.where(values == mode, 0).amax(dim, given["keepdim"]))
        return results


def _order_of_ties(trial, ours, native, rerun):
    with _StableOrder():
        stable = rerun(trial)
    return all(_close(a, b).all() for a, b in zip(ours, _tensors(stable), strict=True))


# The gradient is the one that native torch gives under a dispatch mode that does nothing.
OTHER_FORMULA = "autograd uses another formula"

CAUSES = {
    "native loops disagree": _either_loop,
    "native ignores the strides of out": _native_ignores_strides,
    "native loses a NaN": _native_loses_nan,
    "rounding order": _rounding,
    "order of ties": _order_of_ties,
    "ill-conditioned": _ill_conditioned,
}


def explain(trial, actual, expected, rerun):
    """The cause of a difference in values, if it is known. `rerun` runs a trial on native torch."""
    ours, native = _tensors(actual), _tensors(expected)
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in native]:
        return None
    if any(t.layout is not torch.strided for t in native):
        return None
    return next((name for name, test in CAUSES.items() if test(trial, ours, native, rerun)), None)
