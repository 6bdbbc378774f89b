"""Quantized arrays from codes and scales, and back to those."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from arrayops._arrays import (
    FLOATS,
    INTEGERS,
    Array,
    Shape,
    broadcasts_to,
    cast,
    constant,
    dtype_named,
    dtype_of,
    is_number,
    known,
    namespace_of,
    pad,
    promote,
    reinterpret,
)
from arrayops._formats import Scheme, name_of
from arrayops._formats.format import Label, label
from arrayops._formats.layout import Layout, streamed, unpacked
from arrayops._formats.scheme import REALS
from arrayops._operands import namespace_for, on_its_device
from arrayops._ops.decoding import factors_of
from arrayops._ops.packing import from_layout, to_layout
from arrayops._quantized import QuantizedArray


class Parts(NamedTuple):
    """The arguments of `from_parts`."""

    codes: Array
    scales: Array
    scheme: Scheme
    zeros: Array | None = None
    offsets: Array | None = None
    permutation: Array | None = None


@on_its_device
def from_parts(
    codes: Array,
    scales: Array,
    /,
    scheme: Scheme,
    *,
    zeros: Array | None = None,
    offsets: Array | None = None,
    permutation: Array | None = None,
) -> QuantizedArray:
    """A quantized array with the float32 values `scales * (table[codes] - zeros) - offsets`.

    Args:
        codes: Integers from 0 up, of shape `(..., N, K)`.
        scales, zeros, offsets: Each broadcasts to `(..., N, ceil(K / group))`. They keep their precision,
            up to float32's, whatever the scheme's `scale_dtype`.
        permutation: Column `j` of the codes is column `permutation[..., j]` of the array.

    Example:
        >>> codes, scales = np.array([[0, 1, 2, 3]]), np.array([[0.5]])
        >>> np.asarray(ao.from_parts(codes, scales, ao.Scheme(2, "row", [-3, -1, 1, 3])))
        array([[-1.5, -0.5,  0.5,  1.5]], dtype=float32)
    """
    if not isinstance(scheme, Scheme) or scheme.floats:
        raise TypeError(f"scheme must be a Scheme with scales, such as `q.scheme`, not {scheme!r}")
    xp = namespace_of(codes)
    namespace_for(codes, scales, zeros, offsets, permutation)
    if codes.ndim < 2:
        raise ValueError(f"codes must have at least 2 dimensions, not shape {tuple(codes.shape)}")
    _check_range("codes", codes, len(scheme.table or scheme.levels))
    plain = replace(scheme, block=None, block_dtype="float16", scale_dtype="float32")
    plain, factors = _factors(plain, tuple(codes.shape), codes, scales, zeros, offsets)
    k, shown = codes.shape[-1], label(name_of(replace(plain, table=scheme.table)), scheme)
    q = assemble(
        unpacked(plain.stored(k)), shown, k, xp.astype(codes, xp.uint8, copy=False), factors, "float32"
    )
    return _permuted(q, permutation)


def from_stream(
    stream: Array,
    k: int,
    scales: Array,
    scheme: Scheme,
    *,
    zeros: Array | None = None,
    offsets: Array | None = None,
    factor: float | None = None,
    permutation: Array | None = None,
    name: str,
    dtype: str,
) -> QuantizedArray:
    """`from_parts` for rows of `k` codes that are each a little-endian stream of bits, in uint8.

    Scales that the scheme holds in 8 bits come as those bytes. Under a block they come with a `factor`.
    """
    shape = (*stream.shape[:-1], k)
    if scheme.scale_dtype in REALS:
        scheme, factors = _factors(scheme, shape, stream, scales, zeros, offsets)
    else:
        factors = [_broadcast("scales", scales, scheme, shape)[..., None]]
        if scheme.block:
            factors.append(np.array([[[factor]]], scheme.block_dtype).view(np.uint8))
    q = assemble(streamed(scheme.stored(k)), label(name, scheme), k, stream, factors, dtype)
    return _permuted(q, permutation)


def assemble(
    source: Layout, shown: Label, k: int, codes: Array, factors: Sequence[Array], dtype: str
) -> QuantizedArray:
    """From the bytes of each row's codes, and those of each field as `(..., N, groups, bytes)`.

    Rows are filled out to whole spans, and scales are repeated where the layout's groups are shorter.
    A second level of scales must be one for the whole row.
    """
    xp, stored, rows = namespace_of(codes), source.scheme, tuple(codes.shape[:-1])
    shapes = source.shapes((*rows, k))
    size = shapes[0][-2] * shapes[0][-1]
    buffers = [pad(codes[..., : min(size, codes.shape[-1])], size, axis=-1, zeros=True)]
    for field, values in zip(list(stored.fields.values())[1:], factors, strict=True):
        count, given = shapes[0][-2] * stored.span // field.columns, values.shape[-2]
        groups = np.minimum(np.arange(count) * field.columns // shown.scheme.columns(k), given - 1)
        if given != 1 and not np.array_equal(groups, np.arange(given)):
            values = xp.take(values, constant(groups.astype(np.int32), like=codes), axis=values.ndim - 2)
        buffers.append(xp.broadcast_to(values, (*rows, count, values.shape[-1])))
    return from_layout(list(map(xp.reshape, buffers, shapes)), source, shown, (rows[-1], k), dtype)


@on_its_device
def to_parts(q: QuantizedArray) -> Parts:
    stored, k = q._layout.scheme, q._matrix[1]
    if stored.floats:
        raise ValueError(f"packed {q.format} has no codes and scales: `dequantize` gives its values")
    if q._transposed:
        raise ValueError("groups run along rows, and this array is transposed: use `q.mT.to_parts()`")
    xp, layout = namespace_of(q._tiles[0]), unpacked(stored)
    codes, *others = to_layout(q, layout)
    fields: dict[str, Array] = {}
    for leaf, records in zip(layout.leaves[1:], others, strict=True):
        fields |= leaf.record.read(records)

    def row(values: Array, length: int, step: int = 1) -> Array:
        whole = xp.reshape(values, (*values.shape[:-2], values.shape[-2] * values.shape[-1]))
        return whole[..., :length:step]

    step, dtype = -(-q.scheme.columns(k) // stored.group), _shown_dtype(stored.scale_dtype, codes)
    factors = {
        name: cast(row(factors_of(fields, name, stored), -(-k // stored.group), step), dtype)
        for name in ("scales", "zeros", "offsets")
        if name in fields
    }
    return Parts(row(codes, k), scheme=q.scheme, permutation=q._order, **factors)


def _shown_dtype(dtype: str, like: Array) -> str:
    """The stored one, if it is a float that the namespace has."""
    if dtype not in REALS:
        return "float32"
    try:
        dtype_named(dtype, namespace_of(like))
    except TypeError:
        return "float32"
    return dtype


def _check_range(name: str, x: Array, count: int) -> None:
    if dtype_of(x) not in INTEGERS:
        raise TypeError(f"{name} must be integers, not {dtype_of(x)}")
    xp = namespace_of(x)
    for extreme in () if 0 in x.shape else (xp.min(x), xp.max(x)):
        if (value := known(extreme, wait=True)) is not None and not 0 <= int(value) < count:
            raise ValueError(f"{name} must be from 0 to {count - 1}, and one is {int(value)}")


def _broadcast(name: str, x: Array, scheme: Scheme, shape: Shape) -> Array:
    """With as many axes as the codes, but no larger."""
    full = (*shape[:-1], -(-shape[-1] // scheme.columns(shape[-1])))
    if not broadcasts_to(x.shape, full):
        raise ValueError(
            f"{name} of shape {tuple(x.shape)} do not broadcast to {full}, "
            f"as codes of shape {shape} with group={scheme.group!r} need"
        )
    return namespace_of(x).reshape(x, (1,) * (len(full) - x.ndim) + tuple(x.shape))


def _factors(scheme: Scheme, shape: Shape, like: Array, *given: Array | None) -> tuple[Scheme, list[Array]]:
    """The scheme that holds the scales, zeros and offsets exactly, and their bytes."""
    if given[0] is None:
        raise TypeError("scales must be an array or a number, not None")
    named = {
        name: constant(np.float32(x), like=like) if is_number(x) else x
        for name, x in zip(("scales", "zeros", "offsets"), given, strict=True)
        if x is not None
    }
    for name, x in named.items():
        if dtype_of(x) not in (*FLOATS, *INTEGERS):
            raise TypeError(f"{name} must be real numbers, not {dtype_of(x)}")
    kinds = [dtype_of(x) for name, x in named.items() if name == "scales" or not _are_bytes(x)]
    dtype = promote(*(kind if kind in REALS else "float32" for kind in kinds))
    scheme = replace(scheme, scale_dtype=dtype, zero="zeros" in named, offset="offsets" in named)
    arrays = (_broadcast(name, x, scheme, shape) for name, x in named.items())
    return scheme, [reinterpret(cast(x, dtype)[..., None], "uint8") for x in arrays]


def _are_bytes(x: Array) -> bool:
    """Whether `x` is integers that any of our floats holds."""
    if dtype_of(x) not in INTEGERS or dtype_of(x).endswith("int8") or 0 in x.shape:
        return dtype_of(x) in INTEGERS
    xp = namespace_of(x)
    peak = known(xp.max(xp.abs(x)), wait=True)
    return peak is not None and int(peak) <= 256


def _permuted(q: QuantizedArray, permutation: Array | None) -> QuantizedArray:
    if permutation is None:
        return q
    xp, full = namespace_of(permutation), (*q._batch, q._matrix[1])
    _check_range("a permutation's entries", permutation, full[-1])
    if permutation.ndim == 0 or tuple(permutation.shape) != full[-permutation.ndim :]:
        raise ValueError(f"permutation must have shape {full} or {full[-1:]}, not {tuple(permutation.shape)}")
    order = xp.astype(xp.broadcast_to(permutation, full), xp.int32)
    if full[-1] > 1:
        ranked = xp.sort(order, axis=-1)
        if bool(known(xp.any(ranked[..., 1:] == ranked[..., :-1]), wait=True)):
            raise ValueError("permutation must name each column once")
    return q._ordered(order)
