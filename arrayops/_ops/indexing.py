"""Reading parts of an array. Codes are moved, and never quantized again."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from arrayops import _dispatch
from arrayops._arrays import (
    INTEGERS,
    Array,
    DType,
    cast,
    constant,
    dtype_name,
    float_name,
    known,
    normalize_axis,
)
from arrayops._dispatch import Call
from arrayops._indices import as_slice, blank, check_indices, in_range, select_safely
from arrayops._libraries import adapter_of
from arrayops._operands import borrowed, holder, namespace_for, on_its_device
from arrayops._ops.decoding import dequantize, plan_decoding, slabs
from arrayops._ops.shifting import covering_tiles, gathered_rows
from arrayops._quantized import QuantizedArray

Key: TypeAlias = tuple[Any, ...]

ALL = slice(None)
_BLANK = 0xFF  # Bytes that decode to NaN.


def take(x: Array, indices: Array, /, *, axis: int | None = None, dtype: DType = None) -> Array:
    """The entries of `x` at `indices` along `axis`, which only a vector may leave out.

    The shape of `indices` replaces that axis, and negative indices count from its end. From a quantized
    array, whole matrices stay quantized, while rows or columns come out dense, in `dtype` or else its own.

    Raises:
        IndexError: For an index out of range.
    """
    try:
        return _dispatch.run(_plan_take, (axis, dtype), x, indices)
    except IndexError:
        if axis is not None and -x.ndim <= axis < x.ndim:  # A kernel does not say which index it was.
            check_indices(indices, x.shape[axis])
        raise


def _plan_take(axis: int | None, dtype: DType, x: Array, indices: Array) -> Call:
    namespace_for(indices)
    xp = namespace_for(x, indices)
    if _kind(indices) not in INTEGERS:
        raise TypeError(f"indices must be integers, not {_kind(indices)}")
    if axis is None and x.ndim != 1:
        raise ValueError(f"take needs an axis for an array of shape {tuple(x.shape)}")
    axis = normalize_axis(axis or 0, x.ndim)
    if not isinstance(x, QuantizedArray) or axis != x._row_axis:
        return partial(_take, axis=axis, dtype=dtype)
    if isinstance(indices, np.generic):
        return lambda x, index: take(x, xp.asarray(index), axis=axis, dtype=dtype)
    return plan_decoding(dtype, x, indices)


@on_its_device
def _take(x: Array, indices: Array, axis: int, dtype: DType) -> Array:
    xp = namespace_for(x)
    if not isinstance(x, QuantizedArray):
        taken = select_safely(x, indices, axis)
        return taken if dtype is None else cast(taken, dtype_name(dtype, xp))
    if axis < x.ndim - 2:
        name = None if dtype is None else float_name(dtype, xp, "dtype")
        return x._with([select_safely(buffer, indices, axis, _BLANK) for buffer in x.buffers], dtype=name)
    columns = [select_safely(dequantize(slab, dtype=dtype), indices, x.ndim - 1) for _, slab in slabs(x)]
    taken = xp.concat(columns, axis=x.ndim - 2)
    return xp.moveaxis(taken, x.ndim - 2, -1) if x._transposed else taken


@on_its_device
def getitem(q: QuantizedArray, key: Any) -> Array:
    q = borrowed(q, *(key if isinstance(key, tuple) else (key,)))[0]
    keys = expand_key(q, key)
    if keys is None:
        return dequantize(q)[key]
    batch, rows, columns = split_key(q, keys)
    sliced = isinstance(rows, slice) and isinstance(columns, slice)
    if rows is None or columns is None or not (sliced or _separable(keys)):
        return select(dequantize(q), keys)
    q = q._with([select(buffer, batch, _BLANK) for buffer in q.buffers]) if batch else q
    if isinstance(rows, slice):
        q = _slice_rows(q, rows)
        if sliced and columns == slice(0, q._matrix[1], 1):
            return q
        values = dequantize(q)
    else:
        values = take(q, rows if _is_array(rows) else constant(rows, like=q.buffers[0]), axis=q._row_axis)
    return select(values, (*[ALL] * (q.ndim - 2 if q._transposed else values.ndim - 1), columns))


def expand_key(x: Array, key: Any) -> Key | None:
    """`key` with a checked entry for each axis, in the forms that the standard defines.

    It is None for keys whose meaning is left to the library, such as masks.
    """
    given = key if isinstance(key, tuple) else (key,)
    keys = [_entry(k, x) for k in given]
    pairs = zip(keys, given, strict=True)
    listed = {id(k): np.ravel(g).tolist() for k, g in pairs if isinstance(g, list | tuple) and np.size(g)}
    if any(isinstance(k, bool) or (_is_array(k) and _kind(k) == "bool") for k in keys):
        return None
    ellipses = [i for i, k in enumerate(keys) if k is ...]
    missing = x.ndim - sum(k is not None and k is not ... for k in keys)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array of shape {tuple(x.shape)}")
    place = ellipses[0] if ellipses else len(keys)
    if not missing and any(map(_is_array, keys)) and _advanced(keys[:place]) and _advanced(keys[place + 1 :]):
        return None  # Even an empty ellipsis parts NumPy's advanced indices, which reorders the axes.
    keys[place : place + 1] = [ALL] * missing
    for i, size in zip([i for i, k in enumerate(keys) if k is not None], x.shape, strict=True):
        if isinstance(keys[i], slice):
            keys[i] = as_slice(range(size)[keys[i]])
        elif entries := listed.get(id(keys[i])):  # They can be checked even where their array cannot.
            check_indices(min(entries), size), check_indices(max(entries), size)
        else:
            check_indices(keys[i], size)
    return tuple(keys)


def split_key(q: QuantizedArray, keys: Key) -> tuple[Key, Any, Any]:
    """The entries of an expanded key for the batch axes, the stored rows and the stored columns."""
    return (keys[:-2], keys[-1], keys[-2]) if q._transposed else (keys[:-2], keys[-2], keys[-1])


def select(x: Array, keys: Key, fill: int = 0) -> Array:
    """Index a dense array's leading axes. The standard mixes no arrays with slices, but it has `take`."""
    arrays = [i for i, k in enumerate(keys) if _is_array(k)]
    if arrays and _separable(keys):
        (i,) = arrays
        return select_safely(select(x, (*keys[:i], ALL, *keys[i + 1 :])), keys[i], _advanced(keys)[0], fill)
    keys, valid = within(x, keys)
    chosen = adapter_of(x).index(x, keys if sum(k is not None for k in keys) == x.ndim else (*keys, ...))
    if valid is None:
        return chosen
    places = _advanced(keys)  # The axes of the arrays come first, unless those are side by side.
    before = places[0] if places[-1] - places[0] < len(places) else 0
    rank = max(keys[i].ndim for i in arrays)
    return blank(chosen, valid, chosen.ndim - before - rank, fill)


