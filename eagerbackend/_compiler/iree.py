"""Drives IREE's compiler, inside a compiler process."""

import ctypes
import functools
import re
from collections.abc import Sequence

from iree.compiler.api import ctypes_dl as api

from eagerbackend._codegen import gpu, module
from eagerbackend._core.kernel import GPU_WORKGROUP, KEEPS_NAN, Kernel
from eagerbackend._core.target import Target

_FLAGS = ("--iree-input-demote-f64-to-f32=false", "--iree-vm-bytecode-module-strip-source-map")


def compile_kernels(kernels: Sequence[Kernel], target: Target) -> list[bytes]:
    """Each binary is a position, in one byte, and then the module that all of them share."""
    text, needs = module.for_iree(kernels, target, _target_attribute(target))
    # The module is written at the HAL level, so the tensor phases have nothing to do.
    if target.backend == "vulkan":
        spirv = _run(text, _FLAGS, start="executable-sources", stop="executable-targets").decode()
        spirv = _with_exact_arithmetic(_with_valid_version(spirv))
        spirv = _keeping_nan(spirv) if KEEPS_NAN in target.features else spirv
        shared = _run(spirv, _FLAGS, start="executable-targets")
    else:
        shared = _run(text, _FLAGS, start="executable-sources")
    if target.backend == "cuda":
        shared = _ptx_in(shared, needs)
    return [bytes([position]) + shared for position in range(len(kernels))]


def _ptx_in(compiled: bytes, needs: Sequence[gpu.Needs]) -> bytes:
    """With comments that say how to launch each kernel."""
    (ptx,) = re.findall(rb"\.version \d[^\0]*", compiled)
    note = b"// kernel%d takes %d threads and %d bytes\n"
    return ptx + b"".join(note % (n, own.threads, own.nbytes) for n, own in enumerate(needs))


def _with_valid_version(spirv: str) -> str:
    """IREE lists buffers in an entry point's interface, which SPIR-V allows only from 1.4."""
    return re.sub(r"#spirv\.vce<v1\.[0-3]", "#spirv.vce<v1.4", spirv)


def _with_exact_arithmetic(spirv: str) -> str:
    """Unless told otherwise, a Vulkan driver may contract, reassociate, and fold `x * 0`."""
    arithmetic = r"(= spirv\.(?:FAdd|FSub|FMul|FDiv|FNegate|GL\.Fma) [%\w, ]+?) : "
    return re.sub(arithmetic, r"\1 {no_contraction} : ", spirv)


def _keeping_nan(spirv: str) -> str:
    """Unless asked not to, a driver may assume that NaN and infinity never occur."""
    mode = "SignedZeroInfNanPreserve"

    def change(module: re.Match[str]) -> str:
        widths = (32, 64) if "Float64" in module[2] else (32,)
        more = "".join(f'spirv.ExecutionMode \\1 "{mode}", {bits}\n' for bits in widths)
        body = re.sub(r'spirv\.ExecutionMode (@\w+) "LocalSize"', more + r"\g<0>", module[3])
        return f"{module[1]}{mode}, {module[2]}{body}"

    start = r"(spirv\.module \w+ \w+ requires #spirv\.vce<v[\d.]+, \[)"
    return re.sub(start + r"([^\]]*)(.*?)(?=spirv\.module|\Z)", change, spirv, flags=re.DOTALL)


_VULKAN_TYPES = {  # capabilities, arithmetic, storage
    "i8": ("cap:Int8,cap:StorageBuffer8BitAccess", "int8", "b8"),
    "i16": ("cap:Int16,cap:StorageBuffer16BitAccess", "int16", "b16"),
    "i64": ("cap:Int64", "int64", "b64"),
    "f64": ("cap:Float64", "fp64", "b64"),
}


def _vulkan_attribute(target: Target) -> str:
    """Only the types that the device reported. IREE's default target corrupts narrow types."""
    types = (row for name, row in _VULKAN_TYPES.items() if name in target.features)
    rows = [("cap:Shader", "fp32|int32", "b32"), *types]
    capabilities, compute, storage = map(dict.fromkeys, zip(*rows, strict=True))
    return f"""#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {{
        iree_codegen.target_info = #iree_gpu.target<
            arch = "", features = "spirv:v1.6,{",".join(capabilities)}", wgp = <
            compute = {"|".join(compute)}, storage = {"|".join(storage)}, subgroup = none,
            subgroup_size_choices = [32], max_workgroup_sizes = [{GPU_WORKGROUP}, 1, 1],
            max_thread_count_per_workgroup = {GPU_WORKGROUP},
            max_workgroup_memory_bytes = {target.workgroup_bytes},
            max_workgroup_counts = [65535, 65535, 65535]>>}}>"""


@functools.cache
def _target_attribute(target: Target) -> str:
    if target.backend == "vulkan":
        return _vulkan_attribute(target)
    flags = {
        "cpu": (
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-cpu={target.arch if '-v' in target.arch else 'host'}",
            "--iree-llvmcpu-debug-symbols=false",
        ),
        "cuda": ("--iree-hal-target-device=cuda", f"--iree-cuda-target={target.arch}"),
    }[target.backend]
    text = _run("util.func public @f() { util.return }", flags, stop="flow").decode()
    found = re.search(r"(#hal\.executable\.target<.*>)\]> : !hal\.device", text)
    assert found, text
    return found[1].replace("{cpu =", '{ukernels = "none", link_ukernel_bitcode = false, cpu =')


@functools.cache
def _keep_executables_apart() -> None:
    """No session takes this flag, and the Python API does not wrap the call for the process."""
    flags = (ctypes.c_char_p * 2)(b"iree", b"--iree-hal-link-executables=false")
    api._dylib.ireeCompilerSetupGlobalCL(len(flags), flags, b"", ctypes.c_bool(False))


def _run(text: str, flags: tuple[str, ...], start: str = "", stop: str = "") -> bytes:
    _keep_executables_apart()
    session = api.Session()
    session.set_flags(*flags)
    invocation = session.invocation()
    invocation.enable_console_diagnostics()
    for phase, setter in ((start, "From"), (stop, "To")):
        if phase:  # the Python API wraps neither call
            call = getattr(api._dylib, f"ireeCompilerInvocationSetCompile{setter}Phase")
            call.argtypes = [ctypes.c_void_p, ctypes.c_char_p]
            call(invocation._inv_p, phase.encode())
    source = api.Source.wrap_buffer(session, text.encode() + b"\0")
    if not (invocation.parse_source(source) and invocation.execute()):
        raise RuntimeError("IREE rejected the kernel")
    output = api.Output.open_membuffer()
    if stop:
        invocation.output_ir(output)
    else:
        invocation.output_vm_bytecode(output)
    return bytes(output.map_memory())
