"""The compiler process. Given a scratch folder, it answers pickled requests on its standard streams
until they close."""

import contextlib
import gc
import importlib
import os
import pickle
import sys
import traceback
import types
from pathlib import Path
from typing import Any


def _answer(task: str, kernels: list[Any], target: Any) -> list[bytes]:
    from eagerbackend._codegen import linalg, module, torch_dialect

    if task == "explain":
        functions = map(torch_dialect.emit, kernels)
        texts = (f"// torch dialect\n{f.text}\n// linalg\n{linalg.to_linalg(f)}" for f in functions)
        return [text.encode() for text in texts]
    if target.backend == "refbackend":
        return [module.for_execution_engine(kernel, target).encode() for kernel in kernels]

    from eagerbackend._compiler import iree

    return iree.compile_kernels(kernels, target)


def main() -> None:
    # A bare package in place of the real one, whose import of torch would cost seconds.
    package = types.ModuleType("eagerbackend")
    package.__path__ = [str(Path(__file__).parents[1])]
    sys.modules["eagerbackend"] = package
    sys.setrecursionlimit(100_000)  # payloads are read depth first
    from eagerbackend._compiler import lifeline

    with lifeline.held(Path(sys.argv[1])):
        sys.path[:] = pickle.load(sys.stdin.buffer)
        _serve()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing a library prints can reach the replies
    gc.disable()  # the imports make many objects, and no garbage
    with contextlib.suppress(Exception):  # a request that needs it gets the error
        importlib.import_module("eagerbackend._compiler.iree")
    gc.freeze()
    gc.enable()
    while True:
        request = pickle.load(sys.stdin.buffer)
        reply: list[bytes] | str
        try:
            reply = _answer(*request)
        except Exception as error:
            traceback.print_exc()
            reply = f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
