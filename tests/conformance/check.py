"""Runs one entry's trials on native torch and on the backend, and compares them."""

import contextlib
import functools
import warnings

import torch
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import eagerbackend as eb
from eagerbackend._runtime.storage import cell_of
from tests.conformance import databases, known_differences, samples

# Their values are whatever the memory held.
_UNINITIALISED = ("empty", "new_empty", "resize_")


class _ValuesDiffer(Exception):
    """The only kind of difference that may have a known cause."""


def _copier(device):
    """Copies tensors with their exact layout, and keeps views of one storage together."""
    storages = {}

    def copy(t):
        source = t.detach()
        if t.layout is not torch.strided or t.is_nested or t.device.type != "cpu" or not t.numel():
            empty = t.layout is torch.strided and t.device.type == "cpu" and device
            twin = eb.Tensor(source, device) if empty else source.clone()
            return twin.requires_grad_(t.requires_grad)
        storage = t.untyped_storage()
        if (storage.data_ptr(), t.dtype) not in storages:
            flat = torch.empty(0, dtype=t.dtype).set_(storage.clone())
            storages[storage.data_ptr(), t.dtype] = eb.Tensor(flat, device) if device else flat
        twin = storages[storage.data_ptr(), t.dtype].as_strided(
            t.shape, t.stride(), t.storage_offset()
        )
        twin = twin.conj() if t.is_conj() else twin
        return twin.detach().requires_grad_(t.requires_grad)

    return copy


def _attempt(trial, device, mode=contextlib.nullcontext):
    copy, copies = _copier(device), {}
    operands = tree_map_only(
        torch.Tensor, lambda t: copies.setdefault(id(t), copy(t)), trial.operands
    )
    torch.default_generator.manual_seed(1)
    try:
        with eb.backend(device) if device else mode():
            return trial.run(*operands), list(copies.values())
    except Exception as error:
        return error, []


@functools.cache
def _tolerance(name, dtype):
    """The default tolerances, or the widest that torch's own tests allow this op in this dtype."""
    rtol, atol = torch.testing._comparison.default_tolerances(dtype)
    for item in databases.ENTRIES[name].decorators:
        applies = getattr(item, "device_type", None) in (None, "cpu")
        applies &= dtype in (getattr(item, "dtypes", None) or [dtype])
        for decorator in getattr(item, "decorators", [item]) if applies else ():
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
            elif isinstance(decorator, precisionOverride):
                atol = max(atol, decorator.d.get(dtype, 0))
    return {"rtol": rtol, "atol": atol}


def _long_strides(t):
    return [stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1]


def _aliases(t, operands):
    return [
        torch._C._is_alias_of(t, x) for x in operands if x.layout is torch.strided and x.numel()
    ]


def _identical(a, b):
    """Most results are, and this is far quicker than `assert_close`."""
    if (a.dtype, a.layout, b.layout) != (b.dtype, torch.strided, torch.strided):
        return False
    try:
        return torch.equal(a, b)
    except RuntimeError:  # it has no kernel for some dtypes
        return False


def _compare_tensor(op, ours, theirs, our_operands, their_operands):
    if theirs.layout is torch.strided and not theirs.is_nested and theirs.numel():
        assert ours.shape == theirs.shape, f"shape {ours.shape}, not {theirs.shape}"
        assert _long_strides(ours) == _long_strides(theirs), (
            f"strides {ours.stride()}, not {theirs.stride()}"
        )
        assert _aliases(ours, our_operands) == _aliases(theirs, their_operands), "aliasing differs"
    if op.name.startswith(_UNINITIALISED):
        return
    ours = eb.to_torch(ours.detach())
    if _identical(ours, theirs):
        return
    inexact = theirs.is_floating_point() or theirs.is_complex()
    tolerance = _tolerance(op.name, theirs.dtype) if inexact else {}
    try:
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
    except AssertionError as error:
        raise _ValuesDiffer(error) from None


