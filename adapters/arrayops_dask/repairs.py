"""Members of the standard that Dask lacks, or has only for some arguments. All are lazy."""

from functools import partial
from math import isnan
from typing import Any

import array_api_compat.dask.array as compat
import dask.array as da
import ml_dtypes
import numpy as np

from arrayops.extend import Array, Labelled, Shape
from arrayops_dask import chunks


def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    """A caller's `np.errstate` does not reach the workers, so an overflow never warns."""
    if x.dtype == dtype or not isinstance(x, da.Array):
        return compat.astype(x, dtype, copy=copy, device=device)
    return x.map_blocks(partial(_cast, np.dtype(dtype)), meta=np.empty((0,) * x.ndim, dtype))


def _cast(dtype: Any, x: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return x.astype(dtype)


def reshape(x: Array, /, shape: Shape, *, copy: bool | None = None) -> Array:
    if x.size == 0:
        return da.empty(np.empty(x.shape, bool).reshape(shape).shape, dtype=x.dtype, chunks=-1)
    try:
        return compat.reshape(x, shape, copy=copy)
    except NotImplementedError:  # Dask merges axes or splits them, but not both at once.
        return compat.reshape(compat.reshape(x, (-1,)), shape)


def take(x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
    """Each chunk offers an entry for every index, and then those of the chunks that hold them are chosen."""
    x, indices, axis = compat.asarray(x), compat.asarray(indices), (axis or 0) % x.ndim
    if indices.ndim != 1 or isnan(x.size) or isnan(indices.size):
        return da.take(x, indices, axis=axis)
    axes, wanted = range(x.ndim), (indices, ["taken"])
    labels = ["taken" if i == axis else i for i in axes]
    if not (x.size and chunks.is_cut(x, axis)):
        return chunks.map(partial(np.take, axis=axis), [(x, axes), wanted], labels, x.dtype, {})
    x, size = chunks.tidied(x), x.shape[axis]
    operands: list[Labelled] = [(x, axes), wanted, (da.arange(size, chunks=(x.chunks[axis],)), [axis])]
    offers = chunks.map(partial(_offer, axis, size), operands, [axis, *labels], x.dtype, {axis: lambda _: 1})
    choose = partial(_choose, axis, np.cumsum(x.chunks[axis]))
    return chunks.map(choose, [(offers, [axis, *labels]), wanted], labels, x.dtype, {})


def _offer(axis: int, size: int, chunk: np.ndarray, indices: np.ndarray, positions: np.ndarray) -> Array:
    return np.take(chunk, indices.astype(np.intp) % size - positions[0], axis, mode="clip")[None]


def _choose(axis: int, ends: np.ndarray, offers: np.ndarray, indices: np.ndarray) -> np.ndarray:
    if indices.size and not -ends[-1] <= int(indices.min()) <= int(indices.max()) < ends[-1]:
        raise IndexError(f"an index is out of range for an axis of size {ends[-1]}")
    holders = np.searchsorted(ends, indices.astype(np.intp) % ends[-1], side="right")
    lined = holders.reshape([-1 if i == axis + 1 else 1 for i in range(offers.ndim)])
    chosen: np.ndarray = np.take_along_axis(offers, lined, axis=0)[0]
    return chosen


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    labels = ["taken" if i == axis % x.ndim else i for i in range(x.ndim)]
    operands = [(x, range(x.ndim)), (indices, labels)]
    return chunks.map(partial(np.take_along_axis, axis=axis), operands, labels, x.dtype, {})


def searchsorted(x1: Array, x2: Array, /, *, side: Any = "left", sorter: Array | None = None) -> Array:
    x1, x2 = x1 if sorter is None else take(x1, sorter), compat.asarray(x2)
    axes = range(x2.ndim)
    return chunks.map(partial(np.searchsorted, side=side), [(x1, ["sorted"]), (x2, axes)], axes, np.intp, {})


REPAIRS = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    **{function.__name__: function for function in (astype, reshape, searchsorted, take, take_along_axis)},
}
