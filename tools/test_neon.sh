#!/bin/sh
# Runs the kernel tests on an emulated Arm CPU, with a real Arm Python, NumPy and LLVM.
# It needs qemu-aarch64 (Debian's qemu-user) and micromamba, and takes about five minutes.
#
#   tools/test_neon.sh FOLDER [CPU [PYTEST ARGUMENTS]]
#
# FOLDER keeps the environment. CPU is neoverse-n1, which has dot products, or cortex-a72, which has not.
set -eu
folder=$(realpath -m "$1") cpu=${2:-neoverse-n1}
shift $(($# < 2 ? $# : 2))
cd "$(dirname "$0")/.."

if [ ! -d "$folder/site" ]; then
    CONDA_OVERRIDE_GLIBC=2.28 micromamba create --quiet --yes --prefix "$folder/env" --channel conda-forge \
        --platform linux-aarch64 python=3.11 libstdcxx sysroot_linux-aarch64=2.28
    python3 -m pip install --quiet --target "$folder/site" --python-version 3.11 --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
        ".[conformance]"
fi

[ $# -gt 0 ] || set -- tests/kernels/test_kernels.py tests/kernels/test_dense_kernels.py
export NUMBA_CPU_NAME="$cpu" NUMBA_CPU_FEATURES= NUMBA_CACHE_DIR="$folder/cache"
export PYTHONPATH="$PWD:$PWD/adapters:$PWD/conformance:$folder/site"
python() {
    qemu-aarch64 -cpu "$cpu" -L "$folder/env/aarch64-conda-linux-gnu/sysroot" "$folder/env/bin/python" "$@"
}
python -m arrayops info
python -m pytest -q "$@"
