#!/usr/bin/env bash
# Builds wheels into a folder, on any one Linux machine. Each platform's Python headers come from
# conda-forge. PYTHONS and PLATFORMS narrow the choice.
set -euo pipefail
out=$(realpath -m "$1")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for version in ${PYTHONS:-3.11 3.12 3.13 3.14}; do
    short=${version/./} build=cpython
    [ "$short" -lt 313 ] || build=cp$short # and not the free-threaded one
    for platform in ${PLATFORMS:-linux-x86_64 linux-aarch64 win-amd64}; do
        conda=$platform tag=manylinux_2_28_${platform#linux-} include=include/python$version
        suffix=.cpython-$short-${platform#linux-}-linux-gnu.so
        case $platform in
            linux-x86_64) conda=linux-64 ;;
            win-amd64) conda=win-64 tag=win_amd64 include=include suffix=.cp$short-win_amd64.pyd ;;
        esac
        python=$PWD/build/pythons/$version-$platform own=$work/$version-$platform
        [ -f "$python/$include/Python.h" ] || micromamba create --yes --quiet --no-deps \
            --platform "$conda" --prefix "$python" --channel conda-forge "python=$version=*_$build"
        mkdir -p "$own" "$out"
        _PYTHON_HOST_PLATFORM=$platform PYTHON_HEADERS=$python/$include SETUPTOOLS_EXT_SUFFIX=$suffix \
            .venv/bin/python -W ignore setup.py --quiet \
            egg_info --egg-base "$own" build --build-base "$own" bdist_wheel --dist-dir "$own"
        name=$(.venv/bin/wheel tags --remove --python-tag "cp$short" --abi-tag "cp$short" \
            --platform-tag "$tag" "$own"/*.whl)
        mv --verbose "$own/$name" "$out"
    done
done