def _compare(op, actual, expected):
    (ours, our_operands), (theirs, their_operands) = actual, expected
    if isinstance(ours, Exception) or isinstance(theirs, Exception):
        assert type(ours) is type(theirs), f"gave {ours!r:.300}, and native torch {theirs!r:.200}"
        return
    pairs = zip(
        tree_leaves([ours, our_operands]), tree_leaves([theirs, their_operands]), strict=True
    )
    for mine, native in pairs:
        if isinstance(native, torch.Tensor):
            _compare_tensor(op, mine, native, our_operands, their_operands)
        else:
            assert mine == native or (mine != mine and native != native), f"{mine}, not {native}"


def _describe(trial):
    if trial.label:
        return f"{trial.label:.200}"
    shown = tree_map_only(torch.Tensor, lambda t: f"T{list(t.shape)}", trial.operands)
    return f"{shown!r:.200}"


def check_entry(name, device, dtypes=None, most_trials=None):
    """For each dtype: how many trials ran, what fell back going forward, and what differed."""
    op = databases.ENTRIES[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        chosen = [dtype for dtype in op.dtypes if dtypes is None or dtype in dtypes]
        natives = {dtype: _native_runs(op, dtype, most_trials) for dtype in chosen}
        # A first pass asks for the kernels without waiting, so that they are compiled in batches.
        with eb.configure(compile="background"):
            started = {dtype: _start(natives[dtype], device) for dtype in chosen}
        if any(rehearsal for *_, rehearsal in started.values()):
            eb.synchronize()
            started = {dtype: _start(natives[dtype], device) for dtype in chosen}
        eb.reset_stats()
        eb.synchronize()  # all at once, so that the kernels are compiled together
        late = eb.stats().fallback_reasons  # from kernels that turned out not to compile
        results = {str(dtype): _finish(op, *started[dtype][:3]) for dtype in chosen}
    for result in results.values():
        result["wrong"] += [f"{name} has no kernel: {reason}" for name, reason in late.items()]
    return results


def _native_runs(op, dtype, most_trials):
    trials = list(op.trials(dtype))
    chosen = samples.spread(trials, most_trials or len(trials) or 1)
    return [(trial, _attempt(trial, None)) for trial in chosen]


def _start(natives, device):
    runs, fallbacks, routes, rehearsal = [], set(), set(), False
    for trial, expected in natives:
        eb.reset_stats()
        actual = _attempt(trial, device)
        runs.append((trial, actual, expected))
        stats = eb.stats()
        rehearsal |= stats.compiles > 0 or "background" in str(stats.fallback_reasons)
        if trial.kind in ("forward", "steps"):
            fallbacks |= stats.fallback_ops.keys()
            results = [t for t in tree_leaves(actual[0]) if isinstance(t, torch.Tensor)]
            called = [recipe.is_library_call for t in results for recipe in _pending(t)]
            routes |= {"kernels"} if stats.compiled_ops or not all(called) else set()
            routes |= {"library"} if stats.library_calls or any(called) else set()
    return runs, fallbacks, routes, rehearsal


def _pending(t):
    segment = eb.device_of(t) and cell_of(t).writer
    return segment.recipes() if segment else ()


class _PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def _agrees_under_any_mode(op, trial, actual):
    if trial.kind != "backward" or isinstance(actual[0], Exception):
        return False
    try:
        _compare(op, actual, _attempt(trial, None, _PassThrough))
    except Exception:
        return False
    return True


def _finish(op, runs, fallbacks, routes):
    wrong, known = [], {}
    for trial, actual, expected in runs:
        try:
            _compare(op, actual, expected)
        except Exception as error:
            cause = isinstance(error, _ValuesDiffer) and known_differences.explain(
                trial, actual, expected, lambda trial: _attempt(trial, None)
            )
            if not cause and _agrees_under_any_mode(op, trial, actual):
                cause = known_differences.OTHER_FORMULA
            if cause:
                known[cause] = known.get(cause, 0) + 1
            else:
                message = " ".join(str(error).split())[:420]
                wrong.append(f"{trial.kind} {_describe(trial)}: {message}")
    return {
        "trials": len(runs),
        "fallbacks": sorted(fallbacks),
        "kernels": "kernels" in routes,
        "library": "library" in routes,
        "known": known,
        "wrong": wrong,
    }
