"""Indices into dense arrays: making them, checking them, and selecting by ones that cannot be checked."""

import numpy as np

from arrayops._adapters import Array
from arrayops._arrays import along, constant, dtype_of, is_number, known
from arrayops._libraries import namespace_of


def as_slice(entries: range) -> slice:
    """The one slice for these entries, with its ends inside the axis, as the standard requires."""
    if not entries:
        return slice(0, 0, 1)
    step = entries.step if len(entries) > 1 else 1
    stop = entries[-1] + (1 if step > 0 else -1)
    return slice(entries[0], stop if stop >= 0 else None, step)


def gather(x: Array, indices: Array, axis: int) -> Array:
    """`take` with indices of any shape, which may be negative."""
    xp = namespace_of(x)
    flat = widened(xp.reshape(indices, (-1,)))
    if xp.isdtype(indices.dtype, "signed integer"):
        flat = xp.where(flat < 0, flat + x.shape[axis], flat)
    scattered = isinstance(x, np.ndarray) and not (x.flags.c_contiguous and x.flags.aligned)
    taken = x[along(axis, flat)] if scattered else xp.take(x, flat, axis=axis)  # `take` would copy all of it.
    return xp.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def widened(indices: Array) -> Array:
    """In a dtype that also holds the size of an axis."""
    xp = namespace_of(indices)
    return indices if xp.iinfo(indices.dtype).bits >= 32 else xp.astype(indices, xp.int32)


def in_range(indices: Array, size: int) -> tuple[Array, Array]:
    """For indices that could not be checked: them with 0 for any out of range, and which were within it."""
    xp, indices = namespace_of(indices), widened(indices)
    valid = indices < size
    if xp.isdtype(indices.dtype, "signed integer"):
        valid = valid & (indices >= -size)
    return xp.where(valid, indices, xp.zeros_like(indices)), valid


def blank(x: Array, valid: Array, after: int, fill: int = 0) -> Array:
    """`x` with NaN, or `fill` if it has none, where not `valid`. That broadcasts to all but `after` axes."""
    xp = namespace_of(x)
    real = any(kind in dtype_of(x) for kind in ("float", "complex"))
    valid = xp.reshape(valid, (*valid.shape, *[1] * after))
    chosen = xp.where(valid, x, xp.full_like(valid, xp.nan if real else fill, dtype=x.dtype))
    return xp.astype(chosen, x.dtype, copy=False)  # CuPy's `where` widens bfloat16.


def select_safely(x: Array, indices: Array, axis: int, fill: int = 0) -> Array:
    """`gather` for a caller's indices, which are checked if they can be, and otherwise may give blanks."""
    if check_indices(indices, x.shape[axis]):
        return gather(x, indices, axis)
    indices, valid = in_range(indices, x.shape[axis])
    return blank(gather(x, indices, axis), valid, x.ndim - 1 - axis, fill)


def look_up(table: np.ndarray, indices: Array) -> Array:
    """`table[indices]` for a table on the host and indices that are not negative."""
    xp = namespace_of(indices)
    return xp.reshape(xp.take(constant(table, like=indices), xp.reshape(indices, (-1,))), indices.shape)


def check_indices(indices: Array | int, size: int) -> bool:
    """Raise IndexError unless all of `indices` fit an axis of `size`, and say whether that could be told."""
    values: Array = known(indices)
    if values is None and (size or 0 in getattr(indices, "shape", ())):
        return False
    values = 0 if values is None else values  # No index fits an empty axis.
    extremes = [values]
    if not is_number(values):
        extremes = (
            [] if 0 in values.shape else [getattr(namespace_of(values), f)(values) for f in ("min", "max")]
        )
    for index in map(int, extremes):
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range for an axis of size {size}") from None
    return True
