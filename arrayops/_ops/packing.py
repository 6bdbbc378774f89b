"""Quantized arrays from bytes and back to bytes, with no change of value."""

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import array_api_compat
import numpy as np

from arrayops import _dispatch
from arrayops._arrays import (
    Array,
    Shape,
    at_once,
    dtype_name,
    float_name,
    namespace_of,
    pad,
    reinterpret,
    runs_of,
)
from arrayops._dispatch import Call, portable
from arrayops._formats import FORMATS, PACKED, Scheme, find_format
from arrayops._formats.format import Blocks, Label, label
from arrayops._formats.layout import Layout, serial, tiled
from arrayops._operands import on_its_device
from arrayops._ops.decoding import dequantize
from arrayops._ops.moving import on_host
from arrayops._problems import Repack, View, find_kernel, view_of
from arrayops._quantized import QuantizedArray

_REWORKED_AT_ONCE = 1 << 17  # Bytes of blocks. What is made from them then stays in cache.


@on_its_device
def pack(b: Array, /) -> QuantizedArray:
    """A constant right-hand matrix, or a batch of them, laid out once for `x @ packed`. No value changes."""
    b = dequantize(b)
    xp = namespace_of(b)
    dtype = float_name(b.dtype, xp, "b")
    if b.ndim < 2:
        raise ValueError(f"b must have at least 2 dimensions, not shape {tuple(b.shape)}")
    stored = xp.matrix_transpose(b)
    shape = _blocks(dtype).shape(tuple(stored.shape))
    rows = reinterpret(pad(stored, shape[-2] * PACKED[dtype].scheme.span, axis=-1, zeros=True), "uint8")
    return restore(xp.reshape(rows, shape), dtype, tuple(stored.shape[-2:]), dtype, True)


@on_its_device
def from_bytes(data: Any, /, format: str, shape: Sequence[int]) -> QuantizedArray:
    """A quantized array of `shape` from a GGUF format's blocks, in any buffer or uint8 array.

    The bytes are copied into our layout, so `data` may change afterwards.
    """
    chosen, shape = find_format(format), tuple(map(operator.index, shape))
    if chosen.blocks is None:
        raise ValueError(f"{chosen.name} is not a format of GGUF, and has no blocks: use `from_parts`")
    name, span = chosen.name, chosen.blocks.layout.scheme.span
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
    blocks = chosen.blocks.shape(shape)
    if prod(blocks) != prod(data.shape):
        raise ValueError(f"{name} of shape {shape} takes {prod(blocks)} bytes, not {prod(data.shape)}")
    return restore(xp.reshape(data, blocks), name, shape[-2:], "float32", False)


def to_bytes(q: QuantizedArray) -> bytes:
    if reason := why_no_blocks(q):
        raise ValueError(f"{reason}: use `to_parts`, or `save` it as safetensors")
    if q._transposed:
        raise ValueError(
            f"blocks of {q.format} run along rows, and this array is transposed: use `q.mT.to_bytes()`"
        )
    if q.shape[-1] % (span := q._layout.scheme.span):
        raise ValueError(f"rows of {q.format} are a multiple of {span} long, not shape {q.shape}")
    return on_host(blocks_of(q)).tobytes()


def why_no_blocks(q: QuantizedArray) -> str | None:
    """Why `blocks_of` cannot give those of the array's format."""
    format = FORMATS.get(q.format) or PACKED.get(q.format)
    if not (format and format.blocks):
        return f"GGUF has no type for {q.format}"
    if not format.blocks.writable:
        return f"{q.format} is widened when it is read, and cannot be written back"
    if format.blocks.layout.scheme != q._layout.scheme or q._order is not None:
        return f"GGUF's {q.format} has no place for the factor or the order of columns that this one has"
    return None


def restore(blocks: Array, format: str, matrix: Shape, dtype: str, transposed: bool) -> QuantizedArray:
    """The inverse of `blocks_of`."""
    source, widen = _blocks(format).layout, _blocks(format).widen
    q = from_layout([_reworked(blocks, widen)], source, label(format, source.scheme), matrix, dtype)
    return q.mT if transposed else q


def restore_records(
    records: Array,
    format: str,
    matrix: Shape,
    dtype: str,
    transposed: bool,
    scheme: Scheme,
    stored: Scheme,
    order: Array | None,
) -> QuantizedArray:
    """The inverse of `records_of`."""
    q = from_layout([records], serial(stored), label(format, scheme), matrix, dtype)._ordered(order)
    return q.mT if transposed else q


def blocks_of(q: QuantizedArray) -> Array:
    blocks = _blocks(q.format)
    return _reworked(to_layout(q, blocks.layout)[0], blocks.narrow)


def records_of(q: QuantizedArray) -> Array:
    """For any scheme."""
    return to_layout(q, serial(q._layout.scheme))[0]


def _blocks(format: str) -> Blocks:
    blocks = (FORMATS.get(format) or PACKED[format]).blocks
    assert blocks
    return blocks


def _reworked(blocks: Array, rework: Callable[[Array], Array] | None) -> Array:
    return _dispatch.run(_plan_rework, (rework,), blocks) if rework else blocks


def _plan_rework(rework: Callable[[Array], Array], blocks: Array) -> Call:
    xp, (*leading, size) = namespace_of(blocks), blocks.shape
    count = prod(leading)
    step = at_once(blocks, count, _REWORKED_AT_ONCE, size)

    def definition(blocks: Array) -> Array:
        flat = xp.reshape(blocks, (count, size))
        runs = [rework(flat[run, :]) for run in runs_of(count, step)]
        return xp.reshape(xp.concat(runs), (*leading, runs[0].shape[-1]))

    return portable(definition, blocks)


def from_layout(
    buffers: Sequence[Array], source: Layout, shown: Label, matrix: Shape, dtype: str
) -> QuantizedArray:
    layout = tiled(source.scheme)
    packed = _dispatch.run(_plan_repack, (source, layout, matrix[0]), *buffers)
    return QuantizedArray(packed, layout, matrix, label=shown, dtype=dtype)


def to_layout(q: QuantizedArray, target: Layout) -> Sequence[Array]:
    buffers: Sequence[Array] = _dispatch.run(_plan_repack, (q._layout, target, q._matrix[0]), *q._tiles)
    return buffers


def _plan_repack(source: Layout, target: Layout, n: int, *buffers: Array) -> Call:
    *batch, _, k_tiles, _ = buffers[0].shape
    shapes = target.shapes((*batch, n, k_tiles * source.scheme.span))
    outputs = tuple(View.contiguous(shape, "uint8") for shape in shapes)
    if launch := find_kernel(Repack(source, target, n, tuple(map(view_of, buffers)), outputs), buffers[0]):
        return launch if len(outputs) > 1 else lambda *buffers: (launch(*buffers),)
    if [leaf.record for leaf in source.leaves] == [leaf.record for leaf in target.leaves]:
        return portable(lambda *buffers: target.tile(source.untile(buffers, n)), buffers[0])
    return portable(lambda *buffers: target.write(source.read(buffers, n)), buffers[0])
