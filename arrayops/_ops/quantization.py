"""Quantized arrays from values and from a format's bytes, and back to bytes."""

import functools
import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import array_api_compat
import numpy as np

from arrayops import _dispatch
from arrayops._arrays import (
    Array,
    Shape,
    at_once,
    cast,
    dtype_name,
    float_name,
    is_number,
    known,
    namespace_of,
    normalize_axis,
    pad,
    reinterpret,
)
from arrayops._dispatch import Call, portable
from arrayops._formats import FORMATS, PACKED, Format, find_format
from arrayops._formats.layout import Layout, tiled, unpacked
from arrayops._formats.rounding import Encoder
from arrayops._formats.scheme import Scheme
from arrayops._ops.decoding import dequantize
from arrayops._ops.moving import on_host
from arrayops._problems import Repack, View, find_kernel, view_of
from arrayops._quantized import QuantizedArray, on_its_device

_ENCODED_AT_ONCE = 1 << 17  # Elements. An encoder's temporaries then stay in cache.


def quantize(x: Array, /, format: str, *, axis: int = -1) -> QuantizedArray:
    """Encode a matrix or a batch of them, with groups along `axis`, which is one of the last two.

    A weight of shape (out, in) takes the default axis and is used as `x @ q.mT`; one of shape (in, out)
    takes `axis=-2` and is used as `x @ q`. An axis of any length is padded in memory.

    Raises:
        ValueError: For a value that is not finite or is too large for the format's scales. Where
            the values are traced, its block becomes NaN instead.
    """
    chosen, x = find_format(format), dequantize(x)
    float_name(x.dtype, namespace_of(x), "x")
    if chosen.encoder is None:
        names = ", ".join(name for name, known in FORMATS.items() if known.encoder)
        raise NotImplementedError(
            f"{chosen.layout.name} can be read but not encoded; `quantize` writes {names}"
        )
    if x.ndim < 2:
        raise ValueError(f"x must have at least 2 dimensions, not shape {tuple(x.shape)}")
    if normalize_axis(axis, x.ndim) < x.ndim - 2:
        raise ValueError(f"axis must be one of the last two of shape {tuple(x.shape)}, not {axis}")
    transposed = axis % x.ndim == x.ndim - 2
    result: tuple[QuantizedArray, Array] = _dispatch.run(_plan_quantize, (chosen, transposed), x)
    q, within = result
    if known(within, wait=True) is not None and not within:
        raise _out_of_range(x, chosen, transposed)
    return q


@on_its_device
def pack(b: Array, /) -> QuantizedArray:
    """A constant right-hand matrix, or a batch of them, laid out once for `x @ packed`. No value changes."""
    b = dequantize(b)
    xp = namespace_of(b)
    dtype = float_name(b.dtype, xp, "b")
    if b.ndim < 2:
        raise ValueError(f"b must have at least 2 dimensions, not shape {tuple(b.shape)}")
    stored, layout = xp.matrix_transpose(b), PACKED[dtype].layout
    (shape,) = layout.shapes(tuple(stored.shape))
    rows = reinterpret(pad(stored, shape[-2] * layout.scheme.span, axis=-1, zeros=True), "uint8")
    return _pack([xp.reshape(rows, shape)], layout, PACKED[dtype], tuple(stored.shape[-2:]), dtype, True)


@on_its_device
def from_bytes(data: Any, /, format: str, shape: Sequence[int]) -> QuantizedArray:
    """A quantized array of `shape` from a GGUF format's blocks, in any buffer or uint8 array.

    The bytes are copied into our layout, so `data` may change afterwards.
    """
    chosen, shape = find_format(format), tuple(map(operator.index, shape))
    name, span = chosen.layout.name, chosen.layout.scheme.span
    if not array_api_compat.is_array_api_obj(data):
        try:
            data = np.asarray(memoryview(data)).reshape(-1).view(np.uint8)
        except TypeError:
            raise TypeError(f"data must be a buffer or a uint8 array, not {type(data).__name__}") from None
    xp = namespace_of(data)
    if dtype_name(data.dtype, xp) != "uint8":
        raise TypeError(f"data must be a buffer or a uint8 array, not an array of {data.dtype}")
    if len(shape) < 2 or min(shape) < 0:
        raise ValueError(f"shape must have at least 2 dimensions, none of them negative, not {shape}")
    if shape[-1] % span:
        raise ValueError(f"rows of {name} are a multiple of {span} long, not shape {shape}")
    (blocks,) = chosen.layout.shapes(shape)
    if prod(blocks) != prod(data.shape):
        raise ValueError(f"{name} of shape {shape} takes {prod(blocks)} bytes, not {prod(data.shape)}")
    return _pack([xp.reshape(data, blocks)], chosen.layout, chosen, shape[-2:], "float32", False)


def to_bytes(q: QuantizedArray) -> bytes:
    if q._transposed:
        raise ValueError(
            f"blocks of {q.format} run along rows, and this array is transposed: use `q.mT.to_bytes()`"
        )
    if q.shape[-1] % q.scheme.span:
        raise ValueError(f"rows of {q.format} are a multiple of {q.scheme.span} long, not shape {q.shape}")
    return on_host(blocks_of(q)).tobytes()


def reduce(q: QuantizedArray) -> tuple[Any, ...]:
    """A pickle holds the format's blocks, which do not depend on the layout."""
    return restore, (blocks_of(q), q.format, q._matrix, q._dtype, q._transposed)


def restore(blocks: Array, format: str, matrix: Shape, dtype: str, transposed: bool) -> QuantizedArray:
    """Pickles refer to this function by its module and name, so both must stay."""
    return _pack(
        [blocks], (FORMATS | PACKED)[format].layout, (FORMATS | PACKED)[format], matrix, dtype, transposed
    )


