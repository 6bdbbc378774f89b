"""What the kernels need to know of a layout's bits, as constants that Triton can read."""

import struct
from functools import cache
from typing import NamedTuple

from arrayops.extend import CHUNK, Layout

_TABLE_BIAS = 128  # A table's levels are stored as unsigned bytes.


class Plane(NamedTuple):
    """`width` bits of each code, from its bit `low` up. A row's chunk has them from word number `word` on."""

    width: int
    word: int
    low: int


class Factor(NamedTuple):
    """A field of the scales. Element `i` starts at bit `first + i * step` of a row's record."""

    bits: int
    zero: int
    first: int
    step: int


class Coding(NamedTuple):
    """Plain values have 0 bits.

    Attributes:
        table: Four words of levels with `_TABLE_BIAS` added, or none.
        zero: What to subtract from a code, or from its entry in the table, to get its level,
        centre: and to get a number on either side of 0.
        peak: The largest magnitude of a level.
        groups: In a span. Where there are several, each factor is an integer times a float16 for the span.
        unit: The bits of their records that the rows of a tile store in turn,
        units: and how many of those make a record of scales.
        factors: The scales, then any for the span, and then the same for any offsets.
        exponents: Whether scales are powers of two rather than float16.
        ragged: Whether a kernel may ask for groups past the end of a row.
    """

    bits: int = 0
    planes: tuple[Plane, ...] = ()
    table: tuple[int, ...] = ()
    zero: int = 0
    centre: int = 0
    peak: int = 0
    group: int = 0
    groups: int = 0
    unit: int = 0
    units: int = 0
    factors: tuple[Factor, ...] = ()
    offsets: bool = False
    exponents: bool = False
    ragged: bool = True


@cache
def coding_of(layout: Layout | None) -> Coding:
    """For a tiled layout, or a dense array."""
    if layout is None or layout.scheme.floats:
        return Coding()
    scheme, (codes, scales) = layout.scheme, layout.leaves
    assert scheme.group in (CHUNK // 2, CHUNK)
    assert ("int" in scheme.scale_dtype) == bool(scheme.block)

    def factor(name: str) -> Factor:
        starts = [8 * p.byte + p.shift for p in scales.record.pieces if p.field == name and p.low == 0]
        step = starts[1] - starts[0] if len(starts) > 1 else 0
        assert starts == [starts[0] + i * step for i in range(len(starts))]
        return Factor(scheme.fields[name].bits, scheme.fields[name].zero, starts[0], step)

    entries = bytes(level + _TABLE_BIAS for level in (scheme.levels if scheme.table else ()))
    zero = _TABLE_BIAS if scheme.table else -scheme.levels[0]
    return Coding(
        bits=scheme.bits,
        planes=tuple(Plane(p.width, p.byte // 4, p.low) for p in codes.record.pieces if p.element == 0),
        table=struct.unpack(f"<{len(entries) // 4}i", entries),
        zero=zero,
        centre=zero or 1 << scheme.bits - 1,
        peak=max(map(abs, scheme.levels)),
        group=scheme.group,
        groups=scheme.span // scheme.group,
        unit=8 * scales.unit,
        units=scales.record.size // scales.unit,
        factors=tuple(factor(name) for name in scheme.fields if name != "codes"),
        offsets=scheme.offset,
        exponents=scheme.scale_dtype == "exponent8",
    )
