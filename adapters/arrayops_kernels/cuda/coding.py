"""What the kernels need to know of a layout's bits, as constants that Triton can read."""

import math
import struct
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from arrayops.extend import CHUNK, Layout, Scheme

_TABLE_BIAS = 128  # A table's levels are stored as unsigned bytes.
_LEAST_SCALE = 2.0**-13  # Under it, a level near 1 gives a product with too few digits in float16.

Words = tuple[int, ...]


class Plane(NamedTuple):
    """`width` bits of each code, from its bit `low` up. A row's chunk has them from word number `word` on."""

    width: int
    word: int
    low: int


class Factor(NamedTuple):
    """A field of the scales, or a unit of one. Element `i` is at bit `first + i * step` of a record."""

    bits: int
    zero: int
    first: int
    step: int


class Halves(NamedTuple):
    """A table of 16-bit floats, as their two bytes. `low` is empty if those are all 0.

    In a `mirrored` one, the last eight entries are the first with the sign bit set.
    """

    high: Words
    low: Words
    mirrored: bool


class Coding(NamedTuple):
    """Plain values have 0 bits.

    Attributes:
        table: Words of levels with `_TABLE_BIAS` added, if the codes stand for a table of integers.
        float16, bfloat16: Tables that add up to the levels. Without any, `table` is converted.
        zero: What to subtract from a code, or from its entry in `table`, to get what kernels call its level,
        centre: and to get a number on either side of 0, if an offset can make up for that.
        shift: What such a level lacks of the scheme's.
        size: What a level of 1 is worth.
        gain: A power of two that moves from the scale to the levels in float16, to keep the scale in range.
        peak: The largest magnitude of a level.
        least: The smallest scale, after that move, with which float16 will do.
        group: The columns that share a scale, or a chunk's if that is fewer.
        groups: Those in a span,
        split: those in a chunk,
        sharing: and those that share a scale.
        unit: The bits of their records that the rows of a tile store in turn,
        units: and how many of those make a record of scales.
        dtype: That of the scales, zeros and offsets.
        scales, zeros, offsets: Each has its own field, and then the units of any factor for the span.
        shifted: Whether anything is subtracted from a scaled level.
        ragged: Whether a kernel may ask for groups past the end of a row.
    """

    bits: int = 0
    planes: tuple[Plane, ...] = ()
    table: Words = ()
    float16: tuple[Halves, ...] = ()
    bfloat16: tuple[Halves, ...] = ()
    float8: bool = False
    zero: int = 0
    centre: int = 0
    shift: int = 0
    size: float = 1.0
    gain: float = 1.0
    peak: float = 0.0
    least: float = 0.0
    group: int = 0
    groups: int = 0
    split: int = 1
    sharing: int = 1
    unit: int = 0
    units: int = 0
    dtype: str = ""
    scales: tuple[Factor, ...] = ()
    zeros: tuple[Factor, ...] = ()
    offsets: tuple[Factor, ...] = ()
    shifted: bool = False
    ragged: bool = True


def _words(entries: np.ndarray) -> Words:
    data = entries.astype(np.uint8).tobytes().ljust(8, b"\0")
    return struct.unpack(f"<{len(data) // 4}i", data)


def _halves(bits: np.ndarray) -> Halves:
    first, last = bits[: len(bits) // 2], bits[len(bits) // 2 :]
    mirrored = len(bits) == 16 and bool(
        (first < 0x8000).all() and (last == (first | 0x8000) * (first > 0)).all()
    )
    return Halves(_words(bits >> 8), _words(bits & 0xFF) if (bits & 0xFF).any() else (), mirrored)


def _tables(scheme: Scheme) -> dict[str, Any]:
    """One lookup gives a byte. That is all of a level, or of a float16 with few digits."""
    if not scheme.table or scheme.float8:
        return {}
    levels = np.array(scheme.levels, np.float32)
    narrow = _halves(levels.astype(np.float16).view(np.uint16))
    if scheme.integral:
        return {"table": _words(levels + _TABLE_BIAS), "float16": () if narrow.low else (narrow,)}
    thirds = []
    for _ in range(3):
        bits = levels.view(np.uint32)
        thirds.append(bits + 0x8000 >> 16)
        levels = levels - (thirds[-1] << 16).view(np.float32)
    return {"float16": (narrow,), "bfloat16": tuple(map(_halves, thirds))}


@cache
def coding_of(layout: Layout | None) -> Coding:
    """For a tiled layout, or a dense array."""
    if layout is None or layout.scheme.floats:
        return Coding()
    scheme, (codes, scales) = layout.scheme, layout.leaves
    group, unit = min(scheme.group, CHUNK), 8 * scales.unit

    def units_of(name: str) -> tuple[Factor, ...]:
        if name not in scheme.fields:
            return ()
        starts = [8 * p.byte + p.shift for p in scales.record.pieces if p.field == name and p.low == 0]
        step, field = starts[1] - starts[0] if len(starts) > 1 else 0, scheme.fields[name]
        assert starts == [starts[0] + i * step for i in range(len(starts))]
        own = (Factor(field.bits, field.zero, starts[0] + low, step) for low in range(0, field.bits, unit))
        return (*own, *units_of(f"block_{name}"))

    shift = 128 if max(scheme.levels) > 127 else 0  # bfloat16 can convert only a signed byte.
    zero = _TABLE_BIAS if scheme.table else shift - scheme.levels[0]
    peak = max(abs(level - shift) for level in scheme.levels)
    # A float16 scale times integers is a multiple of the least float16, so none is too small.
    halves = "float16" in (scheme.scale_dtype, scheme.block and scheme.block_dtype)
    whole = (
        halves and scheme.integral and scheme.unit == 1 and not scheme.zero and scheme.scale_dtype != "float8"
    )
    tables, shifted = _tables(scheme), scheme.zero or scheme.offset or shift > 0
    bytewise = scheme.integral and not tables.get("float16") and (scheme.bits > 4 or bool(scheme.table))
    return Coding(
        bits=scheme.bits,
        planes=tuple(Plane(p.width, p.byte // 4, p.low) for p in codes.record.pieces if p.element == 0),
        float8=scheme.float8,
        zero=zero,
        centre=zero or shifted << scheme.bits - 1,
        shift=shift,
        size=scheme.unit,
        gain=2.0 ** (1 - math.frexp(peak)[1]) if bytewise and not whole else 1.0,
        peak=float(peak),
        least=0.0 if whole else _LEAST_SCALE,
        group=group,
        groups=scheme.span // group,
        split=CHUNK // group,
        sharing=scheme.group // group,
        unit=unit,
        units=scales.record.size // scales.unit,
        dtype=scheme.scale_dtype,
        scales=units_of("scales"),
        zeros=units_of("zeros"),
        offsets=units_of("offsets"),
        shifted=shifted,
        **tables,
    )