def _plan_quantize(format: Format, transposed: bool, x: Array) -> Call:
    """The call also says whether all values were within the format's limits."""
    xp, source = namespace_of(x), unpacked(format.layout.scheme)
    dtype = dtype_name(x.dtype, xp)

    def definition(x: Array) -> tuple[QuantizedArray, Array]:
        stored = xp.matrix_transpose(x) if transposed else x
        shape = tuple(stored.shape)
        count = prod(shape[:-1])
        step = at_once(x, count, _ENCODED_AT_ONCE, shape[-1])
        rows = xp.reshape(stored, (count, shape[-1]))
        runs = [rows[start : min(start + step, count), :] for start in range(0, max(1, count), step)]
        *parts, within = zip(*(_encode(_groups(run, format), format) for run in runs), strict=True)
        fields = zip(parts, source.shapes(shape), strict=True)
        buffers = [xp.reshape(xp.concat(field), field_shape) for field, field_shape in fields]
        return _pack(buffers, source, format, shape[-2:], dtype, transposed), functools.reduce(
            operator.and_, within
        )

    return portable(definition, x)


def _groups(rows: Array, format: Format) -> Array:
    group = format.layout.scheme.group
    count = -(-rows.shape[-1] // group)
    padded = pad(cast(rows, "float32"), count * group, axis=-1)
    return namespace_of(rows).reshape(padded, (*rows.shape[:-1], count, group))


def _encode(groups: Array, format: Format) -> list[Array]:
    """The buffers of the unpacked layout, and whether all groups fit. Any other gets every bit set."""
    xp, scheme, bad = namespace_of(groups), format.layout.scheme, None
    assert format.encoder
    if not _plainly_within(groups, format.encoder, scheme):
        bad = xp.any(_outside(groups, format)[0], axis=-1, keepdims=True)
        groups = xp.where(bad, xp.zeros_like(groups), groups)
    fields, buffers = format.encoder.encode(groups, scheme), []
    for name, kind in scheme.fields.items():
        values = fields[name]
        if bad is not None:
            values = xp.where(bad, xp.full_like(values, (1 << kind.bits) - 1), values)
        if kind.bits > 8:
            values = xp.concat([values & 0xFF, values >> 8], axis=-1)
        buffers.append(xp.astype(values, xp.uint8, copy=False))
    return [*buffers, True if bad is None else ~xp.any(bad)]


def _plainly_within(groups: Array, encoder: Encoder, scheme: Scheme) -> bool:
    """A quick look at the extremes, where the values can be seen."""
    xp = namespace_of(groups)
    if 0 in groups.shape or known(groups) is None:
        return 0 in groups.shape
    low, high = encoder.limits(xp.min(groups), scheme)
    return bool(xp.min(groups) >= low and xp.max(groups) <= min(high, -low))


def _outside(groups: Array, format: Format) -> tuple[Array, float, Array]:
    """Which values the format cannot hold, and its limits."""
    xp = namespace_of(groups)
    assert format.encoder
    lowest = xp.min(xp.where(xp.isfinite(groups), groups, xp.zeros_like(groups)), axis=-1, keepdims=True)
    low, high = format.encoder.limits(lowest, format.layout.scheme)
    return ~((groups >= low) & (groups <= high)), low, high


@on_its_device
@np.errstate(all="ignore")
def _out_of_range(x: Array, format: Format, transposed: bool) -> ValueError:
    xp = namespace_of(x)
    groups = _groups(xp.matrix_transpose(x) if transposed else x, format)
    outside, low, high = _outside(groups, format)
    first = int(xp.argmax(xp.astype(outside, xp.uint8)))
    *batch, n, group, column = (int(i) for i in np.unravel_index(first, groups.shape))
    limit = high if is_number(high) else float(high[(*batch, n, group, 0)])
    column += group * groups.shape[-1]
    position = (*batch, column, n) if transposed else (*batch, n, column)
    return ValueError(
        f"cannot quantize {float(x[position]):g} at {position}: "
        f"{format.layout.name} holds finite values from {low:g} to {limit:g} there"
    )


def _pack(
    buffers: Sequence[Array], source: Layout, format: Format, matrix: Shape, dtype: str, transposed: bool
) -> QuantizedArray:
    layout = tiled(source.scheme)
    packed = _dispatch.run(_plan_repack, (source, layout, matrix[0]), *buffers)
    return QuantizedArray(
        packed, layout, matrix, format=format.layout.name, dtype=dtype, transposed=transposed
    )


def blocks_of(q: QuantizedArray) -> Array:
    options = q._layout, (FORMATS | PACKED)[q.format].layout, q._matrix[0]
    return _dispatch.run(_plan_repack, options, *q.buffers)[0]


def _plan_repack(source: Layout, target: Layout, n: int, *buffers: Array) -> Call:
    *batch, _, k_tiles, _ = buffers[0].shape
    shapes = target.shapes((*batch, n, k_tiles * source.scheme.span))
    outputs = tuple(View.contiguous(shape, "uint8") for shape in shapes)
    if launch := find_kernel(Repack(source, target, n, tuple(map(view_of, buffers)), outputs), buffers[0]):
        return launch if len(outputs) > 1 else lambda *buffers: (launch(*buffers),)
    if [leaf.record for leaf in source.leaves] == [leaf.record for leaf in target.leaves]:
        return portable(lambda *buffers: target.tile(source.untile(buffers, n)), buffers[0])
    return portable(lambda *buffers: target.write(source.read(buffers, n)), buffers[0])
