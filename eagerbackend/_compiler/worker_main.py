"""The compiler process: answers pickled requests on its standard streams until they close."""

import os
import pickle
import shutil
import sys
import traceback
import types
from pathlib import Path
from typing import Any, NoReturn


def _answer(task: str, kernels: list[Any], target: Any) -> list[bytes]:
    from eagerbackend._codegen import linalg, module, torch_dialect

    if task == "explain":
        functions = map(torch_dialect.emit, kernels)
        texts = (f"// torch dialect\n{f.text}\n// linalg\n{linalg.to_linalg(f)}" for f in functions)
        return [text.encode() for text in texts]
    if target.backend == "refbackend":
        return [module.for_execution_engine(kernel).encode() for kernel in kernels]

    from eagerbackend._compiler import iree

    return iree.compile_kernels(kernels, target)


def _leave() -> NoReturn:
    """The program is gone, perhaps without the chance to remove this process's scratch folder."""
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    os._exit(0)


def main() -> None:
    # A bare package in place of the real one, whose import of torch would cost seconds.
    package = types.ModuleType("eagerbackend")
    package.__path__ = [str(Path(__file__).parents[1])]
    sys.modules["eagerbackend"] = package
    sys.setrecursionlimit(100_000)  # payloads are read depth first
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing a library prints can reach the replies
    sys.path[:] = pickle.load(sys.stdin.buffer)
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            _leave()
        reply: list[bytes] | str
        try:
            reply = _answer(*request)
        except Exception as error:
            traceback.print_exc()
            reply = f"{type(error).__name__}: {error}"
        try:
            pickle.dump(reply, replies)
            replies.flush()
        except BrokenPipeError:
            _leave()


if __name__ == "__main__":
    main()
