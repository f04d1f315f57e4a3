"""The "refbackend" device: MLIR's ExecutionEngine and the C math library, with no IREE."""

import ctypes
from typing import Any

from eagerbackend._core.kernel import Geometry, Target
from eagerbackend._devices.host import HostDevice, Starter


class ReferenceDevice(HostDevice):
    def __init__(self, index: int) -> None:
        super().__init__("refbackend", index)
        self._target = Target("refbackend", "llvm-dialect")

    def _load(self, binary: bytes) -> Any:
        from torch_mlir import execution_engine, ir

        with ir.Context():
            return execution_engine.ExecutionEngine(ir.Module.parse(binary.decode()), opt_level=1)

    def _starter(
        self, executable: Any, parameters: Any, groups: int, geometry: Geometry
    ) -> Starter:
        # The engine's entry points take an array of pointers to their arguments.
        kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(executable.raw_lookup("kernel"))

        def start(_keep_loaded: object = executable) -> None:
            for group in range(groups):
                values = (ctypes.c_int64 * 2)(ctypes.addressof(parameters), group)
                first = ctypes.addressof(values)
                kernel((ctypes.c_void_p * 2)(first, first + 8))

        return Starter(start)
