#!/usr/bin/env bash
# Tests the wheel for Windows under wine, with Windows' own Python, torch and compilers. Wine hands
# Vulkan on to this machine's driver. Arguments replace those of pytest.
. "$(dirname "$0")/common.sh"
install_debian wine wine64 xvfb xauth libvulkan1 mesa-vulkan-drivers
[ -n "${XAUTHORITY:-}" ] || { rm -r "$work" && exec xvfb-run --auto-servernum "$0" "$@"; }

# Wine 8 lacks parts of Microsoft's C runtime, and the processor topology that Intel's OpenMP wants.
export WINEPREFIX=$work/wine WINEDEBUG=-all KMP_AFFINITY=disabled
export WINEDLLOVERRIDES="mscoree=;mshtml=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b"
trap 'wineserver -k; rm -rf "$work"' EXIT
wine winecfg -v win10 2>/dev/null
python() { true | wine "$home/python.exe" "$@" 2>&1 | cat; } # it takes only pipes for its streams
pip() { python -m pip --quiet install --no-warn-script-location -c "$root/constraints.txt" "$@"; }

build_wheel win-amd64
if [ ! -f "$home/python.exe" ]; then
    micromamba create --yes --quiet --platform win-64 --prefix "$home" --channel conda-forge \
        python=3.11 ucrt vc14_runtime
    python -m ensurepip >/dev/null
fi
pip --no-compile "$wheel" pytest pytest-xdist hypothesis expecttest
pip --no-deps --force-reinstall "$wheel"

enter_copy
# Wine sets a program's temporary folder from the registry.
for name in TMP TEMP; do
    wine reg add 'HKCU\Environment' /f /v $name /d "$(winepath -w "$PWD/temp")" >/dev/null
done
EAGERBACKEND_CACHE_DIR=$(winepath -w "${KERNELS:-$PWD/kernels}")
export EAGERBACKEND_CACHE_DIR
[ $# -gt 0 ] || set -- tests/ports/{kernel,process}_cases.py tests/ops/test_elementwise.py -k "not refbackend"
python -m pytest -n 2 --dist worksteal "$@"
