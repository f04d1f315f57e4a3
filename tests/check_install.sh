#!/usr/bin/env bash
# Installs the package into a clean environment outside the checkout, with no compiler on the PATH:
# from the git URL (the last commit), then from a wheel (the working tree). With the compiler back,
# it runs the examples, the command and the C++ modules there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH EAGERBACKEND_FAST_PATH
export EAGERBACKEND_CACHE_DIR=$work/kernels

mkdir tools source
ln -s "$(command -v git)" "$(command -v sh)" "$(command -v uname)" tools
without_compiler() { env -u CC -u CXX PATH="$work/tools" TORCH_EXTENSIONS_DIR="$work/none" "$@"; }
pip() { without_compiler env/bin/pip --quiet --disable-pip-version-check "$@"; }
install() { pip install --no-compile -c "$root/constraints.txt" "$@"; }

"${PYTHON:-python3}" -m venv env
install "$(grep '^torch==' "$root/constraints.txt")"
cp "$root"/examples/*.py "$root/tests/installed.py" .

install "git+file://$root"
without_compiler env/bin/python installed.py without-compiler
pip uninstall --yes eagerbackend

git -C "$root" ls-files --cached --others --exclude-standard |
    tar -C "$root" --ignore-failed-read -cf - -T - | tar -C source -xf -
pip wheel --no-deps --wheel-dir . ./source
rm -r source "$EAGERBACKEND_CACHE_DIR"
install eagerbackend-*.whl
without_compiler env/bin/python installed.py without-compiler

env/bin/eagerbackend warmup
env/bin/eagerbackend info
env/bin/eagerbackend check
env/bin/python demo.py
env/bin/python installed.py with-compiler
env/bin/eagerbackend run --as-cuda --device cpu cuda_script.py

install transformers
env/bin/eagerbackend run --report-file report.html fine_tune.py --steps 6
grep --quiet fine_tune.py report.html
env/bin/eagerbackend compare fine_tune.py --steps 6
echo "The installation works."
