"""Graphs that work on each chunk. This module is the adapter's `Chunks`."""

import builtins
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import isnan
from typing import Any

import dask.array as da
import numpy as np

from arrayops.extend import Array, Call, Labelled


def from_host(x: np.ndarray, chunks: int | str) -> Array:
    """Its name is drawn at random, since hashing a weight would take longer than a product."""
    return da.from_array(x.astype(x.dtype.newbyteorder("="), copy=False), chunks, name=False)


def is_cut(x: Array, axis: int) -> bool:
    return bool(x.numblocks[axis] > 1)


def map(
    function: Call,
    operands: Sequence[Labelled],
    labels: Sequence[Hashable],
    dtype: Any,
    sizes: Mapping[Hashable, int | Callable[[int], int]],
) -> Array:
    names: dict[Hashable, int] = {label: i for i, label in enumerate(labels)}
    arguments: list[Any] = []
    for x, own in operands:
        if own is not None:
            x = tidied(x).rechunk({axis: -1 for axis, label in enumerate(own) if label not in labels})
            own = tuple(names.setdefault(label, len(names)) for label in own)
        arguments += [x, own]
    return da.blockwise(
        function,
        tuple(range(len(labels))),
        *arguments,
        new_axes={names[label]: size for label, size in sizes.items() if not callable(size)},
        adjust_chunks={names[label]: size for label, size in sizes.items() if callable(size)},
        concatenate=True,
        meta=np.empty((0,) * len(labels), dtype),
    )


def tidied(x: Array) -> Array:
    """With no empty chunks beside others, which Dask fails to line up."""
    if isnan(x.size):
        return x
    if x.size == 0:
        return da.empty(x.shape, dtype=x.dtype, chunks=-1)
    return x.rechunk(tuple(tuple(filter(None, sizes)) for sizes in x.chunks))


def at_once(function: Call, operands: Sequence[Any], shape: Sequence[int], dtype: Any) -> Array:
    """`function` of whole arrays, as one chunk."""
    labelled = [
        (x, [(i, axis) for axis in range(x.ndim)] if isinstance(x, da.Array) else None)
        for i, x in enumerate(operands)
    ]
    return map(function, labelled, range(len(shape)), dtype, dict(enumerate(shape)))


def index(x: Array, key: Any) -> Array:
    """Dask takes one index array at most, so for others the chunks are joined."""
    entries, arrays = _parted(key)
    if not arrays or any(array.dtype == bool for array in arrays):
        return x[key]
    blind = _filled(entries, [np.broadcast_to(0, array.shape) for array in arrays])
    return at_once(
        partial(_get, entries), [x, *arrays], np.broadcast_to(False, x.shape)[blind].shape, x.dtype
    )


def write(target: Array, key: Any, values: Any) -> Array:
    """The target keeps its graph, which other arrays may share."""
    entries, arrays = _parted(key)
    if not arrays and not np.broadcast_to(False, target.shape)[key].size:
        return target
    if arrays or any(entry is None for entry in entries):
        whole = at_once(partial(_set, entries), [target, values, *arrays], target.shape, target.dtype)
        return whole.rechunk(target.chunks)
    result = target.copy()
    result[key] = values if isinstance(values, da.Array) else _quietly(values, target.dtype)
    return result


def splice(target: Array, source: Array, starts: Sequence[Any]) -> Array:
    """Each chunk learns where it lies from a range of positions along each axis."""
    axes = range(target.ndim)
    operands: list[Labelled] = [(target, axes), (source, [("source", axis) for axis in axes])]
    operands += [(start, () if isinstance(start, da.Array) else None) for start in starts]
    operands += [(da.arange(target.shape[axis], chunks=(target.chunks[axis],)), [axis]) for axis in axes]
    return map(partial(_spliced, target.shape), operands, axes, target.dtype, {})


def _spliced(shape: Sequence[int], chunk: np.ndarray, source: np.ndarray, *others: Any) -> np.ndarray:
    starts, positions = list(builtins.map(int, others[: chunk.ndim])), others[chunk.ndim :]
    if not all(0 <= start <= size - n for start, size, n in zip(starts, shape, source.shape, strict=True)):
        return chunk
    places = [own - start for own, start in zip(positions, starts, strict=True)]
    inside = [(place >= 0) & (place < n) for place, n in zip(places, source.shape, strict=True)]
    result = chunk.copy()
    result[np.ix_(*inside)] = source[np.ix_(*builtins.map(np.extract, inside, places))]
    return result


def _parted(key: Any) -> tuple[tuple[Any, ...], list[Array]]:
    """The key's entries with "array" for each lazy one, and those."""
    entries = key if isinstance(key, tuple) else (key,)
    arrays = [entry for entry in entries if isinstance(entry, da.Array)]
    return tuple("array" if isinstance(entry, da.Array) else entry for entry in entries), arrays


def _filled(entries: Sequence[Any], arrays: Sequence[Any]) -> tuple[Any, ...]:
    remaining = iter(arrays)
    return tuple(next(remaining) if isinstance(entry, str) else entry for entry in entries)


def _get(entries: Sequence[Any], x: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(x[_filled(entries, arrays)])


def _set(entries: Sequence[Any], x: np.ndarray, values: Any, *arrays: np.ndarray) -> np.ndarray:
    result = np.array(x)
    result[_filled(entries, arrays)] = _quietly(values, result.dtype)
    return result


def _quietly(values: Any, dtype: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(values, dtype)
