"""Writing into arrays. Codes are moved, and never quantized again."""

import operator
from collections.abc import Sequence
from typing import Any

import array_api_compat
import numpy as np

from arrayops import _dispatch
from arrayops._arrays import (
    INTEGERS,
    Array,
    Shape,
    broadcasts_to,
    cast,
    constant,
    dtype_of,
    is_number,
    known,
    namespace_of,
    normalize_axis,
)
from arrayops._dispatch import Call
from arrayops._indices import as_slice, check_indices, widened
from arrayops._libraries import adapter_of
from arrayops._operands import holder, namespace_for, on_its_device
from arrayops._ops.decoding import dequantize
from arrayops._ops.indexing import ALL, Key, expand_key, select, split_key, within
from arrayops._ops.joining import check_alike, rows_as_matrices
from arrayops._ops.permuting import check_same_order, spoilt_unless
from arrayops._ops.shifting import copy_rows, covering_tiles, gathered_rows
from arrayops._quantized import QuantizedArray

_WHOLE_ROWS = (
    "assign moves whole stored rows of a quantized array, chosen by an integer or a slice: `dequantize` first"
)
_NOT_INTEGERS = (slice, list, type(None), type(...))


def assign(
    target: Array, source: Array, /, *, index: Any = ..., start: Array | int | None = None, axis: int = 0
) -> Array:
    """`target` with `target[index]` overwritten by `source`, which broadcasts and may be on the host.

    With `start`, only a run along `axis` of `target[index]` is overwritten, as long as `source` is on that
    axis: `cache = assign(cache, keys, start=position, axis=1)`.

    It works in place where the framework can, so always use the result. A quantized target takes whole
    rows or matrices of its own format.

    Raises:
        IndexError: For an index or a run that does not fit.
    """
    if start is not None:
        leading = () if index is ... else index if isinstance(index, tuple) else (index,)
        if leading and any(isinstance(k, _NOT_INTEGERS) or getattr(k, "ndim", 0) for k in leading):
            raise TypeError("beside start, index must be an integer or a tuple of integers")
        return _dispatch.run(_plan_run, (axis,), target, source, start, *leading)
    return _assign(target, source, index)


@on_its_device
def _assign(target: Array, source: Array, index: Any) -> Array:
    if isinstance(target, QuantizedArray):
        return _assign_quantized(target, source, index)
    namespace_of(target)
    keys, values = expand_key(target, index), _like(target, source)
    if keys and not any(getattr(key, "ndim", 0) for key in keys):
        blind = tuple(0 if hasattr(key, "dtype") else key for key in keys)
        shape = np.broadcast_to(0, target.shape)[blind].shape
        while getattr(values, "ndim", 0) > len(shape) and values.shape[0] == 1:
            values = values[0, ...]
        _check_broadcast(getattr(values, "shape", ()), shape)
    with np.errstate(over="ignore"):
        return _set(target, index, values) if keys is None else _set_safely(target, keys, values)


def _check_broadcast(source: Shape, shape: Shape) -> None:
    if not broadcasts_to(source, shape):
        raise ValueError(f"a source of shape {tuple(source)} does not fit into shape {shape}")


def _like(target: Array, source: Array) -> Array:
    """`source` as a number, or as an array of the target's dtype beside it."""
    if isinstance(source, np.generic):
        source = source.item()
    if is_number(source):
        kind = np.result_type(type(source)).name
    else:
        source = dequantize(source)
        kind = dtype_of(source)
    name = dtype_of(target)
    if kind != name and _rank(kind) > _rank(name):
        raise TypeError(f"assigning {kind} to an array of {name} would lose values: cast it first")
    with np.errstate(over="ignore"):
        return source if is_number(source) else _beside(source, target, name)


def _rank(dtype: str) -> int:
    return next(i for i, kind in enumerate(("bool", "int", "float", "complex")) if kind in dtype)


def _check_integer(name: str, x: Any) -> None:
    """A traced one is never looked at, so its type is all that can be checked."""
    kind = dtype_of(x) if hasattr(x, "dtype") else type(x).__name__
    if shape := tuple(getattr(x, "shape", ())):
        kind += f" of shape {shape}"
    if kind not in ("int", *INTEGERS):
        raise TypeError(f"a run's {name} must be an integer or a 0-d array of one, not {kind}")


