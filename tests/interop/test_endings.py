"""What works while a program ends, and that nothing of ours outlasts it."""

import errno
import os
import tempfile
import time

import pytest
import torch

import eagerbackend as eb
from eagerbackend._compiler import process_group, workers
from tests.support import never_seen, processes_with, run_python

# It leaves a compile and the build of the C++ module unfinished, and has a forked child.
BUSY = """
import os, time, warnings
from eagerbackend._compiler import extension
extension._DELAY_SECONDS = 0
warnings.filterwarnings("ignore", ".*multi-threaded")
x = eb.Tensor(torch.ones(3))
for _ in range(700):
    x = x.detach()
(x + 1).tolist()
eb.configure(compile="background")
x.tanh().tolist()
if os.fork() == 0:
    os.closerange(1, 3)
    while os.path.exists(os.environ["TMPDIR"]):
        time.sleep(0.1)
    os._exit(0)
"""


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_no_process_or_temporary_file_is_left(ending, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    places = {
        "TMPDIR": scratch,
        "EAGERBACKEND_CACHE_DIR": tmp_path,
        "TORCH_EXTENSIONS_DIR": tmp_path,
    }
    endless = {"CXX": "sh -c 'sleep 600; :'", "EAGERBACKEND_FAST_PATH": 1}
    done = run_python(code=BUSY + ending, check=False, **places, **endless)
    assert not done.stderr
    deadline = time.monotonic() + (0 if ending == "pass" else 60)
    while len(left := processes_with(tmp_path)) > 1:  # the child is the program's own
        assert time.monotonic() < deadline, left
        time.sleep(0.1)
    assert len(left) == 1 and not list(tmp_path.glob("*/scratch*"))
    scratch.rmdir()


def test_a_removed_cache_folder_stays_removed(tmp_path):
    code = f"""
        import shutil, tempfile
        x = eb.Tensor(torch.ones(3))
        with tempfile.TemporaryDirectory(dir={str(tmp_path)!r}) as folder:
            eb.configure(cache_dir=folder)
            pending = x.sin()
        pending.tolist()
        eb.configure(cache_dir=folder + "/made/by/us", compile="background")
        x.cos().tolist()
        shutil.rmtree(folder)
        eb.configure(compile="wait")
        x.cos().tolist(), x.tan().tolist()
        eb.configure(compile="background")
        x.exp().tolist()
        print(eb.stats().compiles, eb.stats().launches)
    """
    done = run_python(code=code)
    assert (done.stdout, done.stderr, os.listdir(tmp_path)) == ("4 3\n", "", [])


@pytest.mark.parametrize(
    "start",
    [
        "eb.set_backend('cpu'); x = torch.ones(30)",
        "x = eb.Tensor(torch.ones(30))",
        "eb.register_torch_devices(['cpu']); x = torch.ones(30, device='iree')",
    ],
    ids=["mode", "subclass", "iree"],
)
def test_an_exit_handler_older_than_torch_runs_new_kernels(start, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""if True:
        import atexit

        @atexit.register
        def summarise():
            with eb.configure(strict=True, kernel_random=True):
                y = (x.erf() * x.cos() + torch.rand_like(x).floor()).sum()
                print(round(y.item(), 3), eb.stats().compiles > 0)

        import torch, eagerbackend as eb
        {start}
    """)
    done = run_python(script, EAGERBACKEND_CACHE_DIR=tmp_path)
    assert (done.stdout, done.stderr) == ("13.659 True\n", "")
    assert not processes_with(tmp_path)


@pytest.mark.filterwarnings("ignore:the compiler could not run")
def test_a_full_disk_is_named_as_the_cause(cold, monkeypatch):
    monkeypatch.setattr(workers, "_pool", workers._Pool())
    monkeypatch.setattr(process_group, "_COMMAND", ["false"])
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115
    assert never_seen(eb.Tensor(torch.ones(3))).tolist() == [0, 0, 0]
    reason = eb.stats().fallback_reasons["aten.abs.default"]
    assert f"{os.strerror(errno.ENOSPC)} in {tempfile.gettempdir()}" in reason
