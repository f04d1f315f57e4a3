"""Torch's private APIs for tensors and dispatch, under names that say what they are for."""

import ctypes
import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from eagerbackend._core import torch_version
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.torch_version import Private
from eagerbackend._core.wrapping import around

torch_version.warn_if_untested()
_C, _tensor = Private("torch._C"), Private("torch._C", "TensorBase")
_modes = Private("torch.utils._python_dispatch")
_autograd = Private("torch.autograd")
_Key = _C.DispatchKey
CPU = torch.device("cpu")

Op = torch._ops.OpOverload
HigherOrderOp = torch._ops.HigherOrderOperator
DispatchMode = _modes.TorchDispatchMode
TensorBase: Any = _C.TensorBase
no_torch_function = _C._disabled_torch_function_impl
make_wrapper: Callable[..., Any] = _tensor._make_wrapper_subclass
make_subclass: Callable[..., Any] = _tensor._make_subclass
storage_of: Callable[[torch.Tensor], Any] = TensorBase.untyped_storage
address_of: Callable[[torch.Tensor], int] = TensorBase.data_ptr
forbid_data_access: Callable[[torch.Tensor], None] = _C._set_throw_on_mutable_data_ptr
is_view: Callable[[torch.Tensor], bool] = _tensor._is_view
exchange_implementations: Callable[[Any, Any], None] = _C._swap_tensor_impl
bump_versions: Callable[[Any], None] = _C._increment_version
profiled: Callable[[str], Any] = _C._profiler._RecordFunctionFast
is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled
without_modes = _modes._disable_current_modes
_without_functions = _C.DisableTorchFunction
without_subclass_functions = _C.DisableTorchFunctionSubclass
push_mode = _C._push_on_torch_dispatch_stack
_stack_depth = _C._len_torch_dispatch_stack


def pop_mode() -> Any:
    return _C._pop_torch_dispatch_stack(None)


def mode_stack() -> list[Any]:
    return [_C._get_dispatch_stack_at(i) for i in range(_stack_depth())]


def is_tracing() -> bool:
    """Whether a mode that traces or fakes ops is on. Torch puts those below all other modes."""
    return bool(_stack_depth() and _C._get_dispatch_stack_at(0).is_infra_mode())


def is_recording_reads() -> bool:
    """Whether a tracer, TorchScript's included, wants to know when a value goes to Python."""
    return _C._is_tracing() or is_tracing()


def is_transformed(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether `torch.func`, forward-mode AD or a batch of gradients may change what ops do."""
    is_on = _C._are_functorch_transforms_active() or _autograd.forward_ad._current_level >= 0
    return is_on or any(map(_C._functorch.is_legacy_batchedtensor, tensors))


def are_functions_watched() -> bool:
    """Whether a function mode or a tracer wants to see which of torch's functions are called."""
    return _C._is_torch_function_mode_enabled() or is_recording_reads()


def _key_set(*names: str) -> Any:
    keys = _C.DispatchKeySet(getattr(_Key, names[0]))
    for name in names[1:]:
        keys = keys.add(getattr(_Key, name))
    return keys


# Dispatch arrives with every key above Python switched off. Native kernels that call conj() or
# neg() views internally are silently wrong that way, so the lazy-sign keys are put back.
_INCLUDED = _key_set("BackendSelect", "ADInplaceOrView")
_EXCLUDED = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_Key.Python)
_EXCLUDED -= _key_set("Conjugate", "Negative", "ZeroTensor")
_EXCLUDED_BUT_PYTHON = _EXCLUDED - _key_set("Python", "PythonTLSSnapshot")
_ForceKeys = _C._ForceDispatchKeyGuard


def without_key(keys: Any, name: str) -> Any:
    return keys - _key_set(name)


# Only a call with a mode or a subclass has it, and meets it before autocast and autograd.
FIRST_PYTHON_KEY = "PythonTLSSnapshot"
_PLAIN = _key_set(FIRST_PYTHON_KEY, *"Python AutogradCPU ADInplaceOrView BackendSelect CPU".split())


def are_plain(keys: Any) -> bool:
    """Whether a call's keys are those of dense CPU tensors, with no autocast and no tracer."""
    return bool((keys | _PLAIN).raw_repr() == _PLAIN.raw_repr() and keys.has(_Key.Python))


