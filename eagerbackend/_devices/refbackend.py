"""The "refbackend" device: MLIR's ExecutionEngine and the C math library, with no IREE."""

import ctypes
from typing import Any

from eagerbackend._core.kernel import Kernel
from eagerbackend._devices import targets
from eagerbackend._devices.device import Launcher
from eagerbackend._devices.host import HostDevice, launcher


class ReferenceDevice(HostDevice):
    def __init__(self, index: int) -> None:
        super().__init__("refbackend", index)
        self.target = targets.reference()

    def load(self, binary: bytes, kernel: Kernel) -> Launcher:
        from torch_mlir import execution_engine, ir

        with ir.Context():
            engine = execution_engine.ExecutionEngine(ir.Module.parse(binary.decode()), opt_level=1)
        # The engine's entry points take an array of pointers to their arguments.
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.raw_lookup("kernel"))

        def run(parameters: Any, groups: int, _keep_loaded: object = engine) -> None:
            for group in range(groups):
                values = (ctypes.c_int64 * 3)(ctypes.addressof(parameters), group, parameters[-1])
                first = ctypes.addressof(values)
                function((ctypes.c_void_p * 3)(first, first + 8, first + 16))

        return launcher(kernel, run)
