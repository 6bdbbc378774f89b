"""Encoders that take a group's scale from its extremes and round. Their float32 steps give GGUF's bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from arrayops._arrays import Array, constant, look_up, namespace_of
from arrayops._formats.scheme import Scheme

_FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class Encoder:
    """
    Attributes:
        encode: From finite float32 groups `(..., group)` to each field's stored integers.
        limits: The lowest and the highest value that a group can hold, given its minimum.
    """

    encode: Callable[[Array, Scheme], dict[str, Array]]
    limits: Callable[[Array, Scheme], tuple[float, float | Array]]


def _float16_bits(x: Array) -> Array:
    """Round to nearest, ties to even, in a namespace that may have no float16."""
    xp = namespace_of(x)
    size = xp.abs(x)
    exponent = xp.searchsorted(
        constant(2 ** np.arange(-13, 16, dtype=np.float32), like=x), size, side="right"
    )
    steps = xp.round(size * look_up(2 ** np.arange(24, -6, -1, dtype=np.float32), exponent))
    sign = xp.astype(xp.signbit(x), xp.int32) << 15
    return sign | (xp.astype(exponent, xp.int32) << 10) + xp.astype(steps, xp.int32)


def _divided(x: Array, n: int) -> Array:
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
    peak = xp.max(size, axis=-1, keepdims=True)  # CuPy's `clip` would wait for the device.
    peak = xp.where(peak < 2.0**-125, 2.0**-125, xp.where(peak > 2.0**127, 2.0**127, peak))
    exponent = xp.astype(xp.floor(xp.log2(peak)), xp.int32) + (129 - magnitudes[-1].bit_length())
    size = size / look_up(scheme.fields["scales"].values, exponent)
    codes = sum(xp.astype(size > (a + b) / 2, xp.uint8) for a, b in pairwise(magnitudes))
    return {
        "codes": codes + xp.astype((groups < 0) & (codes > 0), xp.uint8) * len(magnitudes),
        "scales": exponent,
    }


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
BY_EXPONENT = Encoder(_by_exponent, lambda *_: _within(float(np.finfo(np.float32).max)))
