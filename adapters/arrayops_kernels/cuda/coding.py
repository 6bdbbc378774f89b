"""What the kernels need to know of a layout's bits, as constants that Triton can read."""

from functools import cache
from typing import NamedTuple

from arrayops.extend import CHUNK, Layout, Piece

TABLE_BIAS = 128  # A table's levels are stored as unsigned bytes.


class Plane(NamedTuple):
    """`width` bits of each code, from its bit `low` up. A row's chunk has them from word number `word` on."""

    width: int
    word: int
    low: int


class Factor(NamedTuple):
    """A field of the scales. Element `i` starts at bit `first + i * step` of a row's record.

    One that the scheme lacks has 0 bits.
    """

    kind: str
    bits: int
    zero: int
    first: int
    step: int


class Coding(NamedTuple):
    """
    Attributes:
        table: Four words of levels with `TABLE_BIAS` added, or none.
        zero: What to subtract from a code, or from its entry in the table, to get its level.
        peak: The largest magnitude of a level.
        groups: In a span.
        unit: The bits of their records that the rows of a tile store in turn,
        units: and how many of those make a record of scales.
        ragged: Whether a kernel may ask for groups past the end of a row.
    """

    bits: int
    planes: tuple[Plane, ...]
    table: tuple[int, ...]
    zero: int
    peak: int
    group: int
    groups: int
    unit: int
    units: int
    scales: Factor
    offsets: Factor
    block_scales: Factor
    block_offsets: Factor
    ragged: bool = True


_ABSENT = Factor("", 0, 0, 0, 0)


def _start(piece: Piece) -> int:
    return 8 * piece.byte + piece.shift


@cache
def coding_of(layout: Layout | None) -> Coding:
    """For a tiled layout. Plain values have 0 bits."""
    if layout is None or layout.scheme.floats:
        return Coding(0, (), (), 0, 0, 0, 0, 0, 0, *[_ABSENT] * 4)
    scheme, (codes, scales) = layout.scheme, layout.leaves
    assert scheme.group in (CHUNK // 2, CHUNK)
    assert ("int" in scheme.scale_dtype) == bool(scheme.block)

    def factor(name: str) -> Factor:
        if name not in scheme.fields:
            return _ABSENT
        field = scheme.fields[name]
        starts = [_start(p) for p in scales.record.pieces if p.field == name and p.low == 0]
        step = starts[1] - starts[0] if len(starts) > 1 else 0
        assert starts == [starts[0] + i * step for i in range(len(starts))]
        return Factor(field.dtype.rstrip("0123456789"), field.bits, field.zero, starts[0], step)

    entries = bytes(level + TABLE_BIAS for level in scheme.table or ())
    return Coding(
        bits=scheme.bits,
        planes=tuple(Plane(p.width, p.byte // 4, p.low) for p in codes.record.pieces if p.element == 0),
        table=tuple(
            int.from_bytes(entries[i : i + 4], "little", signed=True) for i in range(0, len(entries), 4)
        ),
        zero=TABLE_BIAS if scheme.table else -scheme.levels[0],
        peak=max(map(abs, scheme.levels)),
        group=scheme.group,
        groups=scheme.span // scheme.group,
        unit=8 * scales.unit,
        units=scales.record.size // scales.unit,
        scales=factor("scales"),
        offsets=factor("offsets"),
        block_scales=factor("block_scales"),
        block_offsets=factor("block_offsets"),
    )
