"""Drives IREE's compiler, inside a compiler process."""

import ctypes
import functools
import os
import re
from collections.abc import Sequence

from iree.compiler import _mlir_libs
from iree.compiler.api import ctypes_dl as api

from eagerbackend._codegen import gpu, module
from eagerbackend._core.kernel import EXACT_HALVES, GPU_WORKGROUP, KEEPS_NAN, Kernel
from eagerbackend._core.target import Target

_FLAGS = ("--iree-input-demote-f64-to-f32=false", "--iree-vm-bytecode-module-strip-source-map")
# Our loops need few of IREE's passes, and most of the others take longer to set up than to run.
_TO_LLVM = """hal.executable(hal.executable.variant(builtin.module(
    func.func(canonicalize, cse, convert-scf-to-cf, canonicalize, cse,
        iree-codegen-emulate-narrow-type, canonicalize, cse),
    iree-convert-to-llvm, reconcile-unrealized-casts, iree-llvmcpu-synchronize-symbol-visibility,
    canonicalize, cse, llvm.func(iree-codegen-add-fast-math-flags))))"""
_TO_VM = """iree-util-combine-initializers, iree-vm-conversion{index-bits=64}, vm.module(
    iree-vm-hoist-inlined-rodata, iree-vm-deduplicate-rodata, symbol-dce,
    iree-vm-global-initialization, iree-vm-drop-empty-module-initializers,
    iree-vm-annotate-functions, iree-vm-convert-to-yieldable-calls,
    iree-vm-materialize-ref-discards)"""
# IREE compiles these into each module for a CPU. Optimising them would take some 30 ms.
_NEVER_CALLED = "exp expf fmodf frexpf ldexpf log powf round roundf scalbnf specialcase".split()


def compile_kernels(kernels: Sequence[Kernel], target: Target) -> list[bytes]:
    """Each binary is a position, in one byte, and then the module that all of them share."""
    text, needs = module.for_iree(kernels, target, _target_attribute(target))
    # The module is written at the HAL level, so the tensor phases have nothing to do.
    if target.backend == "vulkan":
        spirv = _run(text, _FLAGS, start="executable-sources", stop="executable-targets").decode()
        spirv = _with_exact_arithmetic(_with_valid_version(spirv))
        spirv = _with_declarations(spirv, target)
        shared = _run(spirv, _FLAGS, start="executable-targets")
    elif target.backend == "cuda":
        shared = _ptx_in(_run(text, _FLAGS, start="executable-sources"), needs)
    else:
        shared = _run(text, _FLAGS, "executable-targets", "hal", before=_TO_LLVM, after=_TO_VM)
    return [bytes([position]) + shared for position in range(len(kernels))]


def _ptx_in(compiled: bytes, needs: Sequence[gpu.Needs]) -> bytes:
    """With comments that say how to launch each kernel."""
    (ptx,) = re.findall(rb"\.version \d[^\0]*", compiled)
    note = b"// kernel%d takes %d threads and %d bytes\n"
    return ptx + b"".join(note % (n, own.threads, own.nbytes) for n, own in enumerate(needs))


def _with_valid_version(spirv: str) -> str:
    """IREE lists buffers in an entry point's interface, which SPIR-V allows only from 1.4. MLIR
    asks for 1.6 with cooperative matrices, which need no more than Vulkan 1.2's 1.5."""
    spirv = spirv.replace("requires #spirv.vce<v1.6", "requires #spirv.vce<v1.5")
    return re.sub(r"#spirv\.vce<v1\.[0-3]", "#spirv.vce<v1.4", spirv)


def _with_exact_arithmetic(spirv: str) -> str:
    """Unless told otherwise, a Vulkan driver may contract, reassociate, and fold `x * 0`."""
    arithmetic = r"(= spirv\.(?:FAdd|FSub|FMul|FDiv|FNegate|GL\.Fma) [%\w, ]+?) : "
    return re.sub(arithmetic, r"\1 {no_contraction} : ", spirv)


def _with_declarations(spirv: str, target: Target) -> str:
    """What MLIR leaves out of each module: the capability for the numbers of subgroups, the memory
    model that cooperative matrices need, and the float controls."""

    def change(module: re.Match[str]) -> str:
        version, listed, body = module.groups()
        capabilities = listed.split(", ") + ["GroupNonUniform"] * ("SubgroupId" in body)
        modes = _float_controls(capabilities, target)
        more = "".join(f'spirv.ExecutionMode \\1 "{mode}", {bits}\n' for mode, bits in modes)
        body = re.sub(r'spirv\.ExecutionMode (@\w+) "LocalSize"', more + r"\g<0>", body)
        model = "Vulkan" if "VulkanMemoryModel" in capabilities else "GLSL450"
        listed = ", ".join(dict.fromkeys([*capabilities, *dict(modes)]))
        return f"spirv.module Logical {model} requires #spirv.vce<{version}, [{listed}{body}"

    start = r"spirv\.module Logical \w+ requires #spirv\.vce<(v[\d.]+), \["
    return re.sub(start + r"([^\]]*)(.*?)(?=spirv\.module|\Z)", change, spirv, flags=re.DOTALL)


def _float_controls(capabilities: list[str], target: Target) -> list[tuple[str, int]]:
    """Unless asked not to, a driver may assume that NaN and infinity never occur, and may convert
    float16 towards zero and without subnormal numbers."""
    if KEEPS_NAN not in target.features:
        return []
    nan = "SignedZeroInfNanPreserve"
    if "Float64" in capabilities:
        return [(nan, 32), (nan, 64)]
    if "Float16" in capabilities and EXACT_HALVES in target.features:
        both = [(mode, bits) for mode in (nan, "RoundingModeRTE") for bits in (16, 32)]
        return [*both, ("DenormPreserve", 16)]
    return [(nan, 32)]


