"""What an adapter may offer beyond the standard, depending on how its framework holds an array."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

# An array and a label for each axis, or a number and None.
Labelled: TypeAlias = tuple[Any, Sequence[Hashable] | None]

DLPACK_CUDA = 2  # The type of device that `__dlpack_device__` gives for a GPU's own memory.


class Memory(Protocol):
    """For a framework whose slices are views, which can be written. All arrays here are uint8."""

    def allocate(self, shape: tuple[int, ...], like: Any) -> Any:
        """An array with no values yet, which `Adapter.adopt` would keep."""

    def overwrite(self, target: Any, source: Any, unit: int) -> None:
        """`target[...] = source`. Both last axes are contiguous runs of aligned words of `unit` bytes."""

    def shift(self, target: Any, source: Any, rows: range, unit: int) -> bool:
        """Fill `target` with these rows, which are not whole tiles of `source`. False declines."""

    def overlap(self, a: Any, b: Any) -> bool:
        """Whether they may share memory."""


class Chunks(Protocol):
    """For a lazy framework whose arrays are grids of another library's arrays."""

    def is_cut(self, x: Any, axis: int) -> bool:
        """Whether there are several chunks along `axis`."""

    def map(
        self,
        function: Callable[..., Any],
        operands: Sequence[Labelled],
        labels: Sequence[Hashable],
        dtype: Any,
        sizes: Mapping[Hashable, int | Callable[[int], int]],
    ) -> Any:
        """The array with axes `labels` whose chunks are `function` of the operands' chunks.

        Axes of one label are cut alike, and those whose label the result lacks arrive whole. `sizes` has the
        length of each new axis, and for any other that changes, a function of a chunk's length.
        """
