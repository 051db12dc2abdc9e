#!/usr/bin/env bash
# Checks the CPU kernels on other processors and on Windows, against what this machine's scalar kernels compute.
# It needs x86-64 Linux with Debian's qemu-user and wine, and micromamba, which fetches the cross compilers.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
trees=build/emulated
cross=$PWD/$trees/compilers
[ -d "$cross" ] || micromamba create --quiet --yes --prefix "$cross" -c conda-forge gxx_impl_linux-aarch64 gxx_impl_win-64

build() {
  "$python" -m cmake -S csrc -B "$trees/$1" --log-level=WARNING -DBNB_KERNELS=cpu -DBNB_CHECK=ON -DBNB_WERROR=ON "${@:2}"
  "$python" -m cmake --build "$trees/$1" --parallel "${MAX_JOBS:-$(nproc)}" --target "${target:-all}"
}

# The library that the package itself loads.
library=$PWD/bnb_ops/lib/kernels_cpu.so
expected=$trees/expected.bin
target=check_kernels build native
"$trees/native/check_kernels" "$library" record $expected
"$trees/native/check_kernels" "$library" any $expected
qemu-x86_64 -cpu Nehalem "$trees/native/check_kernels" "$library" scalar $expected
qemu-x86_64 -cpu Haswell-noTSX,check=off "$trees/native/check_kernels" "$library" avx2 $expected
# Without numpy, whose own import fails on qemu's Nehalem.
for processor in Nehalem Haswell-noTSX; do
  qemu-x86_64 -cpu $processor,check=off "$python" -W ignore -c \
    "import sys; sys.modules['numpy'] = None; from bnb_ops_switch.cli import info; sys.exit(info())"
done

static_runtime=(-DCMAKE_{EXE,MODULE}_LINKER_FLAGS="-static-libstdc++ -static-libgcc")
build arm -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER="$cross/bin/aarch64-conda-linux-gnu-g++" "${static_runtime[@]}"
for case in cortex-a53:neon neoverse-n1:neondot max:neonbf16; do
  qemu-aarch64 -L "$cross/aarch64-conda-linux-gnu/sysroot" -cpu "${case%:*}" \
    "$trees/arm/check_kernels" "$trees/arm/cpu/kernels_cpu.so" "${case#*:}" $expected
done

build windows -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64 \
  -DCMAKE_CXX_COMPILER="$cross/bin/x86_64-w64-mingw32-g++" \
  -DCMAKE_EXE_LINKER_FLAGS=-static -DCMAKE_MODULE_LINKER_FLAGS=-static
WINEPREFIX=$PWD/$trees/wine WINEDEBUG=-all \
  wine "$trees/windows/check_kernels.exe" "$trees/windows/cpu/kernels_cpu.dll" any $expected
