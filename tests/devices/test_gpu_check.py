"""The folder of `gpu_check --prepare`, replayed on the simulator in a bare environment."""

import importlib.metadata
import os
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests import cuda_simulator, gpu_check, gpu_folder
from tests.support import changing_manifest, run_python

pytestmark = pytest.mark.long
PYTHON = sysconfig.get_python_version()


def link_with_requirements(name, site):
    for distribution in map(importlib.metadata.distribution, gpu_folder.with_requirements(name)):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))


@pytest.fixture(scope="module")
def run_on_gpu_machine(tmp_path_factory):
    """It has torch, numpy and a driver, and no compiler of kernels, cache or model library."""
    root = tmp_path_factory.mktemp("machine")
    venv.create(root / "env", symlinks=True)
    for name in ("torch", "numpy"):
        link_with_requirements(name, root / f"env/lib/python{PYTHON}/site-packages")
    variables = {name: v for name, v in os.environ.items() if not name.startswith("EAGERBACKEND")}
    variables |= cuda_simulator.build(root, runs_kernels=True)
    variables.pop("PYTHON", None)
    path = f"{root / 'env/bin'}:{variables['PATH']}"
    variables |= {"PATH": path, "EAGERBACKEND_CACHE_DIR": root / "cache"}

    def run(folder, *arguments, **more):
        command = [folder / "run", "--device", "cuda", *arguments]
        return subprocess.run(command, env=variables | more, capture_output=True, text=True)

    return run


def prepare(folder):
    quickly = "--quick", "--targets", "cuda", "--python", PYTHON
    command = "-m", "tests.gpu_check", "--prepare", folder, *quickly
    return run_python(*command, timeout=900, check=False)


def test_a_prepared_folder_passes_on_a_right_gpu_and_only_there(run_on_gpu_machine, tmp_path):
    done = prepare(folder := tmp_path / "my folder")
    if gpu_folder.NO_WHEELS in done.stderr and not os.environ.get("CI"):
        pytest.skip(gpu_folder.NO_WHEELS)
    assert done.returncode == 0, done.stderr

    done = run_on_gpu_machine(folder)
    assert done.returncode == 0, done.stdout + done.stderr
    summary = done.stdout.partition("Summary")[2]
    assert re.findall(r"^  (\w+): ", summary, re.M) == list(gpu_check.PARTS)
    assert f"of {8 << 30} bytes" in summary and "left out" not in summary
    assert re.search(r"Llama.*bfloat16 \| [\d.]+ ms", done.stdout)
    assert re.search(r"a tiny model, bfloat16 \| [\d.]+ ms", done.stdout)
    assert (folder / "build/gpu-check.md").read_text() == done.stdout

    done = run_on_gpu_machine(folder, "--minutes", "0")
    assert done.stdout.partition("Summary")[2].count("no time was left") == len(gpu_check.PARTS)

    with changing_manifest(folder / "cuda.ebundle") as manifest:
        del manifest["kernels"][next(iter(manifest["kernels"]))]
    done = run_on_gpu_machine(folder, "--parts", "parity")
    assert done.returncode == 1 and re.search("parity: FAILED.*is not installed", done.stdout)


def test_a_kernel_that_is_dropped_fails_its_part(tmp_path):
    code = """
        from tests import gpu_check

        def product(device, pace):
            x = eb.Tensor(torch.randint(-2, 3, (72, 72)).bfloat16(), device)
            eb.synchronize(x @ x)

        print(*gpu_check.outcome_of(product, "cuda", gpu_check.Pace(quick=True)))
    """
    driver = cuda_simulator.build(tmp_path, runs_kernels=True)
    done = run_python(code=code, FAKE_CUDA_WRONG_MATRICES=1, **driver)
    assert re.fullmatch(r"  product: FAILED: a kernel for the matrix units.* False\n", done.stdout)


def test_a_folder_that_exists_is_left_alone(tmp_path):
    Path(tmp_path, "notes").touch()
    assert "exists already" in gpu_folder.prepare(tmp_path, ["cuda"], PYTHON, quick=True)
    assert os.listdir(tmp_path) == ["notes"]
