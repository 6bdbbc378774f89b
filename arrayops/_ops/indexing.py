"""Reading parts of an array. Codes are moved, and never quantized again."""

import operator
from typing import Any

from arrayops._arrays import (
    INTEGERS,
    Array,
    DType,
    along,
    cast,
    check_indices,
    constant,
    dtype_name,
    float_name,
    gather,
    is_number,
    namespace_of,
    normalize_axis,
)
from arrayops._ops.decoding import decode_rows, dequantize, slabs
from arrayops._quantized import QuantizedArray, namespace_for

ALL = slice(None)


def take(x: Array, indices: Array, /, *, axis: int | None = None, dtype: DType = None) -> Array:
    """The entries of `x` at `indices` along `axis`, which only a vector may leave out.

    The shape of `indices` replaces that axis, and negative indices count from its end. From a quantized
    array, whole matrices stay quantized, while rows or columns come out dense, in `dtype` or else its own.

    Raises:
        IndexError: For an index out of range.
    """
    namespace_of(indices)
    xp = namespace_for(x, indices)
    if dtype_name(indices.dtype, xp) not in INTEGERS:
        raise TypeError(f"indices must be integers, not {dtype_name(indices.dtype, xp)}")
    if axis is None and x.ndim != 1:
        raise ValueError(f"take needs an axis for an array of shape {tuple(x.shape)}")
    axis = normalize_axis(axis or 0, x.ndim)
    if isinstance(x, QuantizedArray) and axis == x._row_axis:
        return decode_rows(x, constant(indices, like=x.buffers[0]), dtype)
    check_indices(indices, x.shape[axis])
    if not isinstance(x, QuantizedArray):
        taken = gather(x, indices, axis)
        return taken if dtype is None else cast(taken, dtype_name(dtype, xp))
    if axis < x.ndim - 2:
        name = None if dtype is None else float_name(dtype, xp, "dtype")
        return x._with([gather(buffer, indices, axis) for buffer in x.buffers], dtype=name)
    columns = [gather(dequantize(slab, dtype=dtype), indices, x.ndim - 1) for _, slab in slabs(x)]
    taken = xp.concat(columns, axis=x.ndim - 2)
    return xp.moveaxis(taken, x.ndim - 2, -1) if x._transposed else taken


def getitem(q: QuantizedArray, key: Any) -> Array:
    parts = split_key(q, key)
    if parts is None:
        return dequantize(q)[key]
    batch, rows, columns = parts
    arrays = [k for k in (*batch, rows, columns) if getattr(k, "ndim", 0)]
    if len(arrays) > 1 or (
        arrays and (arrays[0] is columns or (arrays[0] is rows and _has_integer(batch, columns)))
    ):
        return dequantize(q)[key]  # Several advanced indices broadcast together and may reorder the axes.
    if arrays and arrays[0] is not rows and _has_integer((rows,), columns):
        return dequantize(q)[key]
    q = q._with([index_batch(buffer, batch) for buffer in q.buffers]) if batch else q
    if isinstance(rows, slice):
        q = _slice_rows(q, rows)
        if isinstance(columns, slice) and range(q._matrix[1])[columns] == range(q._matrix[1]):
            return q
        return dequantize(q)[along(-2 if q._transposed else -1, columns)]
    values = take(q, constant(rows, like=q.buffers[0]), axis=q._row_axis)
    return values[along(q.ndim - 2 if q._transposed else -1, columns)]


def split_key(q: QuantizedArray, key: Any) -> tuple[tuple[Any, ...], Any, Any] | None:
    """The parts of `key` for the batch axes, the stored rows and the stored columns, if it has such parts."""
    keys = [_normalize(k, q) for k in (key if isinstance(key, tuple) else (key,))]
    xp = namespace_of(*q.buffers)
    if any(isinstance(k, bool) or (hasattr(k, "dtype") and dtype_name(k.dtype, xp) == "bool") for k in keys):
        return None
    ellipses = [i for i, k in enumerate(keys) if k is ...]
    missing = q.ndim - sum(k is not None and k is not ... for k in keys)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array of shape {q.shape}")
    place = ellipses[0] if ellipses else len(keys)
    keys[place : place + 1] = [ALL] * missing
    *batch, rows, columns = keys
    if rows is None or columns is None:
        return None
    for k, size in zip((k for k in keys if k is not None), q.shape, strict=True):
        if not isinstance(k, slice):
            check_indices(k, size)
    return (tuple(batch), columns, rows) if q._transposed else (tuple(batch), rows, columns)


def index_batch(buffer: Array, batch: tuple[Any, ...]) -> Array:
    """The standard does not mix index arrays with slices, so the common case of one goes through `take`."""
    arrays = [axis for axis, k in enumerate(batch) if k is not ALL]
    if len(arrays) == 1 and getattr(batch[arrays[0]], "shape", None):
        return gather(buffer, batch[arrays[0]], arrays[0])
    return buffer[(*batch, ...)]


def _normalize(key: Any, q: QuantizedArray) -> Any:
    if key is None or key is ... or isinstance(key, bool):
        return key
    if isinstance(key, slice):
        return ALL if key == ALL else key
    if is_number(key):
        return operator.index(key)
    array = constant(key, like=q.buffers[0]) if isinstance(key, list) else key
    xp = namespace_for(q, array)
    if isinstance(key, list) and not key:
        return cast(array, "int32")
    if dtype_name(array.dtype, xp) not in (*INTEGERS, "bool"):
        raise IndexError(f"an index array must be of integers or booleans, not {array.dtype}")
    return array


def _has_integer(keys: tuple[Any, ...], other: Any) -> bool:
    return any(k is not None and not isinstance(k, slice) for k in (*keys, other))


def _slice_rows(q: QuantizedArray, key: slice) -> QuantizedArray:
    """Shares the buffers if the slice is a run that starts on a tile's edge."""
    (n, k), layout = q._matrix, q._layout
    rows = range(n)[key]
    tiles, inside = covering_tiles(rows, layout.rows)
    buffers = [buffer[..., tiles, :, :] for buffer in q.buffers]
    if inside != slice(0, len(rows), 1):
        records = layout.untile(buffers, (tiles.stop - tiles.start) * layout.rows)
        buffers = layout.tile([part[..., inside, :, :] for part in records])
    return q._with(buffers, (len(rows), k))


def covering_tiles(rows: range, tile: int) -> tuple[slice, slice]:
    """The run of tiles that holds `rows`, and where those rows lie in it."""
    if not rows:
        return slice(0, 0), slice(0, 0, 1)
    first, last = min(rows[0], rows[-1]) // tile, max(rows[0], rows[-1]) // tile
    start, stop = rows[0] - first * tile, rows[-1] - first * tile + (1 if rows.step > 0 else -1)
    return slice(first, last + 1), slice(start, stop if stop >= 0 else None, rows.step)
