"""From codes to values."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

import numpy as np

from arrayops import _dispatch
from arrayops._arrays import (
    Array,
    DType,
    along,
    at_once,
    cast,
    constant,
    float_name,
    known,
    namespace_of,
    reinterpret,
    runs_of,
)
from arrayops._dispatch import Call, portable
from arrayops._formats.layout import Layout
from arrayops._formats.scheme import Scheme
from arrayops._indices import blank, check_indices, gather, in_range, look_up
from arrayops._operands import beside, namespace_for
from arrayops._ops import chunked
from arrayops._ops.permuting import in_order, inverse
from arrayops._problems import Decode, View, find_kernel, view_of
from arrayops._quantized import QuantizedArray

SLAB = 1 << 19  # Elements decoded at a time, which as float32 stay in the last-level cache.


def dequantize(x: Array, /, *, dtype: DType = None) -> Array:
    """The values of a quantized array, in `dtype` or else its own. A dense array passes through.

    Values are computed in float32, exactly as the format defines them, and then cast.
    """
    if isinstance(x, QuantizedArray):
        return _dispatch.run(plan_decoding, (dtype,), x, None)
    xp = namespace_of(x)
    if dtype is None:
        return x
    with beside(x):
        return cast(x, float_name(dtype, xp, "dtype"))


def slabs(q: QuantizedArray, copies: int = 1) -> Iterator[tuple[slice, QuantizedArray]]:
    """Runs of stored rows that are small enough to decode `copies` times over: at least one."""
    (n, k), tile = q._matrix, q._layout.rows
    tiles = at_once(q.buffers[0], n, SLAB, copies * prod(q._batch) * tile * k)
    for rows in runs_of(n, tiles * tile):
        buffers = [buffer[..., rows.start // tile : -(-rows.stop // tile), :, :] for buffer in q._tiles]
        yield rows, q._retiled(buffers, (rows.stop - rows.start, k), transposed=False)


def plan_decoding(dtype: DType, q: QuantizedArray, rows: Array | None) -> Call:
    """For all the stored rows, or for some."""
    xp = namespace_for(q, rows)
    name = q._dtype if dtype is None else float_name(dtype, xp, "dtype")
    if q._order is not None:
        return partial(_unpermuted, name)
    (n, k), batch = q._matrix, q._batch
    chosen = (n,) if rows is None else tuple(rows.shape)
    result = out = View.contiguous((*batch, k, *chosen) if q._transposed else (*batch, *chosen, k), name)
    if q._transposed:
        strides = list(result.strides)
        strides.append(strides.pop(len(batch)))
        out = View((*batch, *chosen, k), name, tuple(strides))
    weight = tuple(map(view_of, q.buffers))
    problem = Decode(q._layout, weight, n, None if rows is None else view_of(rows), out, (result,))
    if launch := find_kernel(problem, q.buffers[0]):
        return lambda q, rows: launch(*q._buffers, rows)
    if rows is None and chunked.is_chunked(q.buffers[0]):
        return partial(chunked.decoded, dequantize, name)

    @partial(portable, like=q.buffers[0])
    def definition(q: QuantizedArray, rows: Array | None) -> Array:
        if rows is None:
            values = xp.concat(
                [cast(values_of(s._layout, s.buffers, *s._matrix), name) for _, s in slabs(q)], axis=-2
            )
        else:
            values = cast(rows_of(q._layout, q.buffers, n, k, rows), name)
        return xp.moveaxis(values, -1, len(batch)) if q._transposed else values

    def checked(q: QuantizedArray, rows: Array) -> Array:
        check_indices(rows, n)
        return definition(q, rows)

    return definition if rows is None else checked


def _unpermuted(dtype: str, q: QuantizedArray, rows: Array | None) -> Array:
    values = _dispatch.run(plan_decoding, (dtype,), q._ordered(None), rows)
    inner = values.ndim - len(q._batch)
    with beside(values):
        return in_order(values, inverse(q._order), -inner if q._transposed else -1, inner)


def rows_of(layout: Layout, buffers: Sequence[Array], n: int, k: int, rows: Array) -> Array:
    """`values_of` some stored rows, touching only their tiles. Rows out of range give NaN."""
    xp, axis, (chosen, valid) = namespace_of(rows), buffers[0].ndim - 3, in_range(rows, n)
    chosen = xp.astype(xp.reshape(chosen, (-1,)), xp.int32)
    chosen, count = xp.where(chosen < 0, chosen + n, chosen), chosen.shape[0]
    parts = []
    for run in runs_of(count, at_once(rows, count, SLAB, layout.rows * k)):
        some = chosen[run]
        tiles, size = [gather(buffer, some // layout.rows, axis) for buffer in buffers], some.shape[0]
        places = constant(np.arange(size, dtype=np.int32), like=rows) * layout.rows + some % layout.rows
        records = [gather(records, places, axis) for records in layout.untile(tiles, size * layout.rows)]
        parts.append(values_of(layout, layout.tile(records), size, k))
    values = xp.reshape(xp.concat(parts, axis=-2), (*buffers[0].shape[:axis], *rows.shape, k))
    return values if known(rows) is not None else blank(values, valid, 1)


def values_of(layout: Layout, buffers: Sequence[Array], n: int, k: int) -> Array:
    """The stored matrices in float32, or in the dtype that they were packed from."""
    xp, scheme = namespace_of(*buffers), layout.scheme
    if scheme.floats:
        (records,) = layout.untile(buffers, n)
        *rows, spans, size = records.shape
        return reinterpret(xp.reshape(records, (*rows, spans * size)), scheme.floats)[..., :k]
    fields = layout.read(buffers, n)
    spans = tuple(fields["codes"].shape[:-1])
    levels = look_up(np.asarray(scheme.levels, np.float32) * np.float32(scheme.unit), fields["codes"])
    values = xp.reshape(levels, (*spans, scheme.span // scheme.group, scheme.group))
    if scheme.zero:
        values = values - factors_of(fields, "zeros", scheme)[..., None]
    values = values * factors_of(fields, "scales", scheme)[..., None]
    if scheme.offset:
        values = values - factors_of(fields, "offsets", scheme)[..., None]
    return xp.reshape(values, (*spans[:-1], spans[-1] * scheme.span))[along(-1, slice(0, k))]


def factors_of(fields: dict[str, Array], name: str, scheme: Scheme) -> Array:
    """Each group's scale, zero or offset in float32."""
    values = scheme.fields[name].read(fields[name])
    return values * scheme.fields[f"block_{name}"].read(fields[f"block_{name}"]) if scheme.block else values