def _plan_run(axis: int, target: Array, source: Array, start: Array | int, *leading: Array | int) -> Call:
    """A cache takes this path for each token and layer, so it checks once all that it can."""
    namespace_for(target), namespace_for(source)
    for name, place in (("start", start), *(("index", entry) for entry in leading)):
        _check_integer(name, place)
    shape = tuple(target.shape[len(leading) :])
    axis = normalize_axis(axis, len(shape))
    if source.ndim != len(shape):
        raise ValueError(f"a run of shape {tuple(source.shape)} does not fit into shape {shape}")
    before, length, size = (ALL,) * axis, source.shape[axis], shape[axis]
    _check_broadcast(source.shape, (*shape[:axis], length, *shape[axis + 1 :]))
    direct = type(target) is type(source) is np.ndarray and target.dtype == source.dtype and not leading

    splice = adapter_of(holder(target)).splice

    def run(target: Array, source: Array, start: Array | int, *leading: Array | int) -> Array:
        traced = splice is not None and known(start) is None
        first = 0 if traced else operator.index(start)
        if not 0 <= first <= size - length:
            raise IndexError(
                f"a run from {first} to {first + length} is out of range for an axis of size {size}"
            )
        key = (*leading, *before, slice(first, first + length), ...)
        if direct and not traced and target.flags.writeable:
            target[key] = source
            return target
        if splice and (traced or not isinstance(target, QuantizedArray)):
            return _splice(target, splice, source, leading, axis, start)
        return _assign(target, source, key)

    return run


@on_its_device
def _splice(
    target: Array, splice: Call, source: Array, leading: Sequence[Any], axis: int, start: Array | int
) -> Array:
    for index, size in zip(leading, target.shape, strict=False):
        check_indices(index, size)
    leading = [int(i) if is_number(i) else widened(i) for i in leading]
    starts = [i + size * (i < 0) for i, size in zip(leading, target.shape, strict=False)]
    axis, starts = axis + len(leading), [*starts, *[0] * axis, start]

    def write(old: Array, new: Array) -> Array:
        """`new` lacks the leading axes, and broadcasts along all but the run's."""
        block = [
            1 if i < len(leading) else new.shape[i - len(leading)] if i == axis else n
            for i, n in enumerate(old.shape)
        ]
        return splice(
            old, namespace_of(old).broadcast_to(new, tuple(block)), [*starts, *[0] * (old.ndim - axis - 1)]
        )

    if not isinstance(target, QuantizedArray):
        return write(target, _like(target, source))
    check_alike("assign", [target, source])
    layout, new = target._layout, _buffers_beside(source, target)
    stored = list(target._stored.shape)
    if axis >= target.ndim - 2:
        if axis != target._row_axis or len(leading) > target.ndim - 2:
            raise ValueError(_WHOLE_ROWS)
        axis, starts = target.ndim - 2, [*starts[: target.ndim - 2], start]
    stored[axis] = source._stored.shape[axis - len(leading)]
    _check_fit(source, tuple(stored[len(leading) :]))
    if axis < target.ndim - 2 and source._matrix == target._matrix:
        return target._with(list(map(write, target.buffers, new)))
    if target._order is not None:
        raise ValueError(
            "rows with permuted columns cannot be assigned at a traced start: `dequantize` first"
        )
    records = map(
        write, layout.untile(target.buffers, target._matrix[0]), layout.untile(new, source._matrix[0])
    )
    return target._with(layout.tile(list(records)))


def _beside(source: Array, target: Array, dtype: str) -> Array:
    """Only a source on the host moves. It is cast first, as the target's library may lack its dtype."""
    if array_api_compat.is_numpy_array(source):
        return constant(cast(source, dtype), like=target)
    namespace_for(target, source)
    return cast(source, dtype)


def _buffers_beside(source: QuantizedArray, target: QuantizedArray) -> Sequence[Array]:
    return [_beside(b, target.buffers[0], dtype_of(b)) for b in source.buffers]


def _set_safely(target: Array, keys: Key, values: Array) -> Array:
    """If an index that could not be checked is out of range, nothing changes."""
    keys, valid = within(target, keys)
    if valid is not None:
        xp, old = namespace_of(target), adapter_of(target).index(target, keys)
        values = xp.where(xp.all(valid), xp.full_like(old, values) if is_number(values) else values, old)
    return _set(target, keys or ..., values)


def _set(target: Array, key: Any, values: Array) -> Array:
    return adapter_of(target).write(target, key, values)


