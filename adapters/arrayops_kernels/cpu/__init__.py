"""CPU kernels, written once on a small vector layer and compiled by Numba for the machine at hand."""

from typing import Any

from arrayops.extend import Kernel
from arrayops_kernels.cpu import decode, encode, fused, lookup, matmul, repack, small_matmul
from arrayops_kernels.cpu.program import Program

KERNELS: list[Kernel[Any, Program]] = [
    small_matmul.KERNEL,
    *matmul.KERNELS,
    fused.KERNEL,
    lookup.KERNEL,
    decode.KERNEL,
    encode.KERNEL,
    repack.KERNEL,
]

__all__ = ["KERNELS", "Program"]
