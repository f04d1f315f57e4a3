"""Drives IREE's compiler, inside a compiler process."""

import ctypes
import functools
import re
from collections.abc import Sequence

from iree.compiler.api import ctypes_dl as api

from eagerbackend._core.kernel import Kernel, Target
from eagerbackend._lowering import module

_FLAGS = ("--iree-input-demote-f64-to-f32=false", "--iree-vm-bytecode-module-strip-source-map")


def compile_kernels(kernels: Sequence[Kernel], target: Target) -> list[bytes]:
    """Each binary is a position, in one byte, and then the module that all of them share."""
    text = module.for_iree(kernels, target, _target_attribute(target))
    # The module is written at the HAL level, so the tensor phases have nothing to do.
    shared = _run(text, _FLAGS, start="executable-sources")
    return [bytes([position]) + shared for position in range(len(kernels))]


@functools.cache
def _target_attribute(target: Target) -> str:
    flags = {
        "cpu": (
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            "--iree-llvmcpu-target-cpu=host",
            "--iree-llvmcpu-debug-symbols=false",
        ),
        "cuda": ("--iree-hal-target-device=cuda", f"--iree-cuda-target={target.arch}"),
    }[target.backend]
    text = _run("util.func public @f() { util.return }", flags, stop="flow").decode()
    found = re.search(r"(#hal\.executable\.target<.*>)\]> : !hal\.device", text)
    assert found, text
    return found[1].replace("{cpu =", '{ukernels = "none", link_ukernel_bitcode = false, cpu =')


def _run(text: str, flags: tuple[str, ...], start: str = "", stop: str = "") -> bytes:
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