_VULKAN_TYPES = {  # capabilities, arithmetic, storage
    "i8": ("cap:Int8,cap:StorageBuffer8BitAccess", "int8", "b8"),
    "i16": ("cap:Int16,cap:StorageBuffer16BitAccess", "int16", "b16"),
    "i64": ("cap:Int64", "int64", "b64"),
    "f64": ("cap:Float64", "fp64", "b64"),
    EXACT_HALVES: ("cap:Float16", "fp16", "b16"),
}
_SUBGROUPS = "cap:GroupNonUniform,cap:GroupNonUniformShuffle"
_MATRICES = "cap:CooperativeMatrixKHR,cap:VulkanMemoryModel,ext:SPV_KHR_cooperative_matrix"
_MATRIX_TYPES = {
    "f16": "cap:Float16",
    "bf16": "cap:BFloat16TypeKHR,cap:BFloat16CooperativeMatrixKHR,ext:SPV_KHR_bfloat16",
    "i8": "cap:Int8",
}


def _vulkan_attribute(target: Target) -> str:
    """Only the types that the device reported. IREE's default target corrupts narrow types, and it
    folds arithmetic by the range that the size of subgroups leaves for their numbers."""
    types = (row for name, row in _VULKAN_TYPES.items() if name in target.features)
    rows = [("cap:Shader", "fp32|int32", "b32"), *types]
    capabilities, compute, storage = map(dict.fromkeys, zip(*rows, strict=True))
    features = [*capabilities, *[_SUBGROUPS] * bool(target.subgroup_size)]
    features += (f"{_MATRICES},{_MATRIX_TYPES[unit.dtype]}" for unit in target.matrix_units)
    return f"""#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {{
        iree_codegen.target_info = #iree_gpu.target<
            arch = "", features = "spirv:v1.6,{",".join(features)}", wgp = <
            compute = {"|".join(compute)}, storage = {"|".join(storage)}, subgroup = none,
            subgroup_size_choices = [{target.subgroup_size or 32}],
            max_workgroup_sizes = [{GPU_WORKGROUP}, 1, 1],
            max_thread_count_per_workgroup = {GPU_WORKGROUP},
            max_workgroup_memory_bytes = {target.workgroup_bytes},
            max_workgroup_counts = [65535, 65535, 65535]>>}}>"""


_ARM_FEATURES = {"asimd": "+neon", "asimddp": "+dotprod", "atomics": "+lse"}  # by LLVM's names


def _processor_flags(target: Target) -> list[str]:
    """ARM's cores may differ within one machine, so its code is for what all of them have."""
    if target.is_arm:
        features = ",".join(name for own, name in _ARM_FEATURES.items() if own in target.features)
        told = ["triple=aarch64-linux", "cpu=generic", f"cpu-features={features}"]
    else:
        told = ["triple=x86_64-linux", f"cpu={target.arch if '-v' in target.arch else 'host'}"]
    return [f"--iree-llvmcpu-target-{setting}" for setting in told]


@functools.cache
def _target_attribute(target: Target) -> str:
    if target.backend == "vulkan":
        return _vulkan_attribute(target)
    flags = {
        "cpu": (
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            *_processor_flags(target),
            "--iree-llvmcpu-debug-symbols=false",
        ),
        "cuda": ("--iree-hal-target-device=cuda", f"--iree-cuda-target={target.arch}"),
    }[target.backend]
    text = _run("util.func public @f() { util.return }", flags, "start", "flow").decode()
    found = re.search(r"(#hal\.executable\.target<.*>)\]> : !hal\.device", text)
    assert found, text
    return found[1].replace("{cpu =", '{ukernels = "none", link_ukernel_bitcode = false, cpu =')


@functools.cache
def _set_up_process() -> None:
    """No session takes these flags, and the Python API does not wrap the call for the process."""
    # IREE gives the linker's path to a shell, unquoted.
    os.environ["PATH"] = os.pathsep.join([*_mlir_libs.__path__, os.environ.get("PATH", os.defpath)])
    os.environ["IREE_LLVM_EMBEDDED_LINKER_PATH"] = "iree-lld"
    # Our selections follow data, so as branches they would be mispredicted.
    words = ["iree", "--iree-hal-link-executables=false", "--x86-cmov-converter=false"]
    words += (f"--force-attribute={f}:{a}" for f in _NEVER_CALLED for a in ("noinline", "optnone"))
    flags = (ctypes.c_char_p * len(words))(*map(str.encode, words))
    api._dylib.ireeCompilerSetupGlobalCL(len(flags), flags, b"", ctypes.c_bool(False))


def _run(
    text: str, flags: tuple[str, ...], start: str, stop: str = "", before: str = "", after: str = ""
) -> bytes:
    """IREE's phases from `start` to `stop`, between lists of passes."""
    _set_up_process()
    with api.Session() as session, session.invocation() as call:
        session.set_flags(*flags)
        call.enable_console_diagnostics()
        handle = ctypes.c_void_p(call._inv_p)  # the Python API wraps none of these
        api._dylib.ireeCompilerInvocationSetCompileFromPhase(handle, start.encode())
        api._dylib.ireeCompilerInvocationSetCompileToPhase(handle, (stop or "end").encode())
        api._dylib.ireeCompilerInvocationSetVerifyIR(handle, not before)
        source = api.Source.wrap_buffer(session, text.encode() + b"\0")
        passes, output = call.execute_text_pass_pipeline, api.Output.open_membuffer()
        if not (call.parse_source(source) and passes(before) and call.execute() and passes(after)):
            raise RuntimeError("IREE rejected the kernel")
        (call.output_ir if stop and not after else call.output_vm_bytecode)(output)
        return bytes(output.map_memory())