def first_python_kernel(op: Op) -> Callable[..., Any]:
    """It takes the call's keys first."""
    return torch.library.get_kernel(op, FIRST_PYTHON_KEY).call_boxed


def key_sets() -> dict[str, int]:
    """For the matcher."""
    return {
        "native_included": _INCLUDED.raw_repr(),
        "native_excluded": _EXCLUDED.raw_repr(),
        "excluded_but_python": _EXCLUDED_BUT_PYTHON.raw_repr(),
    }


class _Native:
    """A block in which torch runs its own kernels, with no autograd, mode or subclass between."""

    __slots__ = ("_keys",)

    def __enter__(self) -> None:
        uninterrupted.__enter__()  # a signal handler's ops would bypass the backend
        self._keys = _ForceKeys(_INCLUDED, _EXCLUDED)
        self._keys.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._keys.__exit__(*exception)
        uninterrupted.__exit__()


native = _Native


@contextmanager
def redispatching(mode: Any) -> Iterator[None]:
    """A block, inside dispatch, whose aten calls come back to the subclass or to `mode`."""
    if mode is not None:
        push_mode(mode)
    try:
        included = _C._dispatch_tls_local_include_set()
        with _ForceKeys(included, _EXCLUDED_BUT_PYTHON):
            yield
    finally:
        if mode is not None:
            pop_mode()


def schema_of(op: Op) -> Any:
    return op._schema


def entry_point(op: Op) -> Callable[..., Any]:
    """The op without its Python wrapper."""
    return op._op


def _from_key(op: Op, key: Any) -> Callable[..., Any]:
    """A function mode, such as a default device, would start the op again from the top."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with _without_functions():
            return op._op_dk(key, *args, **kwargs)

    return kernel


@functools.cache
def composite_kernel(op: Op, *, implicit: bool) -> Callable[..., Any] | None:
    """torch's own implementation of `op` in terms of other aten ops, if it has one."""
    keys = (
        [_Key.CompositeImplicitAutograd]
        if implicit
        else [_Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional]
    )
    if not _C._dispatch_has_kernel(op.name()):
        return None
    if implicit and _C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.CPU):
        return None
    for key in keys:
        if _C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            return _from_key(op, key)
    return None


def aten_op(name: str) -> Op:
    """By a name such as ``eye`` or ``eye.m``."""
    base, _, overload = name.partition(".")
    op: Op = getattr(getattr(torch.ops.aten, base), overload or "default")
    return op


def ops_with_kernels(key: str) -> list[Op]:
    """The aten ops that have a kernel of their own at a dispatch key."""
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return [aten_op(name.removeprefix("aten::")) for name in names if name.startswith("aten::")]


def kernel_at(op: Op, key: str) -> Callable[..., Any] | None:
    if not _C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return None
    return _from_key(op, getattr(_Key, key))


