"""What the core needs to know about CuPy's arrays."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from arrayops.extend import DLPACK_CUDA, Adapter, Array, Call, Kernel, Problem, Shape
from arrayops_cupy import graphs
from arrayops_kernels.cuda import Card, Program, kernels_for
from arrayops_kernels.cuda.driver import card_of
from arrayops_kernels.cuda.program import VECTOR


class _Memory:
    def allocate(self, shape: Shape, like: Array) -> Array:
        return cupy.empty(shape, np.uint8)

    def overwrite(self, target: Array, source: Array, unit: int) -> None:
        if target.size:
            target.view(f"u{unit}")[...] = source.view(f"u{unit}")

    def shift(self, target: Array, source: Array, rows: range, unit: int) -> bool:
        return False

    def overlap(self, a: Array, b: Array) -> bool:
        return bool(cupy.may_share_memory(a, b))


class CupyAdapter(Adapter[Callable[[Card], Program]]):
    """Work goes to the arrays' device, on the stream that is current there, and nothing waits for it."""

    piece = 64
    memory = _Memory()

    def kernels(self, like: Array) -> Sequence[Kernel[Any, Callable[[Card], Program]]]:
        if like is None:
            return kernels_for(card_of(cupy.cuda.runtime.getDevice())) if cupy.cuda.is_available() else ()
        return kernels_for(card_of(like.data.device_id))

    def bind(self, problem: Problem, program: Callable[[Card], Program], like: Array) -> Call:
        from arrayops_cupy.launcher import launcher  # It brings in the compilers.

        return launcher(problem, program(card_of(like.data.device_id)), like.data.device_id)

    @contextmanager
    def beside(self, x: Array) -> Iterator[None]:
        with x.device, graphs.keeping_allocations():
            yield

    def is_writeable(self, x: Array) -> bool:
        return not _is_borrowed(x)

    def write(self, target: Array, key: Any, values: Any) -> Array:
        target = _own(target)
        return super().write(target, key, _apart(values, target))

    @staticmethod
    def splice(target: Array, source: Array, starts: Sequence[Any]) -> Array:
        target = _own(target)
        places = list(zip(starts, source.shape, target.shape, strict=True))
        count = max((i + 1 for i, start in enumerate(starts) if isinstance(start, cupy.ndarray)), default=0)
        runs = tuple(slice(start, start + n) for start, n, _ in places[count:])
        if not count:
            target[runs] = _apart(source, target)
            return target
        # CuPy's indices wrap around, so a block that does not fit is written back as it was.
        fits, rows = True, []
        for start, n, size in places[:count]:
            start = start.astype(np.int64) if isinstance(start, cupy.ndarray) else int(start)
            fits = fits & (start >= 0) & (start <= size - n)
            rows.append(start + cupy.arange(n))
        key = (*cupy.ix_(*rows), *runs)
        target[key] = cupy.where(fits, source, target[key])
        return target

    def signature(self, x: Array) -> Hashable:
        data = x.data
        return x.shape, x.dtype, x.strides, data.ptr % VECTOR, data.device_id

    def strides(self, x: Array) -> Shape:
        if any(n % x.dtype.alignment for n in (x.data.ptr, *x.strides)):
            raise ValueError(
                f"a GPU cannot read {x.dtype} that is not aligned to its elements: copy its bytes"
            )
        return tuple(x.strides)

    def is_aligned(self, x: Array) -> bool:
        return bool(x.data.ptr % VECTOR == 0)

    def known(self, x: Array, *, wait: bool = False) -> Array | None:
        with x.device:
            return self.to_host(x) if wait and not graphs.capturing() else None

    def devices(self) -> Sequence[str]:
        cards = map(cupy.cuda.runtime.getDeviceProperties, range(cupy.cuda.runtime.getDeviceCount()))
        return [f"gpu:{number} ({card['name'].decode()})" for number, card in enumerate(cards)]

    def place(self, x: Array) -> Hashable:
        return str(x.device)

    def constant(self, values: Any, xp: Any, like: Array) -> Array:
        with like.device:
            return graphs.uploaded(_native(np.asarray(values)))

    def owns(self, device: Any) -> bool:
        return isinstance(device, cupy.cuda.Device)

    def to_host(self, x: Array) -> np.ndarray:
        with x.device:
            host: np.ndarray = x.get()
        return host

    def export(self, x: Array) -> Array | None:
        """XLA takes no gaps between elements, and its kernels want the alignment that ours do."""
        if not x.size or x.__dlpack_device__()[0] != DLPACK_CUDA:
            return None
        return x if x.flags.c_contiguous and self.is_aligned(x) else x.copy("C")

    def borrow(self, x: Array) -> Array | None:
        """The stream that is current on the array's device waits until the array is ready."""
        with cupy.cuda.Device(x.__dlpack_device__()[1]):
            return cupy.from_dlpack(x)

    def put(self, x: Array, xp: Any, device: Any) -> Array:
        if isinstance(device, str) and device == "cpu":  # As `array_api_compat.to_device` has it.
            return self.to_host(x) if isinstance(x, cupy.ndarray) else x
        if device is None and isinstance(x, cupy.ndarray):
            return x
        with device if self.owns(device) else cupy.cuda.Device(device):
            return graphs.uploaded(_native(x)) if isinstance(x, np.ndarray) else cupy.asarray(x)

    def adopt(self, buffer: Array) -> Array:
        *outer, (spans, between), (size, step) = zip(buffer.shape, buffer.strides, strict=True)
        aligned = self.is_aligned(buffer) and all(n == 1 or stride % VECTOR == 0 for n, stride in outer)
        if aligned and step == 1 and (spans == 1 or between == size):
            return buffer
        with self.beside(buffer):
            return buffer.copy("C")


def _is_borrowed(x: Array) -> bool:
    """CuPy has no read-only arrays, and memory that came through DLPack may be an immutable JAX array's."""
    return type(x.data.mem).__name__ == "DLPackMemory"


def _own(x: Array) -> Array:
    return x.copy("C") if _is_borrowed(x) else x


def _apart(source: Any, target: Array) -> Any:
    """CuPy assigns by a plain copy of memory or by a scatter, and neither allows for an overlap."""
    shared = isinstance(source, cupy.ndarray) and cupy.may_share_memory(source, target)
    return source.copy() if shared else source


def _native(x: np.ndarray) -> np.ndarray:
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))
