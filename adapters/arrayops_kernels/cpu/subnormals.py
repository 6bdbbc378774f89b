"""The CPU's switch that flushes subnormal floats to zero, which XLA's threads turn on."""

from collections.abc import Iterator
from contextlib import contextmanager

from arrayops_kernels.cpu.staging import BUILDER, I32, I64, intrinsic, load, pointer, stack, store

_X86_FLUSH, _ARM_FLUSH = 1 << 15 | 1 << 6, 1 << 24 | 1 << 19  # FTZ and DAZ of MXCSR; FZ and FZ16 of FPCR.


@contextmanager
def subnormals_kept() -> Iterator[None]:
    """Kernels then give the same results on every thread."""
    triple = BUILDER.get().module.triple
    if triple.startswith("x86"):
        before, during = stack(4), stack(4)
        intrinsic("llvm.x86.sse.stmxcsr", None, pointer(before))
        store(load(I32, before) & ~_X86_FLUSH, during)
        intrinsic("llvm.x86.sse.ldmxcsr", None, pointer(during))
        yield
        intrinsic("llvm.x86.sse.ldmxcsr", None, pointer(before))
    elif triple.startswith(("aarch64", "arm64")):
        before = intrinsic("llvm.aarch64.get.fpcr", I64)
        intrinsic("llvm.aarch64.set.fpcr", None, before & ~_ARM_FLUSH)
        yield
        intrinsic("llvm.aarch64.set.fpcr", None, before)
    else:
        yield
