"""Running a linked program from Python."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache

from arrayops.extend import View
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cuda.linking import Linked, run


@cache
def _entry() -> Callable[[int, bytes, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(compiled(run))


def caller(linked: Linked, views: Sequence[View | None]) -> Callable[..., None]:
    """A function of a stream, an address or a number for each view that is not None, and the scratch."""
    kinds = (
        "8x" if v is None else "Q" if not v.number else "d" if v.dtype == "float64" else "q" for v in views
    )
    pack, entry = struct.Struct(f"{''.join(kinds)}Q").pack, _entry()

    def call(stream: int, *words: float) -> None:
        if status := entry(linked.address, pack(*words), stream):
            raise RuntimeError(f"CUDA or cuBLAS refused a launch, with status {status}")

    return call
