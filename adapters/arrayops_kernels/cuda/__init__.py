"""CUDA kernels, written in Triton, and the native code that launches them for any framework."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

from arrayops.extend import Kernel
from arrayops_kernels.cuda.program import Card, Program

__all__ = ["Card", "Program", "kernels_for"]

_OLDEST = 80  # The first architecture with bfloat16 and asynchronous copies.


@cache
def _warn(message: str) -> None:
    warnings.warn(
        f"arrayops is running its slow, portable code on the GPU: {message}", RuntimeWarning, stacklevel=2
    )


def kernels_for(card: Card) -> Sequence[Kernel[Any, Callable[[Card], Program]]]:
    """Where there are none, it says why, once."""
    if card.architecture < _OLDEST:
        _warn(f"its kernels need compute capability {_OLDEST / 10}, not {card.architecture / 10}")
    elif not all(map(find_spec, ("triton", "cuda", "cuda.pathfinder"))):
        _warn("install triton and cuda-pathfinder, as the extras `cuda12` and `cuda13` do")
    else:
        from arrayops_kernels.cuda.kernels import KERNELS

        return KERNELS
    return ()
