"""From codes to values."""

from collections.abc import Iterator
from math import prod

import numpy as np

from arrayops._adapters import find_kernel, view_of
from arrayops._arrays import (
    Array,
    DType,
    along,
    cast,
    check_indices,
    float_name,
    gather,
    look_up,
    namespace_of,
    reinterpret,
)
from arrayops._dispatch import Call, dispatch, quietly
from arrayops._formats.scheme import Scheme
from arrayops._problems import Decode, View
from arrayops._quantized import QuantizedArray, namespace_for

SLAB = 1 << 19  # Elements decoded at a time, which as float32 stay in the last-level cache.


def dequantize(x: Array, /, *, dtype: DType = None) -> Array:
    """The values of a quantized array, in `dtype` or else its own. A dense array passes through.

    Values are computed in float32, exactly as the format defines them, and then cast.
    """
    if isinstance(x, QuantizedArray):
        return dispatch(_plan, (dtype,), x, None)
    xp = namespace_of(x)
    return x if dtype is None else cast(x, float_name(dtype, xp, "dtype"))


def decode_rows(q: QuantizedArray, rows: Array, dtype: DType) -> Array:
    """`take` along the axis of stored rows."""
    try:
        return dispatch(_plan, (dtype,), q, rows)
    except IndexError:
        check_indices(rows, q._matrix[0])
        raise


def slabs(q: QuantizedArray, copies: int = 1) -> Iterator[tuple[slice, QuantizedArray]]:
    """Runs of stored rows that are small enough to decode `copies` times over: at least one."""
    (n, k), tile = q._matrix, q._layout.rows
    tiles = max(1, SLAB // max(1, copies * prod(q._batch) * tile * k))
    for start in range(0, max(1, n), tiles * tile):
        stop = min(n, start + tiles * tile)
        buffers = [buffer[..., start // tile : -(-stop // tile), :, :] for buffer in q.buffers]
        yield slice(start, stop), q._with(buffers, (stop - start, k), transposed=False)


def _plan(dtype: DType, q: QuantizedArray, rows: Array | None) -> Call:
    xp = namespace_for(q, rows)
    name = q._dtype if dtype is None else float_name(dtype, xp, "dtype")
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

    def definition(q: QuantizedArray, rows: Array | None) -> Array:
        source = q if rows is None else _select(q, rows)
        parts = [cast(_values(slab), name) for _, slab in slabs(source)]
        values = xp.reshape(xp.concat(parts, axis=-2), (*batch, *chosen, k))
        return xp.moveaxis(values, -1, len(batch)) if q._transposed else values

    return quietly(definition)


def _select(q: QuantizedArray, rows: Array) -> QuantizedArray:
    """The stored `rows`, flattened, touching only their tiles."""
    xp, layout, (n, k), axis = namespace_of(rows), q._layout, q._matrix, q.ndim - 2
    check_indices(rows, n)
    rows = xp.astype(xp.reshape(rows, (-1,)), xp.int64 if rows.dtype == xp.uint64 else xp.int32)
    rows, count = xp.where(rows < 0, rows + n, rows), rows.shape[0]
    tiles = [gather(buffer, rows // layout.rows, axis) for buffer in q.buffers]
    places = xp.arange(count, dtype=rows.dtype, device=q.device) * layout.rows + rows % layout.rows
    records = [gather(records, places, axis) for records in layout.untile(tiles, count * layout.rows)]
    return q._with(layout.tile(records), (count, k))


def _values(q: QuantizedArray) -> Array:
    """The stored matrices in float32, or in the dtype that they were packed from."""
    (n, k), scheme = q._matrix, q.scheme
    if scheme.floats:
        (records,) = q._layout.untile(q.buffers, n)
        *rows, spans, size = records.shape
        return reinterpret(namespace_of(records).reshape(records, (*rows, spans * size)), scheme.floats)[
            ..., :k
        ]
    fields = q._layout.read(q.buffers, n)
    xp, spans = namespace_of(*q.buffers), tuple(fields["codes"].shape[:-1])
    levels = look_up(np.asarray(scheme.levels, np.float32), fields["codes"])
    values = xp.reshape(levels, (*spans, scheme.span // scheme.group, scheme.group))
    values = values * _per_group(fields, "scales", scheme)
    if scheme.offset:
        values = values - _per_group(fields, "offsets", scheme)
    return xp.reshape(values, (*spans[:-1], spans[-1] * scheme.span))[along(-1, slice(0, k))]


def _per_group(fields: dict[str, Array], name: str, scheme: Scheme) -> Array:
    values = look_up(scheme.fields[name].values, fields[name])
    if scheme.block:
        values = values * look_up(scheme.fields[f"block_{name}"].values, fields[f"block_{name}"])
    return values[..., None]