def within(x: Array, keys: Key) -> tuple[Key, Array | None]:
    """An expanded key with 0 for any index out of range that could not be checked, and where none was."""
    sizes, safe, valid = iter(x.shape), [], None
    for key in keys:
        size = 1 if key is None else next(sizes)
        if _is_array(key) and known(key) is None:
            key, fits = in_range(key, size)
            valid = fits if valid is None else valid & fits
        safe.append(key)
    return tuple(safe), valid


def _entry(key: Any, x: Array) -> Any:
    """Lists become arrays, and an integer of any kind whose value is known becomes an `int`."""
    if key is None or key is ... or isinstance(key, bool | slice):
        return key
    if isinstance(key, Integral):
        return int(key)
    if isinstance(key, list | tuple):
        array = constant(key, like=holder(x))
        key = cast(array, "int32") if 0 in array.shape else array
    if not _is_array(key) or _kind(key) not in (*INTEGERS, "bool"):
        kind = _kind(key) if _is_array(key) else type(key).__name__
        raise IndexError(f"an index must be of integers or booleans, or a slice, not {kind}")
    namespace_for(x, key)
    return key if key.ndim or _kind(key) == "bool" or known(key) is None else int(key)


def _is_array(key: Any) -> bool:
    return hasattr(key, "dtype")


def _kind(key: Array) -> str:
    return dtype_name(key.dtype, namespace_for(key))


def _advanced(keys: Sequence[Any]) -> list[int]:
    """Where the integers and arrays are."""
    return [i for i, k in enumerate(keys) if k is not None and not isinstance(k, slice)]


def _separable(keys: Key) -> bool:
    """Whether the entries can be applied one at a time: no arrays broadcast together and no axis moves."""
    arrays, places = sum(map(_is_array, keys)), _advanced(keys)
    return arrays == 0 or (arrays == 1 and places[-1] - places[0] < len(places))


def _slice_rows(q: QuantizedArray, key: slice) -> QuantizedArray:
    """Shares the buffers if the slice is a run that starts on a tile's edge."""
    n, k = q._matrix
    rows = range(n)[key]
    tiles, inside = covering_tiles(rows, q._layout.rows)
    if inside != slice(0, len(rows), 1):
        return q._retiled(gathered_rows([(q, rows)]), (len(rows), k))
    return q._retiled([buffer[..., tiles, :, :] for buffer in q._tiles], (len(rows), k))
