"""Quantized arrays from values and from a format's bytes, and back to bytes."""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import array_api_compat
import numpy as np

from arrayops._adapters import find_kernel, view_of
from arrayops._arrays import (
    Array,
    Shape,
    cast,
    dtype_name,
    float_name,
    namespace_of,
    normalize_axis,
    pad,
    reinterpret,
)
from arrayops._dispatch import Call, dispatch
from arrayops._formats import FORMATS, PACKED, Format, find_format
from arrayops._formats.layout import Layout, tiled, unpacked
from arrayops._formats.rounding import Encoder
from arrayops._ops.decoding import dequantize
from arrayops._problems import Repack, View
from arrayops._quantized import QuantizedArray

_ENCODED_AT_ONCE = 1 << 17  # Elements. An encoder's temporaries then stay in cache.


def quantize(x: Array, /, format: str, *, axis: int = -1) -> QuantizedArray:
    """Encode a matrix or a batch of them, with groups along `axis`, which is one of the last two.

    A weight of shape (out, in) takes the default axis and is used as `x @ q.mT`; one of shape (in, out)
    takes `axis=-2` and is used as `x @ q`. An axis of any length is padded in memory.

    Raises:
        ValueError: For a value that is not finite or is too large for the format's scales.
    """
    chosen, x = find_format(format), dequantize(x)
    xp, scheme = namespace_of(x), chosen.layout.scheme
    dtype = float_name(x.dtype, xp, "x")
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
    stored = xp.matrix_transpose(x) if transposed else x
    shape, source = tuple(stored.shape), unpacked(scheme)
    rows = xp.reshape(stored, (prod(shape[:-1]), shape[-1]))
    step, parts = max(1, _ENCODED_AT_ONCE // max(1, shape[-1])), []
    for start in range(0, max(1, rows.shape[0]), step):
        try:
            parts.append(_encode(rows[start : min(start + step, rows.shape[0]), :], chosen, chosen.encoder))
        except _OutOfRange as error:
            row, column, low, high = error.args
            *batch, n = (int(i) for i in np.unravel_index(start + row, shape[:-1]))
            position = (*batch, column, n) if transposed else (*batch, n, column)
            raise ValueError(
                f"cannot quantize {float(x[position]):g} at {position}: "
                f"{chosen.layout.name} holds finite values from {low:g} to {high:g} there"
            ) from None
    fields = zip(zip(*parts, strict=True), source.shapes(shape), strict=True)
    buffers = [xp.reshape(xp.concat(field), field_shape) for field, field_shape in fields]
    return _pack(buffers, source, chosen, shape[-2:], dtype, transposed)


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
    return np.from_dlpack(_blocks(q), device="cpu").tobytes()


def reduce(q: QuantizedArray) -> tuple[Any, ...]:
    """A pickle holds the format's blocks, which do not depend on the layout."""
    return restore, (_blocks(q), q.format, q._matrix, q._dtype, q._transposed)


def restore(blocks: Array, format: str, matrix: Shape, dtype: str, transposed: bool) -> QuantizedArray:
    """Pickles refer to this function by its module and name, so both must stay."""
    return _pack(
        [blocks], (FORMATS | PACKED)[format].layout, (FORMATS | PACKED)[format], matrix, dtype, transposed
    )


class _OutOfRange(Exception):
    """Its arguments are the row, the column and the two limits."""


@np.errstate(all="ignore")
def _encode(rows: Array, format: Format, encoder: Encoder) -> list[Array]:
    """The buffers of the unpacked layout."""
    xp, scheme, (n, k) = namespace_of(rows), format.layout.scheme, rows.shape
    count = -(-k // scheme.group)
    groups = xp.reshape(pad(cast(rows, "float32"), count * scheme.group, axis=-1), (n, count, scheme.group))
    if n * k and not array_api_compat.is_lazy_array(rows):
        _check_range(groups, format, encoder)
    fields, buffers = encoder.encode(groups, scheme), []
    for name, kind in scheme.fields.items():
        values = fields[name]
        if kind.bits > 8:
            values = xp.concat([values & 0xFF, values >> 8], axis=-1)
        buffers.append(xp.astype(values, xp.uint8, copy=False))
    return buffers


def _check_range(groups: Array, format: Format, encoder: Encoder) -> None:
    xp, scheme = namespace_of(groups), format.layout.scheme
    low, high = encoder.limits(xp.min(groups), scheme)
    if xp.min(groups) >= low and xp.max(groups) <= min(high, -low):
        return
    lowest = xp.min(xp.where(xp.isfinite(groups), groups, xp.zeros_like(groups)), axis=-1, keepdims=True)
    low, high = encoder.limits(lowest, scheme)
    outside = xp.reshape(~((groups >= low) & (groups <= high)), (-1,))
    if xp.any(outside):
        first = int(xp.argmax(xp.astype(outside, xp.uint8)))
        limit = xp.reshape(xp.zeros_like(groups) + high, (-1,))[first]
        raise _OutOfRange(*divmod(first, groups.shape[1] * scheme.group), low, float(limit))


def _pack(
    buffers: Sequence[Array], source: Layout, format: Format, matrix: Shape, dtype: str, transposed: bool
) -> QuantizedArray:
    layout = tiled(source.scheme)
    packed = dispatch(_plan_repack, (source, layout, matrix[0]), *buffers)
    return QuantizedArray(
        packed, layout, matrix, format=format.layout.name, dtype=dtype, transposed=transposed
    )


def _blocks(q: QuantizedArray) -> Array:
    return dispatch(_plan_repack, (q._layout, (FORMATS | PACKED)[q.format].layout, q._matrix[0]), *q.buffers)[
        0
    ]


def _plan_repack(source: Layout, target: Layout, n: int, *buffers: Array) -> Call:
    *batch, _, k_tiles, _ = buffers[0].shape
    shapes = target.shapes((*batch, n, k_tiles * source.scheme.span))
    outputs = tuple(View.contiguous(shape, "uint8") for shape in shapes)
    if launch := find_kernel(Repack(source, target, n, tuple(map(view_of, buffers)), outputs), buffers[0]):
        return launch if len(outputs) > 1 else lambda *buffers: (launch(*buffers),)
    if [leaf.record for leaf in source.leaves] == [leaf.record for leaf in target.leaves]:
        return lambda *buffers: target.tile(source.untile(buffers, n))
    return lambda *buffers: target.write(source.read(buffers, n))
