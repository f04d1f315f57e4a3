"""The compiler process. It answers each request of its program on its standard output."""

import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eagerbackend._compiler import lifeline

DIAGNOSTICS = "diagnostics"  # the file, in its scratch folder, with all that it prints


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


@contextlib.contextmanager
def _limited_to(seconds: float) -> Iterator[None]:
    """Python's own watchdog needs no GIL, which a compiler that hangs may hold."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def main(scratch: str, seconds: str) -> None:
    sys.setrecursionlimit(100_000)  # payloads are read depth first
    os.chdir(scratch)
    replies = os.fdopen(os.dup(1), "wb")
    with open(DIAGNOSTICS, "ab") as diagnostics:
        for descriptor in (1, 2):  # so that nothing a library prints can reach the replies
            os.dup2(diagnostics.fileno(), descriptor)
    requests = lifeline.messages(Path(scratch))
    gc.disable()  # the imports make many objects, and no garbage
    with _limited_to(float(seconds)), contextlib.suppress(Exception):  # a request gets the error
        importlib.import_module("eagerbackend._compiler.iree")
    gc.freeze()
    gc.enable()
    while True:
        request = requests.get()
        reply: list[bytes] | str
        try:
            with _limited_to(float(seconds)):
                reply = _answer(*request)
        except Exception as error:
            traceback.print_exc()
            reply = f"{type(error).__name__}: {error}"
        try:
            replies.write(pickle.dumps(reply))
            replies.flush()
        except OSError:
            lifeline.end(Path(scratch))
