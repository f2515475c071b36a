#!/usr/bin/env bash
# Runs the kernels' tests on two emulated CPUs. Too slow for CI.
#
#   scripts/check_emulated.sh x86  [pytest arguments]   the installed builds, on a CPU without AVX
#   scripts/check_emulated.sh neon [pytest arguments]   a cross build, with Arm's Python and torch
#   scripts/check_emulated.sh int8                      the int8 products alone, on Arm, in seconds
#
# It needs an x86 Debian whose Python is the release that .venv uses, `make test` to have run, and
# `apt-get install qemu-user g++-aarch64-linux-gnu`. The first `neon` run downloads several GB.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$PWD/.venv/bin/python}
work=${WORK:-$PWD/build/neon}
PATH=$(dirname "$python"):$PATH
cpu=${1:-}
shift || true
if [ $# -eq 0 ]; then
    # Emulated arithmetic is too slow for the large tests.
    set -- -m "not large" tests/ops/test_{recurrent,embedding,pool,dropout_add}.py \
        tests/nn/test_recurrent_cases.py tests/optim/test_optimizers.py
fi

# Unpacks Debian's arm64 Python into $work/root, with apt's state kept apart from the system's.
fetch_python() {
    mkdir -p "$work"/apt/{lists,archives}/partial
    touch "$work/apt/status"
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o Dir::State::Lists="$work/apt/lists" -o Dir::State::status="$work/apt/status"
        -o Dir::Cache="$work/apt" -o Debug::NoLocking=1)
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends \
        python3-minimal libpython3-dev libstdc++6 libgomp1
    for package in "$work"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$work/root"; done
}

# torch crashes on import if it reads the host's description of its CPU. qemu looks for each file in
# $work/root first, so a Neoverse N1 is described there.
describe_cpus() {
    mkdir -p "$work/root/proc"
    for core in /sys/devices/system/cpu/cpu[0-9]*; do
        mkdir -p "$work/root$core/regs/identification"
        echo 0x00000000414fd0c1 >"$work/root$core/regs/identification/midr_el1"
        printf '%s\t: %s\n' processor "${core##*cpu}" Features "fp asimd atomics fphp asimdhp" \
            "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x4 "CPU part" 0xd0c \
            "CPU revision" 1
        echo
    done >"$work/root/proc/cpuinfo"
}

fetch_packages() {
    "$python" -m pip install --quiet --target "$work/site" --only-binary :all: \
        --platform=manylinux{2014,_2_18,_2_24,_2_25,_2_26,_2_27,_2_28}_aarch64 \
        numpy $(grep -E '^(torch|pytest|hypothesis)==' constraints.txt)
}

# Puts the package, with its one Arm build, in $work/package.
cross_compile() {
    local version
    version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    cmake -S . -B "$work/build" -G Ninja --log-level WARNING -DCMAKE_BUILD_TYPE=Release \
        -DPADLESS_WERROR=ON -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
        -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $work/root/usr/include" \
        -DPython_EXECUTABLE="$python" -DPython_INCLUDE_DIR="$work/root/usr/include/python$version" \
        -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)"
    cmake --build "$work/build" --parallel "$(nproc)"
    rm -rf "$work/package"
    mkdir "$work/package"
    cp -r src/padless "$work/package"
    rm -f "$work"/package/padless/_native/*.so
    cp "$work"/build/baseline*.so "$work/package/padless/_native/baseline.so"
}

case $cpu in
    x86)
        emulated=(env -u OPENBLAS_CORETYPE qemu-x86_64 -cpu Nehalem "$python")
        ;;
    neon)
        [ -d "$work/root/usr/bin" ] || fetch_python
        [ -d "$work/site" ] || fetch_packages
        describe_cpus
        cross_compile
        emulated=(env -u OPENBLAS_CORETYPE PYTHONPATH="$work/package:$work/site" PYTHONHOME="$work/root/usr"
            qemu-aarch64 -cpu neoverse-n1 -L "$work/root" "$work/root/usr/bin/python3")
        ;;
    int8)
        mkdir -p "$work"
        aarch64-linux-gnu-g++ -std=c++20 -O3 -static -Icsrc -o "$work/int8_products" \
            csrc/core/int8.cpp tests/native/int8_products.cpp
        qemu-aarch64 -cpu cortex-a53 "$work/int8_products"  # which has no dot products
        exec qemu-aarch64 -cpu neoverse-n1 "$work/int8_products"
        ;;
    *)
        echo "usage: $0 x86|neon|int8 [pytest arguments]" >&2
        exit 2
        ;;
esac

"${emulated[@]}" -c 'import sys, padless, pytest
assert padless.backend() == "baseline", padless.backend()
sys.exit(pytest.main(sys.argv[1:]))' --quiet "$@"