def _assign_quantized(target: QuantizedArray, source: QuantizedArray, index: Any) -> QuantizedArray:
    if not is_number(source):
        namespace_for(source)
    (n, k), layout, keys = target._matrix, target._layout, expand_key(target, index)
    batch, key, columns = split_key(target, keys) if keys else ((), None, None)
    if (
        not isinstance(columns, slice)
        or columns != slice(0, k, 1)
        or key is None
        or getattr(key, "shape", None)
    ):
        raise ValueError(_WHOLE_ROWS)
    if target._order is not None:
        return _assign_permuted(
            target, source, index, batch, isinstance(key, slice) and len(range(n)[key]) == n
        )
    if not isinstance(key, int | slice):  # A traced row may be in any tile.
        check_alike("assign", [target._stored, source])
        old = layout.untile(target.buffers, n)
        pairs = zip(old, layout.untile(_buffers_beside(source, target), source._matrix[0]), strict=True)
        return target._with(layout.tile([_assign(a, b, (*batch, key)) for a, b in pairs]))
    # An integer drops the axis of rows, which leaves the groups along the last axis even of a transpose.
    check_alike("assign", [target if isinstance(key, slice) else target._stored, source])
    rows = range(n)[key if isinstance(key, slice) else slice(key, key + 1 or None)]
    tiles, inside = covering_tiles(rows, layout.rows)
    count = (tiles.stop - tiles.start) * layout.rows
    old = [select(buffer[..., tiles, :, :], batch) for buffer in target.buffers]
    if isinstance(key, slice):
        _check_fit(source, (*old[0].shape[:-3], len(rows), k))
    else:
        _check_fit(source, (*(old[0].shape[:-3] or (1,)), k))
        source = rows_as_matrices(source) if old[0].ndim > 3 else source
    new = _buffers_beside(source, target)
    adapter, places, alike = adapter_of(new[0]), range(count)[inside], source._matrix[0] == len(rows)
    viewed = all(entry is None or isinstance(entry, int | slice) for entry in batch)
    if adapter.memory and viewed and alike and all(map(adapter.is_writeable, target.buffers)):
        copy_rows(adapter.memory, layout, old, places, new, range(len(rows)))
        return target
    if len(rows) < count or places.step != 1 or not alike:
        # The other rows of these tiles stay: even the padding may be rows of an array that this one views.
        new = _merged(target._with(old, (count, k)), source._with(new), places)
    buffers = [_set_safely(a, (*batch, tiles, ALL, ALL), b) for a, b in zip(target.buffers, new, strict=True)]
    return target if all(map(operator.is_, buffers, target.buffers)) else target._with(buffers)


def _merged(old: QuantizedArray, new: QuantizedArray, places: range) -> Sequence[Array]:
    """New tiles for `old`, with the rows of `new` at `places`."""
    xp, layout, count, n = namespace_of(*old.buffers), old._layout, old._matrix[0], new._matrix[0]
    if places.step == 1 and n == len(places) > 0 and old._batch == new._batch:
        return gathered_rows([(old, range(places.start)), (new, range(n)), (old, range(places.stop, count))])
    pairs = zip(layout.untile(old.buffers, count), layout.untile(new.buffers, n), strict=True)
    return layout.tile(
        [_set(xp.asarray(a, copy=True), (..., as_slice(places), ALL, ALL), b) for a, b in pairs]
    )


def _assign_permuted(
    target: QuantizedArray, source: QuantizedArray, index: Any, batch: Key, whole: bool
) -> QuantizedArray:
    """`whole` matrices bring their order of columns, and rows must have that of their new neighbours."""
    check_alike("assign", [x._stored if isinstance(x, QuantizedArray) else x for x in (target, source)])
    order, own = _buffers_beside(source, target)[-1][..., 0, 0, :], target._order
    if not whole and source._matrix[1] == target._matrix[1]:
        source = spoilt_unless(check_same_order("assign", select(own, batch), order), source)
    tiled = _assign_quantized(target._ordered(None), source._ordered(None), index)
    return tiled._ordered(_set_safely(own, (*batch, ALL), order) if whole else own)


def _check_fit(source: QuantizedArray, stored: Shape) -> None:
    shape = source._stored.shape
    if shape[-1] != stored[-1] or not broadcasts_to(shape, stored):
        shown = (*stored[:-2], *stored[:-3:-1]) if source._transposed else stored
        raise ValueError(f"a source of shape {source.shape} does not fit into shape {shown}")
