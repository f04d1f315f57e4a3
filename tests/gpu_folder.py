"""Writes a folder that runs `tests.gpu_check` on a machine with no network and no compilers."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from benchmarks import gpu_programs

ROOT = Path(__file__).parents[1]
MODELS = "models"
RUNNER = """#!/bin/sh
here=$(cd "$(dirname "$0")" && pwd) || exit
: "${{PYTHON:=python3}}"
version=$("$PYTHON" -c 'import sys; print(*sys.version_info[:2], sep=".")') || exit
if [ "$version" != {python} ]; then
    echo "This folder is for Python {python}, and $PYTHON is $version." \\
        "Set PYTHON, or prepare another with --python $version." >&2
    exit 2
fi
for wheel in "$here"/wheels/*.whl; do
    "$PYTHON" -m zipfile -e "$wheel" "$here/unpacked" || exit
done
chmod -R +x "$here/unpacked"
PATH="$PATH:$(echo "$here"/unpacked/ninja-*.data/scripts)" PYTHONPATH="$here:$here/unpacked" \\
    exec "$PYTHON" -P -u -m tests.gpu_check {flags} "$@"
"""
NEEDED = "iree-base-runtime", "ml_dtypes", "ninja", "platformdirs", "psutil"
NO_WHEELS = "pip could not download the runtime's wheels"


def _succeeds(*arguments):
    return subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT).returncode == 0


def _has_built_runtime(folder, python):
    """Another Python needs its own. It borrows the build tools, which suit any version."""
    if python == sysconfig.get_python_version():
        return True
    for ours in folder.glob("eagerbackend/_core/runtime.*.so"):
        ours.unlink()
    command = [shutil.which(f"python{python}"), "setup.py", "-q", "build_ext", "-b", folder]
    tools = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    return command[0] and subprocess.run(command, cwd=ROOT, env=tools).returncode == 0


def with_requirements(name):
    """The names of an installed package, and of all that it needs."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    found = {canonicalize_name(name)}
    for needed in map(Requirement, importlib.metadata.requires(name) or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            found |= with_requirements(needed.name)
    return found


def _without_tools(wheel):
    """IREE's runtime comes with programs and a profiling build, which would fill the folder."""
    with zipfile.ZipFile(wheel) as whole:
        names = [name for name in whole.namelist() if not re.search("_libs/iree-|_tracy/", name)]
        members = {name: whole.read(name) for name in names}
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as lean:
        for name, content in members.items():
            lean.writestr(name, content)


def _fill(folder, targets, python, flags):
    """What went wrong, if anything."""
    download = "download", "--quiet", "--no-deps", "--only-binary=:all:", "--python-version", python
    wheels = "-c", "constraints.txt", *NEEDED
    # The machine has numpy, and hf-xet only speeds up downloads.
    needed = with_requirements("transformers") - {"numpy", "hf-xet"}
    wheels += tuple(f"{name}=={importlib.metadata.version(name)}" for name in needed)
    if not _succeeds("pip", *download, "-d", folder / "wheels", *wheels):
        return f"{NO_WHEELS} for Python {python}"
    _without_tools(*folder.glob("wheels/iree_*.whl"))
    for name in ("eagerbackend", "csrc", "tests", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    if not _has_built_runtime(folder, python):
        return f"the runtime could not be built, which takes a python{python} on the PATH"
    if not flags:
        gpu_programs.save_models(folder / MODELS)
    for target in targets:
        bundle = "bundle", "--target", target, "-o", folder / f"{target}.ebundle"
        rehearsal = "-m", "tests.gpu_rehearsal", target, folder / MODELS, *flags
        if not _succeeds("eagerbackend", *bundle, *rehearsal):
            return f"the check would fail on {target}"
    (folder / "run").write_text(RUNNER.format(python=python, flags=" ".join(flags)))
    (folder / "run").chmod(0o755)
    return None


def prepare(folder, targets, python, quick):
    """The folder appears whole or not at all. Returns why not."""
    folder = folder.absolute()
    if folder.exists():
        return f"{folder} exists already"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, "folder")
        if failure := _fill(partial, targets, python, ["--quick"] * quick):
            return f"no folder was written: {failure}"
        partial.rename(folder)
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    print(f"{folder} takes {size / 2**20:.0f} MiB. On the GPU machine, start its `run`.")
    return None
