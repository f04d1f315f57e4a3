"""The "refbackend" device: MLIR's ExecutionEngine and the C math library, with no IREE."""

import ctypes
import re
from typing import Any

from eagerbackend._core import system
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.kernel import SCHEDULE_WORDS, Kernel
from eagerbackend._devices import targets
from eagerbackend._devices.host import HostDevice


class ReferenceDevice(HostDevice):
    def __init__(self, index: int) -> None:
        super().__init__("refbackend", index, targets.reference())

    def load(self, binary: bytes, kernel: Kernel) -> Any:
        from torch_mlir import execution_engine, ir

        with ir.Context():
            engine = execution_engine.ExecutionEngine(ir.Module.parse(binary.decode()), opt_level=1)
        # It would take these from any library that has them, such as Windows' old `msvcrt`.
        library = ctypes.CDLL(system.MATH_LIBRARY)
        for name in re.findall(r"llvm\.func (?:private )?@(\w+)", binary.decode()):
            if function := getattr(library, name, None):
                engine.raw_register_runtime(name, ctypes.cast(function, ctypes.c_void_p))
        # The engine's entry points take an array of pointers to their arguments.
        words = (ctypes.c_uint64 * SCHEDULE_WORDS)()
        arguments = ctypes.pointer(ctypes.pointer(ctypes.pointer(words)))
        if not (entry := engine.raw_lookup("kernel")):
            raise NoKernel("the compiler failed (the C library lacks a function)")
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry)(arguments)
        return self.code_at(words[-1], engine)
