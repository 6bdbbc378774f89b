"""Encoders that take a group's scale from its extremes and round. GGUF's give that format's own bytes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from arrayops._arrays import Array, constant, namespace_of, reinterpret
from arrayops._formats.scheme import Field, Scheme
from arrayops._formats.tables import E4M3_MAX
from arrayops._indices import look_up

_FLOAT16_MAX = 65504.0
_WIDE_MAX = 2.0**126  # A range of float32 values this large, or a rounded product, is still finite.
_SHORT_TABLE = 16  # Entries that are quicker to compare one by one than to bisect.


@dataclass(frozen=True)
class Encoder:
    """How a format's fields are chosen for given values.

    Attributes:
        encode: From finite float32 groups `(..., group)` to each field's stored integers. Where a scale
            serves a whole matrix, it also gets the matrix's lowest and highest values. None if only the
            search will do.
        limits: The lowest and the highest value that a group can hold, given its minimum.
    """

    encode: Callable[..., dict[str, Array]] | None
    limits: Callable[[Array, Scheme], tuple[float, float | Array]]


def _small_float_bits(x: Array, bits: int, digits: int) -> Array:
    """Round to nearest, ties to even, to a float with `digits` stored ones that the namespace may lack."""
    xp, bias = namespace_of(x), 2 ** (bits - digits - 2) - 1
    size, octaves = xp.abs(x), 2 ** np.arange(1 - bias, bias + 2, dtype=np.float32)
    exponent = xp.searchsorted(constant(octaves[1:], like=x), size, side="right")
    steps = xp.round(size * look_up(2**digits / octaves, exponent))
    sign = xp.astype(xp.signbit(x), xp.int32) << bits - 1
    return sign | (xp.astype(exponent, xp.int32) << digits) + xp.astype(steps, xp.int32)


def _float16_bits(x: Array) -> Array:
    return _small_float_bits(x, 16, 10)


def _rounded(x: Array, dtype: str) -> tuple[Array, Array]:
    """The stored integers of the nearest values of a field, and those values."""
    if dtype in ("float16", "float8"):
        bits = _float16_bits(x) if dtype == "float16" else _small_float_bits(x, 8, 3)
    else:
        bits = reinterpret(x, "int32")
        bits = bits if dtype == "float32" else bits + 0x7FFF + (bits >> 16 & 1) >> 16 & 0xFFFF
    return bits, Field("", dtype, 0).read(bits)


def _divided(x: Array, n: float) -> Array:
    """`x / n`. A compiler that can see `n` multiplies by its reciprocal instead, which rounds otherwise."""
    return x / (x * 0 + n)


def _reciprocal(scale: Array) -> Array:
    """1 / scale, or 0 where that would overflow."""
    xp = namespace_of(scale)
    return 1 / xp.where(xp.abs(scale) > 2.0**-128, scale, xp.inf)


def _truncate(x: Array, scheme: Scheme) -> Array:
    xp = namespace_of(x)
    return xp.astype(xp.minimum(x, xp.full_like(x[..., :1], 2**scheme.bits - 1)), xp.uint8)


def _by_signed_peak(groups: Array, scheme: Scheme) -> dict[str, Array]:
    """The value of the largest magnitude becomes the most negative level."""
    xp, zero = namespace_of(groups), -scheme.levels[0]
    scale = xp.take_along_axis(groups, xp.argmax(xp.abs(groups), axis=-1, keepdims=True), axis=-1) / -zero
    codes = _truncate(groups * _reciprocal(scale) + (zero + 0.5), scheme)
    return {"codes": codes, "scales": _float16_bits(scale)}


def _by_range(groups: Array, scheme: Scheme) -> dict[str, Array]:
    """The levels run from the minimum to the maximum."""
    xp = namespace_of(groups)
    low = xp.min(groups, axis=-1, keepdims=True)
    scale = _divided(xp.max(groups, axis=-1, keepdims=True) - low, scheme.levels[-1])
    codes = _truncate((groups - low) * _reciprocal(scale) + 0.5, scheme)
    return {"codes": codes, "scales": _float16_bits(scale), "offsets": _float16_bits(-low)}


def _by_magnitude(groups: Array, scheme: Scheme) -> dict[str, Array]:
    """The largest magnitude becomes the highest level, and ties round away from zero."""
    xp = namespace_of(groups)
    scale = _divided(xp.max(xp.abs(groups), axis=-1, keepdims=True), scheme.levels[-1])
    exact = groups * _reciprocal(scale)
    levels = xp.trunc(2 * exact) - xp.trunc(exact)
    return {"codes": xp.astype(levels - scheme.levels[0], xp.uint8), "scales": _float16_bits(scale)}


def _by_exponent(groups: Array, scheme: Scheme) -> dict[str, Array]:
    """A power of two puts the peak in the top octave of a sign-and-magnitude table; ties round to zero."""
    xp, magnitudes = namespace_of(groups), scheme.levels[: len(scheme.levels) // 2]
    size = xp.abs(groups)
    peak = _clamped(xp.max(size, axis=-1, keepdims=True), 2.0**-125, 2.0**127)
    exponent = xp.astype(xp.floor(xp.log2(peak)), xp.int32) + (129 - magnitudes[-1].bit_length())
    size = size / look_up(scheme.fields["scales"].values, exponent)
    codes = sum(xp.astype(size > (a + b) / 2, xp.uint8) for a, b in pairwise(magnitudes))
    return {
        "codes": codes + xp.astype((groups < 0) & (codes > 0), xp.uint8) * len(magnitudes),
        "scales": exponent,
    }


def _reach(scheme: Scheme) -> tuple[float, float]:
    """The lowest and highest entries in use. 8-bit integers leave out -128, as int8 formats do."""
    if scheme.float8:
        return -E4M3_MAX, E4M3_MAX
    entries = scheme.table or scheme.levels
    return (-127 if not scheme.table and min(entries) == -128 else min(entries)), max(entries)


def _clamped(x: Array, low: float, high: float) -> Array:
    """CuPy's `clip` would wait for the device."""
    xp = namespace_of(x)
    return xp.minimum(xp.maximum(x, xp.full_like(x[..., :1], low)), xp.full_like(x[..., :1], high))