def sparse_parts(coordinates: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values of a COO tensor, coalesced or not."""
    return coordinates._indices(), coordinates._values()


def borrowed_storage(address: int, nbytes: int, place: torch.device = CPU) -> Any:
    """A storage over memory that something else keeps alive."""
    return _C._construct_storage_from_data_pointer(address, place, nbytes)


def _swap_fields(a: Any, b: Any) -> None:
    """For a torch that has no call for it. The fields run from the pointer to the allocator."""
    x, y = ((ctypes.c_char * 56).from_address(storage._cdata + 16) for storage in (a, b))
    x.raw, y.raw = y.raw, x.raw


def _choose_swap() -> Callable[[Any, Any], None]:
    if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        return torch.UntypedStorage._swap_data_ptr_
    probe = torch.UntypedStorage(24, device="cpu")
    words = (ctypes.c_uint64 * 7).from_address(probe._cdata + 16)
    if (words[0], words[4]) != (probe.data_ptr(), 24):
        raise torch_version.lacks("UntypedStorage._swap_data_ptr_")
    return _swap_fields


# Exchanges the memory of two storages, with its size and ownership.
swap_memory = _choose_swap()


def tensors_using(storage: Any) -> int:
    """How many tensors refer to a storage that has a Python object."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def identity_of(generator: torch.Generator) -> int:
    """The same for all Python objects that stand for it."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def is_only_handle(tensor: torch.Tensor) -> bool:
    """Whether no C++ code holds the tensor, beside its Python object."""
    return bool(TensorBase._use_count(tensor) == 1)


def can_take_data(tensor: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether torch's own ``tensor.data = value`` accepts their devices."""
    return bool(Private("torch")._has_compatible_shallow_copy_type(tensor, value))


def copy_lazy_signs(source: torch.Tensor, target: torch.Tensor) -> None:
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


def exchange_identities(a: Any, b: Any) -> None:
    """`torch.utils.swap_tensors`, which also takes tensors that a graph or a weakref refers to."""
    a.__class__, b.__class__ = b.__class__, a.__class__
    a.__dict__, b.__dict__ = b.__dict__, a.__dict__
    exchange_implementations(a, b)
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(a, hooks) is not None:
            setattr(a, hooks, getattr(a, hooks))  # registers them with the new implementation


def library_finalizers() -> list[Any]:
    """The `weakref.finalize` objects that remove the ops and kernels of a `torch.library`."""
    finalize: Any = weakref.finalize
    remove = Private("torch.library")._del_library
    return [one for one, info in finalize._registry.copy().items() if info.func is remove]


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep `torch.compile` out of a function and its callees, without importing dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def hooks_of(tensor: torch.Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def result_settings() -> list[tuple[Any, str]]:
    """The setters of the process-wide settings that decide what torch's kernels compute."""
    names = """_set_default_dtype _set_default_tensor_type _set_float32_matmul_precision
        _set_fp32_precision_setter""".split()
    return [(torch._C, name) for name in names]


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def cpu_kernel(op: Op) -> Callable[..., Any]:
    """For an op that touches no memory, this also serves tensors on other devices."""
    return _from_key(op, _Key.CPU)


def set_layout(tensor: torch.Tensor, storage: Any, model: torch.Tensor) -> None:
    """Make `tensor` the view of `storage` that `model` is of its own."""
    place = cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)
    with native():
        place(tensor, storage, model.storage_offset(), model.shape, model.stride())
    copy_lazy_signs(model, tensor)


def dispatch_key_of(device_type: str) -> str:
    return str(_C._dispatch_key_for_device(device_type))


def override_method(kind: type, name: str, body: Callable[..., Any]) -> None:
    """`wrapping.patch` for one of torch's C types, which refuse `setattr`."""
    (attributes,) = gc.get_referents(vars(kind))
    attributes[name] = around(attributes[name], body)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def pass_higher_order_ops(kind: type) -> None:
    """Have `cond` and its kin run their ordinary kernels on tensors of this class."""
    operator: Any = HigherOrderOp
    dispatch, keys_of = operator.dispatch, Private("torch._ops")._compute_keyset
    below_python = _C._dispatch_keyset_full_after(_Key.Python)

    def go_on(op: Any, *args: Any, **kwargs: Any) -> Any:
        given = Private("torch.utils._pytree").tree_leaves((args, kwargs))
        others = (t for t in given if isinstance(t, torch.Tensor) and type(t) is not kind)
        if any(_C._dispatch_keys(t).has(_Key.Python) for t in others):
            return NotImplemented
        keys = keys_of(args, kwargs, op.non_fallthrough_keys) & below_python
        return dispatch(op, keys.highestPriorityTypeId(), *args, **kwargs)

    def dispatch_with_rule(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kind not in op.python_key_table:  # such ops are defined at any time
            op.python_key_table[kind] = functools.partial(go_on, op)
        return dispatch(op, key, *args, **kwargs)

    hide_from_dynamo(go_on)
    operator.dispatch = dispatch_with_rule


def is_stand_in(kind: type) -> bool:
    """Whether tensors of this class are a tracer's, and have no values."""
    return issubclass(kind, Private("torch._subclasses.fake_tensor").FakeTensor)


def put_function_mode(mode: Any, *, on: bool) -> None:
    """Add or remove a function mode, below those that `with` blocks are going to pop."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    stack = [other for other in reversed(stack) if other is not mode]
    if on:  # `set_default_device` insists on the bottom
        default_device = Private("torch.utils._device").DeviceContext
        stack.insert(bool(stack) and isinstance(stack[0], default_device), mode)
    for one in stack:
        _C._push_on_torch_function_stack(one)
