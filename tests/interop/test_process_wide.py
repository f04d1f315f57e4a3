"""A process-wide backend reaches new threads and children, and leaves data loaders alone."""

import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import eagerbackend as eb
from tests.support import run_python

# It never imports the package, as an unmodified script does not.
SCRIPT = """
import concurrent.futures, multiprocessing, subprocess, sys, torch

def where(*_):
    package = sys.modules.get("eagerbackend")
    (torch.ones(4) + 1).tolist()
    return str(package and package.get_backend())

if __name__ == "__main__" and sys.argv[1:]:
    print(where())
elif __name__ == "__main__":
    with concurrent.futures.ThreadPoolExecutor() as pool:
        print(pool.submit(where).result(), flush=True)
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(where), flush=True)
    subprocess.run([sys.executable, __file__, "child"], check=True)
    print(*torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=where, multiprocessing_context="spawn"
    ))
"""


@pytest.fixture(autouse=True)
def no_choice_is_left():
    before = dict(os.environ)
    yield
    eb.set_backend(None, process_wide=True)
    assert os.environ.get("PYTHONPATH", "") == before.get("PYTHONPATH", "")
    assert "EAGERBACKEND_DEVICE" not in os.environ


def where(*_):
    return str(eb.device_of(torch.ones(4) + 1))


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.filterwarnings("ignore:.*computes on native torch")
def test_only_a_process_wide_choice_reaches_threads():
    eb.set_backend("cpu:1")
    assert (where(), in_thread(where)) == ("cpu:1", "None")
    eb.set_backend("cpu:2", process_wide=True)
    assert (where(), in_thread(where), in_thread(lambda: in_thread(where))) == ("cpu:2",) * 3
    assert in_thread(lambda: (torch.ones(4) + 1).tolist()) == [2] * 4
    assert eb.stats().compiled_ops >= 2
    assert in_thread(lambda: eb.set_backend("cpu:1") or where()) == "cpu:1"
    eb.set_backend(None)
    assert (where(), in_thread(where)) == ("None", "cpu:2")


def test_threads_that_compute_natively_are_reported_once():
    done = run_python(
        code="""
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from torch.utils._python_dispatch import _get_current_dispatch_mode

        def in_pool(work):
            with ThreadPoolExecutor(2) as pool:
                return [job.result() for job in [pool.submit(work) for _ in range(4)]][-1]

        def compute():
            return (torch.ones(2, 2) @ torch.ones(2, 2)).tolist(), _get_current_dispatch_mode()

        eb.set_backend("cpu")
        ours = torch.ones(4)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        in_pool(lambda: sum(range(9)))
        in_pool(lambda: torch.stack([torch.zeros(2)] * 2).t().half().contiguous())
        in_pool(lambda: (ours + 1).tolist())
        in_pool(eb.backend(None)(compute))
        in_pool(eb.backend("cpu")(compute))
        print("so far", file=sys.stderr)
        print(in_pool(compute), in_pool(compute))
        """
    )
    assert done.stderr.startswith("so far\n") and done.stderr.count("process_wide=True") == 1
    assert done.stdout.split(") (") == [
        "([[2.0, 2.0], [2.0, 2.0]], None",
        "[[2.0, 2.0], [2.0, 2.0]], None)\n",
    ]


def test_running_threads_follow_a_later_choice():
    eb.set_backend("cpu:1", process_wide=True)
    with ThreadPoolExecutor(1) as pool:
        seen = [pool.submit(where).result()]
        for device in ("cpu:2", None):
            eb.set_backend(device, process_wide=True)
            seen.append(pool.submit(where).result())
    assert seen == ["cpu:1", "cpu:2", "None"]


def test_thread_subclasses_inherit():
    answers = queue.Queue()

    class Worker(threading.Thread):
        def run(self):
            answers.put(where())

    eb.set_backend("cpu:1", process_wide=True)
    Worker(daemon=True).start()
    assert answers.get(timeout=60) == "cpu:1"


def test_forked_loader_workers_and_their_threads_stay_native():
    eb.set_backend("cpu", process_wide=True)
    loader = DataLoader([0], num_workers=1, collate_fn=lambda _: (where(), in_thread(where)))
    assert list(loader) == [("None", "None")]


@pytest.mark.long
def test_run_reaches_threads_and_children(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = run_python("-m", "eagerbackend", "run", "--device", "cpu:1", script)
    assert done.stdout.split() == [*["cpu:1"] * 4, "None"] and not done.stderr


def test_run_counts_what_only_a_child_did(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import subprocess, sys\n"
        "subprocess.run([sys.executable, '-c', 'import torch; (torch.ones(2) + 1).tolist()'])"
    )
    report = run_python("-m", "eagerbackend", "run", "--stats", script).stderr
    assert report.split()[:3] == ["compiled", "ops", "2"] and "warning" not in report


def test_run_warns_when_it_saw_no_op(tmp_path):
    (script := tmp_path / "script.py").write_text("import torch")
    assert "no torch op was seen" in run_python("-m", "eagerbackend", "run", script).stderr


def test_the_variable_chooses_at_import():
    run_python(code="assert str(eb.get_backend()) == 'cpu:3'", EAGERBACKEND_DEVICE="cpu:3")


def test_children_keep_their_own_start_up_file(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        eb.set_backend("cpu", process_wide=True)
        code = "import sys; print('torch' in sys.modules)"
        done = run_python("-c", code, PYTHONPATH=os.environ["PYTHONPATH"])
    assert done.stdout.split() == ["mine", "False"]
