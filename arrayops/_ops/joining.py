"""Joining arrays and cutting them. Codes are moved, and never quantized again."""

import operator
from collections.abc import Sequence
from itertools import pairwise
from math import lcm

import numpy as np

from arrayops._arrays import FLOATS, Array, along, cast, dtype_of, namespace_of, normalize_axis, promote
from arrayops._indices import as_slice
from arrayops._operands import namespace_for, on_its_device
from arrayops._ops.permuting import check_same_order, spoilt_unless
from arrayops._ops.shifting import copied, copy_of, covering_tiles, gathered_rows, joined
from arrayops._quantized import QuantizedArray


def concat(xs: Sequence[Array], /, *, axis: int | None = 0) -> Array:
    """Join arrays along `axis`. Quantized arrays of one format give a quantized array with the same values.

    Along their groups, each but the last must end on a block's edge.
    """
    return _concat(_first("concat", xs), xs, axis)


def _first(op: str, xs: Sequence[Array]) -> Array:
    if not isinstance(xs, list | tuple) or not xs:
        raise TypeError(f"{op} takes a list or a tuple of at least one array")
    for x in xs:
        namespace_for(x)
    return xs[0]


def _promoted(xs: Sequence[Array]) -> Sequence[Array]:
    """Dense arrays as the library can join them: it may not know how float16 and bfloat16 mix."""
    names = [dtype_of(x) for x in xs]
    return [cast(x, promote(*names)) for x in xs] if set(names) <= set(FLOATS) else xs


@on_its_device
def _concat(first: Array, xs: Sequence[Array], axis: int | None) -> Array:
    xp = namespace_for(*xs)
    if not any(isinstance(x, QuantizedArray) for x in xs):
        return xp.concat(_promoted(xs), axis=axis)
    check_alike("concat", xs)
    if axis is None:
        raise ValueError("flattening would break up the groups: `dequantize` first, or give an axis")
    axis = normalize_axis(axis, first.ndim)
    if len({(x.ndim, *x.shape[:axis], *x.shape[axis + 1 :]) for x in xs}) > 1:
        raise ValueError(f"shapes {[x.shape for x in xs]} differ on another axis than {axis}")
    layout, (n, k), total = first._layout, first._matrix, sum(x.shape[axis] for x in xs)
    dtype, parts = promote(*(x._dtype for x in xs)), [x.buffers for x in xs]

    def join(parts: Sequence[Sequence[Array]], axis: int) -> list[Array]:
        return [joined(buffers, axis) for buffers in zip(*parts, strict=True)]

    if axis < first.ndim - 2:
        return first._with(join(parts, axis), dtype=dtype)
    if axis == first._row_axis:
        xs = [spoilt_unless(check_same_order("concat", first._order, x._order), x) for x in xs]
        if any(x.shape[axis] % layout.rows for x in xs[:-1]):
            tiles = gathered_rows([(x, range(x.shape[axis])) for x in xs])
        else:
            tiles = join([x._tiles for x in xs], -3)
        return first._with([*tiles, *map(copy_of, first.buffers[len(tiles) :])], (total, k), dtype=dtype)
    sizes = [x.shape[axis] for x in xs]
    _check_edges("joining", first, sizes)
    wide = first._with(join([x._tiles for x in xs], -2), (n, total), dtype=dtype)
    if first._order is None:
        return wide
    return wide._ordered(xp.concat([x._order + sum(sizes[:i]) for i, x in enumerate(xs)], axis=-1))


def _check_edges(doing: str, q: QuantizedArray, sizes: Sequence[int]) -> None:
    """Parts of these sizes along the groups must meet where blocks do."""
    if isinstance(group := q.scheme.group, str) and len(sizes) > 1:
        raise ValueError(
            f"{q.format} has a scale for each {group}, so rows cannot be joined or cut: `dequantize` first"
        )
    edge = lcm(q._layout.scheme.span, q.scheme.columns(q._matrix[1]))
    if any(size % edge for size in sizes[:-1]):
        raise ValueError(
            f"{doing} {q.format} along its groups needs multiples of {edge}, not sizes {sizes}: "
            "`dequantize` first"
        )


def stack(xs: Sequence[Array], /, *, axis: int = 0) -> Array:
    """Join arrays of one shape along a new `axis`. Quantized arrays of one format stay quantized.

    The groups must still run along one of the last two axes, and the new axis cannot follow theirs.
    """
    return _stack(_first("stack", xs), xs, axis)


@on_its_device
def _stack(first: Array, xs: Sequence[Array], axis: int) -> Array:
    xp = namespace_for(*xs)
    if len({tuple(x.shape) for x in xs}) > 1:
        raise ValueError(f"stack needs arrays of one shape, not {[tuple(x.shape) for x in xs]}")
    axis = normalize_axis(axis, first.ndim + 1)
    if not any(isinstance(x, QuantizedArray) for x in xs):
        return xp.stack(_promoted(xs), axis=axis)
    check_alike("stack", xs)
    if axis <= first.ndim - 2:
        return concat([x[along(axis, None)] for x in xs], axis=axis)
    if axis == first.ndim or first._transposed:
        raise ValueError(f"a new axis {axis} would break up the groups of {first.format}: `dequantize` first")
    return concat(list(map(rows_as_matrices, xs)), axis=axis)


