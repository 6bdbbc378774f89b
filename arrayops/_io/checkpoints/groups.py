"""Ways of sharing scales, as the runs along a row that a scheme can describe."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayops._arrays import Shape
from arrayops._io.checkpoints.bits import ceil_div
from arrayops._io.checkpoints.parts import Parts

Group = int | Literal["row"]


def along_rows(size: int, k: int) -> Group:
    return size if size < k else "row"


class Columns(NamedTuple):
    """With columns in `order`, each run of `size` has the scale that `picks` names. None is no change."""

    size: int
    order: NDArray[np.intp] | None = None
    picks: NDArray[np.intp] | None = None

    def pick(self, values: NDArray[Any]) -> NDArray[Any]:
        return values if self.picks is None else values.take(self.picks, axis=-1)


def indexed(parts: Parts, index: NDArray[Any], count: int) -> Columns:
    """For an index that gives each column one of `count` groups, in any order and of any sizes."""
    if index.min() < 0 or index.max() >= count:
        raise parts.refusal(f"has a group index outside 0 to {count - 1}")
    order = np.argsort(index, kind="stable") if (index[1:] < index[:-1]).any() else None
    runs = index if order is None else index[order]
    size = int(np.gcd.reduce(np.flatnonzero(np.diff(runs)) + 1)) or len(index)
    picks = runs[::size].astype(np.intp)
    return Columns(size, order, None if np.array_equal(picks, np.arange(count)) else picks)


def flat(values: NDArray[Any], block: int, shape: Shape) -> tuple[Group, NDArray[Any]]:
    """For values that each serve `block` elements of the flattened array, across the ends of rows."""
    elements, k = math.prod(shape), shape[-1]
    block = min(block, elements)
    size = math.gcd(block, k)
    values = values.reshape(-1) if size == block else np.repeat(values, block // size)
    return along_rows(size, k), values[: elements // size].reshape(*shape[:-1], -1)


class Tiles(NamedTuple):
    """Rectangles that share a scale, counted from the top left. Those at the edges may be short."""

    rows: int
    columns: int

    def grid(self, shape: Shape) -> Shape:
        return (*shape[:-2], ceil_div(shape[-2], self.rows), ceil_div(shape[-1], self.columns))

    def shapes(self, shape: Shape) -> list[Shape]:
        """The grid's, and the shorter ones that writers give to one scale a row or a matrix."""
        *batch, rows, columns = grid = self.grid(shape)
        shorter = [(*batch, rows), (*batch,)][: 1 + (rows == 1)] if columns == 1 else []
        return [grid, *shorter]

    def by_row(self, values: NDArray[Any], shape: Shape) -> NDArray[Any]:
        values = values.reshape(self.grid(shape))
        return values if self.rows == 1 else values.take(np.arange(shape[-2]) // self.rows, axis=-2)
