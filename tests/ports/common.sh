# Sourced by the scripts beside it. Each keeps its environment in `$home`, and runs a copy of the
# tests on the installed wheel, in a folder whose name has a space and letters that are not Latin.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
home=${PORTS:-$root/build/ports}/$(basename "$0" .sh)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
users_folder="$work/Юлия 山田"
export LC_ALL=C.UTF-8 CI=true
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

install_debian() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

build_wheel() {
    PYTHONS=3.11 PLATFORMS=$1 "$root/tools/build_wheels.sh" "$work"
    wheel=$(echo "$work"/*.whl)
}

enter_copy() {
    mkdir -p "$users_folder/temp"
    cp -r "$root"/{tests,benchmarks,examples,README.md,pyproject.toml} "$users_folder"
    cd "$users_folder"
}
