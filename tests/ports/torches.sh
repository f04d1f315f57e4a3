#!/usr/bin/env bash
# Runs tests under other releases of torch, by default the oldest and the newest that are claimed.
# Each takes some 5 GB, and borrows all else from `.venv`. Arguments replace those of pytest.
. "$(dirname "$0")/common.sh"
cd "$root"
claimed() { .venv/bin/python -c "from eagerbackend._core.torch_version import *; print($1)"; }
borrowed=$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')
[ $# -gt 0 ] || set -- -m "not long"

status=0
for release in ${TORCHES:-$(claimed "OLDEST, NEWEST")}; do
    own=$home/$release
    [ -d "$own" ] || .venv/bin/python -m venv "$own"
    "$own/bin/pip" --quiet install --no-compile "torch==$release.*"
    packages=$(echo "$own"/lib/*/site-packages)
    for package in "$borrowed"/*; do
        [[ -e $packages/${package##*/} || $package = */torch-* ]] || ln -s "$package" "$packages"
    done
    "$own/bin/python" -c 'import torch; print("Under torch", torch.__version__)'
    "$own/bin/python" -m pytest -n auto --dist worksteal "$@" || status=1
done
exit $status
