"""The compiler process. Given a scratch folder, it answers pickled requests on its standard streams
until they close. Without one, it compiles what a program left unfinished, for the cache."""

import contextlib
import fcntl
import math
import os
import pickle
import shutil
import signal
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


def _finish(folder: Path, work: list[Any], most_kernels: int, time_limit: float) -> None:
    from eagerbackend._compiler import disk_cache

    # If another is at work, it has probably been left the same kernels.
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    while folder.exists() and (work := [w for w in work if not disk_cache.read(folder, w[0])]):
        taken = [one for one in work if one[3] == work[0][3]][:most_kernels]
        work = [one for one in work if one not in taken]
        keys, kernels, targets, _ = zip(*taken, strict=True)
        signal.alarm(math.ceil(time_limit))
        with contextlib.suppress(RuntimeError):  # the next program that needs them is told why
            for key, binary in zip(keys, _answer("compile", [*kernels], targets[0]), strict=True):
                if folder.exists():
                    disk_cache.write(folder, key, binary)


def main() -> None:
    # A bare package in place of the real one, whose import of torch would cost seconds.
    package = types.ModuleType("eagerbackend")
    package.__path__ = [str(Path(__file__).parents[1])]
    sys.modules["eagerbackend"] = package
    sys.setrecursionlimit(100_000)  # payloads are read depth first
    sys.path[:] = pickle.load(sys.stdin.buffer)
    if sys.argv[1:]:
        _serve()
    _finish(*pickle.load(sys.stdin.buffer))


def _serve() -> NoReturn:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing a library prints can reach the replies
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
