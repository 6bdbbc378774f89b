"""What the core needs to know about NumPy's arrays, and how their outputs are allocated."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import gcd, prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from arrayops.extend import Adapter, Array, Dispatcher, Kernel, Problem, Repack, Shape, numpy_dtype

if TYPE_CHECKING:
    from arrayops_kernels.cpu import Program

_ALIGNMENT = 64  # A cache line, so that no vector of a weight straddles two.
_WORTH_A_KERNEL = 1 << 16  # Bytes that NumPy shifts in the time that setting up a kernel takes.


class _Memory:
    def allocate(self, shape: Shape, like: Array) -> Array:
        return _aligned_bytes(shape)

    def overwrite(self, target: Array, source: Array, unit: int) -> None:
        """A short run is copied as one element, since NumPy's loop over the last axis is slow to start."""
        if target.strides[-2] == target.shape[-1]:
            target[...] = source
        elif target.size:
            run = _run(target.shape[-1])
            target.view(run)[...] = source.view(run)

    def shift(self, target: Array, source: Array, rows: range, unit: int) -> bool:
        if target.size < _WORTH_A_KERNEL:
            return False
        from arrayops_kernels.cpu.shift import shift

        shift(target, np.broadcast_to(source, (*target.shape[:-3], *source.shape[-3:])), rows, unit)
        return True

    def overlap(self, a: Array, b: Array) -> bool:
        return bool(np.may_share_memory(a, b))


@cache
def _run(size: int) -> np.dtype[Any]:
    """NumPy's strided copy is faster on integers than on raw bytes."""
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


class NumpyAdapter(Adapter["Program"]):
    """The kernels are imported when the first is asked for, since they bring in the compiler."""

    memory = _Memory()
    _compiling = False
    signature = attrgetter("__class__", "shape", "dtype", "strides")  # type: ignore[assignment]

    def kernels(self, like: Array) -> Sequence[Kernel[Any, "Program"]]:
        from arrayops_kernels.cpu import KERNELS

        return KERNELS

    def bind(self, problem: Problem, program: "Program", like: Array) -> Callable[..., Any]:
        from arrayops_numpy.launcher import Output, launcher
        from arrayops_numpy.memory import allocator

        self._compiling, aligned, outputs = True, isinstance(problem, Repack), []
        for view in problem.outputs:
            dtype = numpy_dtype(view.dtype)
            allocate = partial(_aligned_bytes, view.shape) if aligned else allocator(view, dtype)
            outputs.append(Output(view, dtype, allocate))
        return launcher(program, problem.inputs, outputs)

    def shortcut(self, dispatcher: Dispatcher) -> Callable[..., Any] | None:
        if not self._compiling:
            return None
        from arrayops_numpy.shortcut import shortcut

        return shortcut(dispatcher)

    def devices(self) -> Sequence[str]:
        from arrayops_kernels.cpu.isa import target

        return [f"CPU ({target().name})"]

    def strides(self, x: Array) -> Shape:
        return tuple(x.strides)

    def readable(self, x: Array) -> Array:
        if type(x) is np.ndarray and x.dtype.isnative:
            return x
        return np.asarray(x, x.dtype.newbyteorder("="))

    def adopt(self, buffer: Array) -> Array:
        *_, spans, size = buffer.shape
        packed = buffer.strides[-1] == 1 and (spans == 1 or buffer.strides[-2] == size)
        if packed and _address(buffer) % gcd(size, _ALIGNMENT) == 0:  # So a view of whole tiles stays a view.
            return buffer
        copy = _aligned_bytes(buffer.shape)
        copy[...] = buffer
        return copy


def _address(x: np.ndarray) -> int:
    return int(x.__array_interface__["data"][0])


def _aligned_bytes(shape: Shape) -> np.ndarray:
    memory = np.empty(prod(shape) + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, np.uint8, memory, -_address(memory) % _ALIGNMENT)
