#!/usr/bin/env bash
# Tests the wheel for aarch64 under qemu, with ARM's own Python and torch. Arguments replace those
# of pytest.
. "$(dirname "$0")/common.sh"
install_debian qemu-user-static g++-aarch64-linux-gnu

# Qemu looks for files here first. It would show this machine's processor, and not a Neoverse N1.
mkdir -p "$work/system/proc" && ln -s /usr/aarch64-linux-gnu/lib "$work/system/lib"
for core in $(seq 0 $(($(nproc --all) - 1))); do
    printf '%s\t: %s\n' processor "$core" \
        Features "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm asimddp" \
        "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x4 "CPU part" 0xd0c \
        "CPU revision" 1 && echo
    registers=$work/system/sys/devices/system/cpu/cpu$core/regs/identification
    mkdir -p "$registers" && echo 0x00000000414fd0c1 >"$registers/midr_el1"
done >"$work/system/proc/cpuinfo"
export QEMU_LD_PREFIX=$work/system QEMU_CPU=neoverse-n1

build_wheel linux-aarch64
[ -f "$home/bin/python3.11" ] || CONDA_OVERRIDE_GLIBC=2.36 micromamba create --yes --quiet \
    --platform linux-aarch64 --prefix "$home" --channel conda-forge python=3.11
packages=$home/lib/python3.11/site-packages
pip() {
    "$root/.venv/bin/pip" --quiet install --no-compile --only-binary=:all: --upgrade \
        --platform=manylinux{2014,_2_{17..36}}_aarch64 --python-version 3.11 \
        --target "$packages" -c "$root/constraints.txt" "$@"
}
linker=$packages/iree/compiler/_mlir_libs/iree-lld
if [ ! -f "$linker.arm" ]; then
    pip "$wheel" pytest pytest-xdist hypothesis expecttest
    mv "$linker" "$linker.arm"
    printf '#!/bin/sh\nexec qemu-aarch64-static "$0.arm" "$@"\n' >"$linker" && chmod +x "$linker"
fi
pip --no-deps "$wheel"

# An emulated compiler takes most of a minute a kernel, so only EMULATE_COMPILER=1 asks for it.
cat >"$home/bin/emulated" <<END
#!/bin/sh
if [ "\${3:-}" = worker_main ] && [ -z "\${EMULATE_COMPILER:-}" ]; then
    _EAGERBACKEND_PATH='$("$root/.venv/bin/python" -Pc 'import json, sys; print(json.dumps(sys.path))')' \\
        exec "$root/.venv/bin/python" "\$@"
fi
exec qemu-aarch64-static -0 "\$0" "$home/bin/python3.11" "\$@"
END
chmod +x "$home/bin/emulated"

enter_copy
export EAGERBACKEND_CACHE_DIR=${KERNELS:-$PWD/kernels} TMPDIR=$PWD/temp TEST_DEVICES=cpu
export CXX=aarch64-linux-gnu-g++
pytest() { "$home/bin/emulated" -m pytest "$@"; }
[ $# -eq 0 ] || { pytest "$@" && exit; } || exit
pytest -n 2 --dist worksteal tests/ports/kernel_cases.py tests/ops/test_elementwise.py -k "not refbackend"
EMULATE_COMPILER=1 pytest tests/ports/kernel_cases.py -k readme &
for bytes in 16384 65536; do QEMU_PAGESIZE=$bytes pytest tests/ports/kernel_cases.py -k pages; done
wait $!