@on_its_device
def split(x: Array, parts: int | Sequence[int], /, *, axis: int = 0) -> list[Array]:
    """`x` cut along `axis`, into a number of equal `parts` or at a list of positions.

    Parts may share memory with `x`. Those of a quantized array stay quantized, so cuts along its groups must
    be on the edges of blocks.

    Example:
        >>> q, k, v = ao.split(fused, [4096, 5120])
    """
    namespace_for(x)
    axis = normalize_axis(axis, x.ndim)
    runs = _runs(x.shape[axis], parts)
    if not isinstance(x, QuantizedArray) or axis < x.ndim - 2 or axis == x._row_axis or len(runs) == 1:
        return [x[along(axis, as_slice(run))] for run in runs]
    if x._order is not None:
        raise ValueError("permuted columns cannot be cut, since groups lie on both sides: `dequantize` first")
    _check_edges("cutting", x, [len(run) for run in runs if run])
    return [_columns(x, run) for run in runs]


def _runs(size: int, parts: int | Sequence[int]) -> list[range]:
    try:
        if isinstance(parts, list | tuple | range) or (isinstance(parts, np.ndarray) and parts.ndim):
            cuts = [slice(operator.index(cut)).indices(size)[1] for cut in parts]
        elif (count := operator.index(parts)) > 0 and size % count == 0:  # type: ignore[arg-type]
            cuts = [i * size // count for i in range(1, count)]
        else:
            raise ValueError(f"an axis of size {size} does not split into {count} equal parts")
    except TypeError:
        raise TypeError(f"parts must be an integer or a list of integers, not {parts!r}") from None
    if cuts != sorted(cuts):
        raise ValueError(f"the positions to cut at must be in order, not {parts}")
    return [range(start, stop) for start, stop in pairwise([0, *cuts, size])]


def _columns(q: QuantizedArray, run: range) -> QuantizedArray:
    """A copy of stored columns that start on the edge of a span."""
    spans, _ = covering_tiles(run, q._layout.scheme.span)
    return q._with([copy_of(buffer[..., spans, :]) for buffer in q._tiles], (q._matrix[0], len(run)))


@on_its_device
def tile(x: Array, reps: int | Sequence[int], /) -> Array:
    """`x` repeated `reps[i]` times along each axis. The shorter of `reps` and the shape gains leading ones.

    A quantized array stays quantized, so to repeat along its groups, its rows must be whole blocks.
    """
    xp = namespace_for(x)
    try:
        counts = tuple(map(operator.index, reps if isinstance(reps, list | tuple) else (reps,)))
    except TypeError:
        raise TypeError(f"reps must be an integer or a tuple of integers, not {reps!r}") from None
    if min(counts, default=0) < 0:
        raise ValueError(f"reps must not be negative, not {reps}")
    if not isinstance(x, QuantizedArray):
        return xp.tile(x, counts)
    result = (copied(x) if set(counts) <= {1} else x)[(None,) * (len(counts) - x.ndim)]
    for axis, count in zip(range(-1, -1 - len(counts), -1), reversed(counts), strict=True):
        if count > 1:
            result = concat([result] * count, axis=axis)
        elif count == 0 and axis == -1 - x._transposed:
            result = _columns(result._ordered(None), range(0))
        elif count == 0:
            result = result[along(axis, slice(0, 0))]
    return result


def check_alike(op: str, xs: Sequence[Array]) -> None:
    names = [x.format if isinstance(x, QuantizedArray) else "dense" for x in xs]
    if len(set(names)) > 1:
        raise ValueError(
            f"{op} cannot mix {' and '.join(dict.fromkeys(names))}: `dequantize` or `quantize` first"
        )
    if (
        len(schemes := dict.fromkeys(x._layout.scheme for x in xs)) > 1
        or len({x.scheme.group for x in xs}) > 1
    ):
        shown = dict.fromkeys(x.scheme for x in xs)
        raise ValueError(
            f"{op} cannot mix {' and '.join(map(repr, shown if len(shown) > 1 else schemes))}: "
            "`dequantize` or `quantize` first"
        )
    if len({x._order is None for x in xs}) > 1:
        raise ValueError(f"{op} cannot mix arrays with and without permuted columns: `dequantize` first")
    if len({x._transposed for x in xs}) > 1:
        raise ValueError(f"{op} cannot mix arrays whose groups run along different axes: `dequantize` first")


def rows_as_matrices(q: QuantizedArray) -> QuantizedArray:
    """`q[..., None, :]`."""
    (n, k), layout = q._matrix, q._layout
    rows = q._with(layout.tile([rows[..., None, :, :] for rows in layout.untile(q._tiles, n)]), (1, k))
    if (order := q._order) is None:
        return rows
    return rows._ordered(namespace_of(order).broadcast_to(order[..., None, :], (*q._batch, n, k)))