def _nearest(x: Array, scheme: Scheme) -> Array:
    """The codes of the entries nearest to `x`."""
    xp = namespace_of(x)
    if scheme.float8:
        return _small_float_bits(_clamped(x, *_reach(scheme)), 8, 3)
    if not scheme.table:
        return xp.astype(xp.round(_clamped(x, *_reach(scheme))) - scheme.levels[0], xp.uint8)
    entries, codes = np.unique(np.asarray(scheme.table, np.float32), return_index=True)
    edges = entries[:-1] / 2 + entries[1:] / 2
    if len(entries) > _SHORT_TABLE:
        return look_up(codes.astype(np.uint8), xp.searchsorted(constant(edges, like=x), x))
    ranks = sum(xp.astype(x > float(edge), xp.uint8) for edge in edges)
    return look_up(codes.astype(np.uint8), xp.astype(ranks, xp.int32))


def _scale(low: Array, high: Array, scheme: Scheme) -> Array:
    """The least that brings a group within the table's reach."""
    xp, (bottom, top) = namespace_of(low), _reach(scheme)
    if scheme.offset:
        return _divided(high - low, top - bottom)
    if not scheme.table and bottom < -top:  # The side with a level more gets the peak.
        return xp.where(high > -low, high, low) / bottom
    scales = [
        _divided(value, entry) for value, entry in ((low, min(bottom, 0)), (high, max(top, 0))) if entry
    ]
    return xp.maximum(xp.maximum(scales[0], scales[-1]), xp.zeros_like(low))


def _by_extremes(groups: Array, scheme: Scheme, *matrix: Array) -> dict[str, Array]:
    """For any table. Scales are rounded first, so that codes make up for that."""
    xp, fields = namespace_of(groups), {}
    own = xp.min(groups, axis=-1, keepdims=True), xp.max(groups, axis=-1, keepdims=True)
    low, high = matrix if scheme.group == "tensor" else own
    scale = _scale(low, high, scheme)
    if scheme.block:
        factor = _divided(_scale(matrix[0], matrix[1], scheme), E4M3_MAX)
        fields["block_scales"], factor = _rounded(factor, scheme.block_dtype)
        scale = _clamped(xp.abs(scale * _reciprocal(factor)), 0, E4M3_MAX)
    fields["scales"], scale = _rounded(scale, scheme.scale_dtype)
    if scheme.block:
        scale = scale * factor
    if scheme.offset:
        fields["offsets"], offset = _rounded(scale * _reach(scheme)[0] - low, scheme.scale_dtype)
        groups = groups + offset
    return {"codes": _nearest(groups / xp.where(scale == 0, xp.inf, scale), scheme), **fields}


def _extreme_limits(_: Array, scheme: Scheme) -> tuple[float, float]:
    (bottom, top), largest = _reach(scheme), _FLOAT16_MAX if scheme.scale_dtype == "float16" else _WIDE_MAX
    if scheme.offset:  # It is a blend of the extremes, with these weights.
        limit = largest * min((top - bottom) / 2, (top - bottom) / (abs(top) + abs(bottom)))
    else:
        limit = largest * min(abs(entry) for entry in (min(bottom, 0), max(top, 0)) if entry)
    return _within(min(limit, _WIDE_MAX))


def _search_limits(minimum: Array, scheme: Scheme) -> tuple[float, float]:
    """Under a block, a scale is a multiple of a float16."""
    multiple = float(scheme.fields["scales"].values.max()) if scheme.block else 1
    return _within(multiple * _extreme_limits(minimum, replace(scheme, scale_dtype="float16", block=None))[1])


def _within(limit: float) -> tuple[float, float]:
    return -limit, limit


def _range_limits(minimum: Array, scheme: Scheme) -> tuple[float, Array]:
    """The minimum is a float16 itself, and the levels climb from it."""
    xp = namespace_of(minimum)
    return -_FLOAT16_MAX, xp.where(
        minimum > _FLOAT16_MAX, _FLOAT16_MAX, minimum + _FLOAT16_MAX * scheme.levels[-1]
    )


BY_SIGNED_PEAK = Encoder(_by_signed_peak, lambda _, scheme: _within(_FLOAT16_MAX * -scheme.levels[0]))
BY_RANGE = Encoder(_by_range, _range_limits)
BY_MAGNITUDE = Encoder(_by_magnitude, lambda _, scheme: _within(_FLOAT16_MAX * scheme.levels[-1]))
BY_EXTREMES = Encoder(_by_extremes, _extreme_limits)
BY_EXPONENT = Encoder(_by_exponent, lambda *_: _within(float(np.finfo(np.float32).max)))
BY_SEARCH = Encoder(None, _search_limits)
