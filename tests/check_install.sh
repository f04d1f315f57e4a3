#!/usr/bin/env bash
# Installs the package into a clean environment outside the checkout, from a "wheel" or from a "git"
# URL (the last commit), and runs the examples, the command and the C++ modules there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv env
pip() { env/bin/pip --quiet --disable-pip-version-check "$@"; }
pip install --no-compile "$(grep '^torch==' "$root/constraints.txt")"
if [ "${1:-wheel}" = git ]; then
    package="git+file://$root"
else
    mkdir source
    (cd "$root" && cp -r README.md pyproject.toml csrc eagerbackend "$work/source")
    pip wheel --no-deps --wheel-dir . ./source
    rm -r source
    package=$(echo eagerbackend-*.whl)
fi
pip install --no-compile -c "$root/constraints.txt" "$package"

cp "$root"/examples/*.py .
env/bin/eagerbackend warmup
env/bin/eagerbackend info
env/bin/eagerbackend check
env/bin/python demo.py
env/bin/python - <<'END'
import pathlib, torch, eagerbackend as eb
from eagerbackend._core import cpp

assert pathlib.Path(eb.__file__).is_relative_to(pathlib.Path.cwd())
assert pathlib.Path(eb.__file__).with_name("py.typed").exists()
assert eb.memory_info("vulkan").driver_total > 0
eb.Tensor(torch.zeros(1)).detach()
assert cpp.module is not None
END

pip install --no-compile -c "$root/constraints.txt" transformers
env/bin/eagerbackend run --report-file report.html fine_tune.py --steps 6
grep --quiet fine_tune.py report.html
env/bin/eagerbackend compare fine_tune.py --steps 6
echo "The installation works."
