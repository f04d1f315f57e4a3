"""What each operating system has to pass: the command, its child processes and its files."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time

import psutil
import torch

import eagerbackend as eb
from eagerbackend._core import system
from tests.support import (
    DEVICES,
    ROOT,
    require_device,
    run_python,
)

COMMAND = "-m", "eagerbackend"


def test_a_script_for_nvidia():
    options = "--as-cuda", "--device", require_device(DEVICES[-1]), "--stats"
    done = run_python(*COMMAND, "run", *options, ROOT / "examples/cuda_script.py", timeout=900)
    assert re.search(r"launches +[1-9]", done.stderr) and "Warning" not in done.stderr


SCRIPT = """
import torch

if __name__ == "__main__":
    data = torch.arange(32.0).view(8, 4)
    for batch in torch.utils.data.DataLoader(data, batch_size=8, num_workers=1):
        print(round((batch.sin() * 2).sum().item(), 3))
"""


def test_the_command(device, tmp_path):
    script, bundle, page = (tmp_path / f"мой 脚本.{end}" for end in ("py", "ebundle", "html"))
    script.write_text(SCRIPT)
    run_python(*COMMAND, "bundle", "--target", device, "-o", bundle, script)
    options = "--device", device, "--bundle", bundle, "--stats", "--report-file", page
    done = run_python(*COMMAND, "run", *options, script, EAGERBACKEND_CACHE_DIR=tmp_path)
    assert done.stdout == f"{torch.arange(32.0).sin().sum() * 2:.3f}\n"
    assert re.search(r"launches +[1-9].*\ncompiles +0", done.stderr)
    assert script.name in page.read_text("utf-8")


def test_comparing_a_script(tmp_path):
    (script := tmp_path / "a script.py").write_text(
        "import torch\nprint(torch.ones(3).exp().sum())"
    )
    printed = run_python(*COMMAND, "compare", script).stdout
    assert "The output agrees" in printed and re.search(r"[1-9]\d\d MiB", printed)


def test_only_a_console_is_a_terminal():
    with open(os.devnull, "w") as nowhere:  # which says on Windows that it is one
        assert not system.is_terminal(nowhere)


def test_a_driver_reports_its_memory(device):
    assert (eb.memory_info(device).driver_total or 0) >= (device != "cpu") << 28


def test_the_installed_command_prints_any_path(tmp_path):
    command = shutil.which("eagerbackend", path=sysconfig.get_path("scripts"))
    elsewhere = os.environ | {"EAGERBACKEND_CACHE_DIR": str(tmp_path / "ядра")}
    assert b": 0 kernels" in subprocess.check_output([command, "cache"], env=elsewhere)
    printed = subprocess.check_output([command, "info"])
    assert all(f"{device}:0".encode() in printed for device in DEVICES)


def test_no_compiler_or_temporary_file_outlasts_a_killed_program(tmp_path):
    (scratch := tmp_path / "temp").mkdir()
    code = "import torch, eagerbackend as eb; input(f'{eb.Tensor(torch.ones(1)).exp()}\\n')"
    places = {"TMPDIR": str(scratch), "EAGERBACKEND_CACHE_DIR": str(tmp_path)}
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | places, **pipes
    ) as program:
        program.stdout.readline()
        helpers = psutil.Process(program.pid).children(recursive=True)
        assert helpers and list(scratch.glob("eagerbackend*"))
        program.kill()
    deadline = time.monotonic() + 30
    while list(scratch.glob("eagerbackend*")) or any(map(is_at_work, helpers)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_at_work(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
