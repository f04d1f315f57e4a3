"""Torch's private APIs for modules, optimizers, autograd's engine and device registration."""

import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from eagerbackend._core.torch_version import Private
from eagerbackend._core.wrapping import Function, around

_C, _pytree = Private("torch._C"), Private("torch.utils._pytree")


def foreach_type_lists() -> list[Any]:
    """The lists of tensor types for which optimizers and clipping choose `_foreach_` ops."""
    modules = "torch.optim.optimizer", "torch.utils._foreach_utils"
    return [Private(module)._foreach_supported_types for module in modules]


def distributed_bookkeeping() -> list[tuple[Any, str]]:
    """The parts of `DistributedDataParallel` that make tensors in C++ and read their memory."""
    dist: Any = torch.distributed
    if not dist.is_available():
        return []
    reducer = [(dist.Reducer, "__init__"), (dist.Reducer, "_rebuild_buckets")]
    return [(dist, "_verify_params_across_processes"), *reducer]


def map_nested_tensors(change: Callable[[torch.Tensor], Any], nested: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, change, nested)


def flatten_nested(nested: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves of tuples, lists and dicts, and what puts others in their places."""
    leaves, structure = _pytree.tree_flatten(nested)
    return leaves, structure.unflatten


def named_layers(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """Unlike `named_children`, with a layer that is used twice in both places."""
    return list(module._modules.items())


def own_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """Its parameters and buffers, even if it is only half made."""
    tables = (vars(module).get(kind, {}) for kind in ("_parameters", "_buffers"))
    return [t for table in tables for t in table.values() if t is not None]


def replica_of(module: Any, copy: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A shallow copy of a tree of modules, with a `copy` of each parameter and buffer."""
    replicas = {part: part._replicate_for_data_parallel() for part in module.modules()}
    for part, replica in replicas.items():
        replica._modules = {name: replicas.get(child) for name, child in part._modules.items()}
        for kind in ("_parameters", "_buffers"):
            tensors = getattr(part, kind).items()
            setattr(replica, kind, {name: t if t is None else copy(t) for name, t in tensors})
    return replicas[module]


def spare_device_type_owner() -> str | None:
    name = _C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else str(name)


def name_spare_device_type(name: str, *, with_stand_ins: bool) -> None:
    """The stand-ins are a guard and hooks in Python, which know of one device and no events."""
    torch.utils.rename_privateuse1_backend(name)
    torch.utils.generate_methods_for_privateuse1_backend()
    if with_stand_ins:
        source = Private("torch.utils.backend_registration")
        _C._acc.register_python_privateuseone_hook(source._DummyPrivateUse1Hook())
        _C._acc.register_python_privateuseone_device_guard(source._DummyDeviceGuard())


def register_device_module(name: str, module: Any) -> None:
    Private("torch")._register_device_module(name, module)


def private_device_functions(init: Function, exchange: Function) -> dict[str, Any]:
    """What torch's own code looks for in a device's module."""
    return {
        "_lazy_init": init,
        "_is_in_bad_fork": lambda: False,
        "_exchange_device": exchange,
        "_maybe_exchange_device": lambda index: exchange(index),  # dynamo refuses one for both
    }


CUDA_IN_USE = {"_initialized": True}  # or a checkpoint would not save the devices' generators


def postponed_cuda_seeds() -> list[Function]:
    """The calls of `torch.cuda.manual_seed` and its kin that wait for a device, in order."""
    waiting = Private("torch.cuda")._lazy_seed_tracker.get_calls()
    return [call for call, _ in filter(None, waiting)]


def serve_copies_between_devices(**calls: Function) -> None:
    for name, call in calls.items():
        setattr(torch._C, f"_{name}", call)


def replica_runner() -> tuple[Any, str]:
    """What `nn.DataParallel` gives its replicas to."""
    return sys.modules["torch.nn.parallel.data_parallel"], "parallel_apply"


def process_group_parts() -> list[tuple[Any, str]]:
    """What makes a group, what chooses its timeout, and what logs the times of DDP's steps."""
    dist: Any = torch.distributed
    names = "_new_process_group_helper", "_get_default_timeout"
    return [
        *((dist.distributed_c10d, n) for n in names),
        (dist.Logger, "set_runtime_stats_and_log"),
    ]


def share_attention_switches() -> None:
    """Have the switches of all NVIDIA's fused kernels stand for the CPU's one. The unfused form
    stays on, for the calls that they take and it does not."""
    names = "flash", "mem_efficient", "cudnn", "math"
    wanted = {name: getattr(_C, f"_get_{name}_sdp_enabled")() for name in names}
    allow_fused = _C._set_sdp_use_flash

    def switch(name: str, is_on: bool) -> None:
        wanted[name] = is_on
        allow_fused(any(wanted[fused] for fused in names[:-1]))

    _C._set_sdp_use_math(True)
    for name in names:
        setattr(torch._C, f"_get_{name}_sdp_enabled", functools.partial(wanted.get, name))
        setattr(torch._C, f"_set_sdp_use_{name}", functools.partial(switch, name))


def keep_torchscript_from_gpu_compilers() -> None:
    _C._jit_override_can_fuse_on_gpu(False)


def wrap_module_conversion(wrap: Callable[[Any], Any]) -> None:
    """Have `Module.to` and its kin use ``wrap(convert)`` where they would use ``convert``."""
    original = Private("torch.nn", "Module")._apply

    def apply(self: Any, fn: Any, recurse: bool = True) -> Any:
        if not hasattr(fn, "is_wrapped"):  # children are handed the wrapped one
            fn = wrap(fn)
            fn.is_wrapped = True
        return original(self, fn, recurse)

    torch.nn.Module._apply = apply  # type: ignore[method-assign]


def wrap_backward_engine(body: Function) -> None:
    """Its first argument is the roots. `backward` gives it ``accumulate_grad=True``."""
    run = Private("torch.autograd")._engine_run_backward
    vars(torch.autograd).update(_engine_run_backward=around(run, body))


def checkpoint_readers() -> list[tuple[Any, str]]:
    """What `torch.load` calls for each format, however it was itself imported."""
    return [(torch.serialization, "_load"), (torch.serialization, "_legacy_load")]


STORAGE_FILE_READER = "_set_from_file"


def zip_checkpoint_parts() -> list[tuple[Any, str]]:
    """What writes an open archive, what reads one, and what makes the reader's placing function."""
    return [(torch.serialization, name) for name in ("_save", "_load", "_get_restore_location")]


def watch_restored_storages(notice: Callable[[Any], None]) -> None:
    """Have `torch.load` call `notice` with each storage that it has put in its final place."""
    choose = Private("torch.serialization")._get_restore_location

    def choose_and_watch(map_location: Any) -> Any:
        restore = choose(map_location)

        def restore_and_notice(storage: Any, location: str) -> Any:
            restored = restore(storage, location)
            notice(getattr(restored, "_untyped_storage", restored))
            return restored

        return restore_and_notice

    torch.serialization._get_restore_location = choose_and_watch


def fix_factory_list() -> None:
    """`set_default_device` lists the factories on first use, and must not find our wrappers."""
    Private("torch.utils._device")._device_constructors()


def data_loader_parts() -> tuple[tuple[Any, str], tuple[Any, str]]:
    """What starts a data loader's workers, and what each of them runs."""
    starter = Private("torch.utils.data.dataloader")._MultiProcessingDataLoaderIter
    return (starter, "__init__"), (Private("torch.utils.data._utils").worker, "_worker_loop")


def collate_functions() -> dict[Any, Callable[..., Any]]:
    """How a data loader joins samples, by their class."""
    return Private("torch.utils.data._utils.collate").default_collate_fn_map


def serve_accelerator_calls(calls: dict[str, Callable[..., Any]]) -> None:
    """Answer `torch.accelerator`, whose C++ side a Python backend cannot implement."""
    for name, call in calls.items():
        setattr(torch._C, f"_accelerator_{name}", call)


def stream_fields(index: int, stream_id: int) -> dict[str, int]:
    """What makes a `torch.Stream` of torch's accelerator."""
    kinds = _C._autograd.DeviceType
    kind = kinds.CUDA if spare_device_type_owner() is None else kinds.PrivateUse1
    return {"stream_id": stream_id, "device_index": index, "device_type": int(kind)}


# Tracers call `untyped_storage` and `data_ptr` to find aliases, and keep neither.
INSPECTING_MODULES = (
    "torch._dynamo.", "torch._export.", "torch._higher_order_ops.", "torch._subclasses.",
    "torch.export.", "torch.fx.", "torch.onnx.",
)  # fmt: skip
# The rest are (module, class or "", function). These take tensors to code that reads memory itself.
GENERATED_CODE_CALLS = (
    ("torch._inductor.output_code", "CompiledFxGraph", "__call__"),
    ("torch.export.pt2_archive._package", "AOTICompiledModel", "__call__"),
)
CODE_GENERATOR = "torch._inductor.compile_fx", "", "_compile_fx_inner"
# These run ops from C++, and then read the results' memory.
CPP_GRAPH_PASSES = (
    ("torch.onnx._internal.torchscript_exporter.utils", "", "_export"),
    ("torch.jit._trace", "", "_trace_impl"),
    ("torch.jit" if hasattr(torch.jit, "trace_module") else "torch.jit._trace", "", "trace_module"),
    ("torch.jit", "", "_get_trace_graph"),
    ("torch._C", "Graph", "__repr__"),
    ("torch._C", "Graph", "str"),
    ("torch._C", "Node", "__repr__"),
)


def trace_convolutions() -> torch.library.Library:
    """TorchScript records only the op inside `convolution`, which Python dispatch hides from it.

    The override lasts as long as the returned object.
    """

    def convolution(*args: Any) -> torch.Tensor:
        cudnn: Any = torch.backends.cudnn
        is_exact = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        flags = cudnn.benchmark, is_exact, cudnn.enabled, cudnn.conv.fp32_precision == "tf32"
        return Private("torch")._convolution(*args, *flags)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        library.impl("convolution", convolution, "Tracer")
    return library


def plain_type_adapters(kind: type) -> dict[str, Callable[[Any], None]]:
    """For each module that tells plain tensors by their class, what makes it accept `kind`."""

    def proxies(module: Any) -> None:
        module.HANDLED_TYPES += (kind,)

    def fakes(module: Any) -> None:
        convert = module.FakeTensorConverter.from_real_tensor

        def from_real_tensor(self: Any, fake_mode: Any, t: Any, *args: Any, **kwargs: Any) -> Any:
            fake = convert(self, fake_mode, t, *args, **kwargs)
            if type(t) is kind and isinstance(t, torch.nn.Parameter):
                fake._is_param = True
            return fake

        module.FakeTensorConverter.from_real_tensor = from_real_tensor

    def dynamo(module: Any) -> None:
        wrap, infer = module.VariableBuilder._wrap, module.infer_subclass_type

        def wrap_value(self: Any, value: Any) -> Any:
            return self.wrap_tensor(value) if type(value) is kind else wrap(self, value)

        module.VariableBuilder._wrap = wrap_value
        module.infer_subclass_type = lambda value: None if type(value) is kind else infer(value)
        module.config.traceable_tensor_subclasses.add(kind)

    def skip_package(module: Any) -> None:
        module.SKIP_DIRS.append(f"{Path(__file__).parents[1].as_posix()}/")
        module._recompile_re()

    return {
        "torch._dynamo.trace_rules": skip_package,
        "torch.fx.experimental.proxy_tensor": proxies,
        "torch._subclasses.fake_tensor": fakes,
        "torch._dynamo.variables.builder": dynamo,
    }


INDUCTOR_ENTRY = "torch._inductor.compile_fx", "compile_fx"
FLEX_ATTENTION_DEVICE_CHECK = "torch.nn.attention.flex_attention", "_validate_device"


def untraced_compile_adapters(backends: tuple[str, ...]) -> dict[str, Callable[[Any], None]]:
    """For each module, what makes functions that were compiled with `backends` run as they are."""

    def frames(module: Any) -> None:
        choose = module._callback_from_stance  # asked at each call; None is no tracing

        def callback_for(callback: Any) -> Any:
            chosen = backend = choose(callback)
            while hasattr(backend, "_torchdynamo_orig_backend"):
                backend = backend._torchdynamo_orig_backend
            backend = getattr(backend, "compiler_fn", backend)
            name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", None)
            is_torchs = getattr(backend, "__module__", "").partition(".")[0] == "torch"
            return None if is_torchs and name in backends else chosen

        module._callback_from_stance = callback_for
        module.set_fullgraph_compiled_frame_count = lambda count: -1  # `fullgraph` wants a frame
        # `torch.compiler.reset` imports these wherever there is a CUDA device.
        vars(torch._C).setdefault("_cuda_CUDAAllocator_AllocatorState", object)
        vars(torch._C).setdefault("_set_cached_tensors_enabled", lambda enabled: None)

    def flex_attention(module: Any) -> None:
        module._WARNINGS_SHOWN.add("flex_attention_performance")  # its advice is to compile

    return {"torch._dynamo.eval_frame": frames, FLEX_ATTENTION_DEVICE_CHECK[0]: flex_attention}


def packed_weight(layer: Any) -> Any:
    """The object that holds the weight and the bias of one of `torch.ao`'s linear layers."""
    return layer._modules["_packed_params"]._packed_params
