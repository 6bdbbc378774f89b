"""Layouts: the order of a quantized matrix's bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from arrayops._arrays import Array, Shape, namespace_of, pad
from arrayops._formats.record import Bits, Record
from arrayops._formats.scheme import CHUNK, Scheme

TILE_ROWS = 16  # One 32-bit word of each row fills a cache line, and the widest vector register.


@dataclass(frozen=True)
class Leaf:
    """One buffer of a layout. In a tile, the rows take turns to store `unit` bytes of their records."""

    record: Record
    unit: int


@dataclass(frozen=True, eq=False)
class Layout:
    """uint8 buffers `[*batch, n_tiles, k_tiles, bytes]`, where a tile is `rows` rows of one span.

    Rows and columns past the matrix's edge hold any finite values. Each layout is made once, so
    layouts compare by identity.
    """

    name: str
    scheme: Scheme
    rows: int
    leaves: tuple[Leaf, ...] = field(repr=False)

    def shapes(self, shape: Shape) -> tuple[Shape, ...]:
        """The buffers' shapes for a matrix `(*batch, N, K)`."""
        *batch, n, k = shape
        tiles = (*batch, -(-n // self.rows), -(-k // self.scheme.span))
        return tuple((*tiles, self.rows * leaf.record.size) for leaf in self.leaves)

    def untile(self, buffers: Sequence[Array], n: int) -> list[Array]:
        """The first `n` rows of each buffer as records, `[*batch, n, k_tiles, size]`."""
        xp, records = namespace_of(*buffers), []
        for leaf, buffer in zip(self.leaves, buffers, strict=True):
            *batch, n_tiles, k_tiles, _ = buffer.shape
            size = leaf.record.size
            units = xp.reshape(buffer, (*batch, n_tiles, k_tiles, size // leaf.unit, self.rows, leaf.unit))
            rows = xp.reshape(xp.moveaxis(units, -2, -4), (*batch, n_tiles * self.rows, k_tiles, size))
            records.append(rows[..., :n, :, :])
        return records

    def tile(self, records: Sequence[Array]) -> list[Array]:
        """The inverse of `untile`."""
        xp, buffers = namespace_of(*records), []
        for leaf, rows in zip(self.leaves, records, strict=True):
            *batch, n, k_tiles, size = rows.shape
            n_tiles = -(-n // self.rows)
            padded = pad(rows, n_tiles * self.rows, axis=-3)
            units = xp.reshape(padded, (*batch, n_tiles, self.rows, k_tiles, size // leaf.unit, leaf.unit))
            buffers.append(
                xp.reshape(xp.moveaxis(units, -4, -2), (*batch, n_tiles, k_tiles, self.rows * size))
            )
        return buffers

    def read(self, buffers: Sequence[Array], n: int) -> dict[str, Array]:
        """Each field of the first `n` rows as int32 `[*batch, n, k_tiles, elements]`."""
        fields: dict[str, Array] = {}
        for leaf, records in zip(self.leaves, self.untile(buffers, n), strict=True):
            fields |= leaf.record.read(records)
        return fields

    def write(self, fields: dict[str, Array]) -> list[Array]:
        """The inverse of `read`."""
        return self.tile([leaf.record.write(fields) for leaf in self.leaves])


def row_major(name: str, scheme: Scheme, *records: Record) -> Layout:
    """A layout that stores one row after another, as files do."""
    return Layout(name, scheme, 1, tuple(Leaf(record, record.size) for record in records))


@cache
def unpacked(scheme: Scheme) -> Layout:
    """A buffer for each field and whole bytes for each element, as encoders produce them."""
    records = []
    for name, kind in scheme.fields.items():
        count, size = scheme.span // kind.columns, -(-kind.bits // 8)
        records.append(Record(count * size, (Bits(name, at=0, width=8 * size, count=count),)))
    return row_major("unpacked", scheme, *records)


@cache
def streamed(scheme: Scheme) -> Layout:
    """`unpacked`, but with no gaps between codes, as checkpoints have them."""
    codes = Bits("codes", at=0, width=scheme.bits, count=scheme.span)
    others = (leaf.record for leaf in unpacked(scheme).leaves[1:])
    return row_major("streamed", scheme, Record(scheme.span * scheme.bits // 8, (codes,)), *others)


@cache
def serial(scheme: Scheme) -> Layout:
    """The records of `streamed`, one after another in one buffer. Files depend on this."""
    bits, size = [], 0
    for leaf in streamed(scheme).leaves:
        bits.append(replace(leaf.record.bits[0], at=size))
        size += leaf.record.size
    return row_major("serial", scheme, Record(size, tuple(bits)))


@cache
def tiled(scheme: Scheme) -> Layout:
    """The layout in memory: codes and scales, with a row to each lane of a vector.

    In both buffers every chunk of a span has the same arrangement, so a kernel loops over chunks.
    """
    if scheme.floats:  # A lane is a word at most.
        return Layout(
            "tiled", scheme, TILE_ROWS, (Leaf(unpacked(scheme).leaves[0].record, min(4, scheme.bits // 8)),)
        )
    return Layout("tiled", scheme, TILE_ROWS, (_tiled_codes(scheme), _tiled_scales(scheme)))


def _tiled_codes(scheme: Scheme) -> Leaf:
    """Codes split into planes of 8, 4, 2 and 1 bits: one shift and mask gives four neighbouring columns."""
    bits, at = [], 0
    for first in range(0, scheme.span, CHUNK):
        low = 0
        for width in (8, 4, 2, 1):
            if scheme.bits & width:
                bits.append(Bits("codes", at=at, width=width, count=CHUNK, run=4, first=first, low=low))
                at, low = at + CHUNK * width // 8, low + width
    return Leaf(Record(at, tuple(bits)), 4)


def _tiled_scales(scheme: Scheme) -> Leaf:
    """The fields that the whole span shares, then for each chunk those of its groups."""
    fields = [kind for kind in scheme.fields.values() if kind.name != "codes"]
    unit = 16 if scheme.block else fields[0].bits
    sections = [[(kind, 0) for kind in fields if kind.columns == scheme.span]]
    for chunk in range(0, scheme.span, CHUNK):
        columns = range(chunk, chunk + CHUNK, scheme.group)
        sections.append([(f, c // f.columns) for c in columns for f in fields if f.columns < scheme.span])
    bits, position = [], 0
    for section in sections:
        for kind, element in section:
            bits.append(Bits(kind.name, at=position // 8, shift=position % 8, width=kind.bits, first=element))
            position += 1 << (kind.bits - 1).bit_length()
        position += -position % unit
    return Leaf(Record(position // 8, tuple(bits)), unit // 8)
