"""Walking a quantized weight in its tiled layout. `chunks` decodes what lies there.

A strip is a few vectors of neighbouring output channels. Kernels read it one chunk of columns at a time,
either from the packed codes or from a panel that `decode_panel` has filled with the same vectors.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from arrayops.extend import CHUNK, TILE_ROWS, Scheme, tiled
from arrayops_kernels.cpu.arithmetic import Arithmetic
from arrayops_kernels.cpu.chunks import PackedChunk, pieces_of, read_field
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.staging import (
    CACHE_LINE,
    F32,
    I32,
    Type,
    Value,
    Variable,
    Word,
    load,
    loop,
    minimum,
    prefetch,
    read,
    select,
    store,
)


class Strip(NamedTuple):
    """Where some chunks of a strip are. They make up whole spans.

    Attributes:
        codes_stride: From one tile to the next.
        channel: The first.
        channels, columns: How many the weight has from here on.
        chunk_size: The bytes of codes in one chunk of a tile.
        codes_ahead: How far on the bytes are that will be needed next.
    """

    codes: Word
    scales: Word
    codes_stride: Word
    scales_stride: Word
    width: Word
    channel: Word
    channels: Word
    columns: Word
    chunks: Word
    chunk_size: Word
    codes_ahead: Word
    scales_ahead: Word
    panel: Word

    def tiles(self, vectors: int) -> list[Word]:
        """The tiles that the strip covers. Where it reaches past the weight, it repeats the last."""
        last = (self.channels - 1) // TILE_ROWS
        return [minimum(last, tile) if tile else 0 for tile in range(vectors * target().lanes // TILE_ROWS)]


class Chunk(Protocol):
    """One vector's weights for a chunk of columns."""

    def word(self, step: int) -> Value: ...

    def scale(self, group: int) -> Value: ...

    def offset(self, group: int) -> Value: ...


class Source(Protocol):
    def chunks(self) -> Iterator[list[Chunk]]:
        """A loop over the chunks, with each vector's weights."""


def span_sizes(scheme: Scheme) -> tuple[int, int]:
    """The bytes of codes and of scales in one span of a tile."""
    codes, scales = tiled(scheme).leaves
    return TILE_ROWS * codes.record.size, TILE_ROWS * scales.record.size


class Packed:
    """A strip as it lies in the tiled layout."""

    def __init__(self, scheme: Scheme, arithmetic: Arithmetic, vectors: int, strip: Strip) -> None:
        self.scheme, self.arithmetic, self.vectors, self.strip = scheme, arithmetic, vectors, strip

    def chunks(self) -> Iterator[list[Chunk]]:
        strip, (codes_size, scales_size) = self.strip, span_sizes(self.scheme)
        tiles = strip.tiles(self.vectors)
        codes = [strip.codes + t * strip.codes_stride for t in tiles]
        scales = [strip.scales + t * strip.scales_stride for t in tiles]
        for span in loop(0, strip.chunks // (self.scheme.span // CHUNK)):
            aheads = None, strip.scales_ahead
            if strip.codes_ahead is not None:  # After a tile's end comes its counterpart in the next strip.
                past = span * codes_size + strip.codes_ahead >= strip.chunks * strip.chunk_size
                skipped = select(past, len(tiles) - 1, 0)
                aheads = (
                    strip.codes_ahead + skipped * strip.codes_stride,
                    strip.scales_ahead + skipped * strip.scales_stride,
                )
            yield from self._span(
                [a + span * codes_size for a in codes], [a + span * scales_size for a in scales], *aheads
            )

    def one_chunk(self, index: Value) -> Iterator[list[Chunk]]:
        """Of a strip that is one tile."""
        (codes_size, scales_size), chunks = span_sizes(self.scheme), self.scheme.span // CHUNK
        codes, scales = (
            self.strip.codes + index // chunks * codes_size,
            self.strip.scales + index // chunks * scales_size,
        )
        return self._span([codes], [scales], codes_size, scales_size, index % chunks)

    def _span(
        self,
        codes: list[Value],
        scales: list[Value],
        codes_ahead: Word,
        scales_ahead: Word,
        only: Value | None = None,
    ) -> Iterator[list[Chunk]]:
        scheme, (codes_size, scales_size) = self.scheme, span_sizes(self.scheme)
        chunks, unit = scheme.span // CHUNK, tiled(scheme).leaves[1].unit
        places = [divmod(v * target().lanes, TILE_ROWS) for v in range(self.vectors)]
        for address in scales:
            for line in range(0, scales_size, CACHE_LINE):
                prefetch(address + scales_ahead, line)
        shared = [name for name, field in scheme.fields.items() if field.columns == scheme.span]
        factors = [
            {name: read_field(scheme, name, 0, scales[t] + row * unit) for name in shared}
            for t, row in places
        ]
        own = pieces_of(scheme).get(("scales", CHUNK // scheme.group))
        scales_step = (own[0].byte - pieces_of(scheme)["scales", 0][0].byte) * TILE_ROWS if own else 0
        for chunk in loop(0, chunks) if only is None else (only,):
            starts = [address + chunk * (codes_size // chunks) for address in codes]
            yield [
                PackedChunk(
                    scheme,
                    self.arithmetic,
                    starts[t] + row * 4,
                    None if row else codes_ahead,
                    scales[t] + chunk * scales_step + row * unit,
                    known,
                )
                for (t, row), known in zip(places, factors, strict=True)
            ]


@dataclass(frozen=True)
class PanelShape:
    """For each chunk: the words of every step, then each group's scales and offsets, a vector at a time."""

    arithmetic: Arithmetic
    vectors: int

    @property
    def factors(self) -> int:
        """Scales and offsets, for each group."""
        return self.arithmetic.scaled + self.arithmetic.offset

    @property
    def chunk_size(self) -> int:
        return self.place(self.arithmetic.words + self.arithmetic.groups * self.factors, 0)

    def place(self, slot: int, vector: int) -> int:
        return (slot * self.vectors + vector) * 4 * target().lanes

    def factor_place(self, group: int, factor: int, vector: int) -> int:
        return self.place(self.arithmetic.words + group * self.factors + factor, vector)


@dataclass(frozen=True)
class _PanelChunk:
    shape: PanelShape
    address: Value
    vector: int

    def word(self, step: int) -> Value:
        return self._load(I32 if self.shape.arithmetic.integer else F32, self.shape.place(step, self.vector))

    def scale(self, group: int) -> Value:
        return self._load(F32, self.shape.factor_place(group, 0, self.vector))

    def offset(self, group: int) -> Value:
        return self._load(F32, self.shape.factor_place(group, 1, self.vector))

    def _load(self, type: Type, place: int) -> Value:
        return load(type * target().lanes, self.address, place)


@dataclass(frozen=True)
class Panel:
    """A strip that has been decoded.

    Each tile of rows that passes over it fetches its share of the codes for the next panel. Fetching them
    all while decoding would leave the multipliers idle.
    """

    shape: PanelShape
    strip: Strip
    turn: Value

    def chunks(self) -> Iterator[list[Chunk]]:
        strip, share = self.strip, 2 * CACHE_LINE
        ahead = strip.codes + strip.codes_ahead + minimum(self.turn * share, strip.chunk_size - share)
        for chunk in loop(0, strip.chunks):
            for tile in range(self.shape.vectors * target().lanes // TILE_ROWS):
                for line in range(0, share, CACHE_LINE):
                    prefetch(ahead + tile * strip.codes_stride + chunk * strip.chunk_size, line, locality=2)
            address = strip.panel + chunk * self.shape.chunk_size
            yield [_PanelChunk(self.shape, address, vector) for vector in range(self.shape.vectors)]


def decode_panel(scheme: Scheme, shape: PanelShape, strip_address: Value) -> None:
    strip = read(Strip, strip_address)
    panel = Variable(strip.panel)
    for chunks in Packed(scheme, shape.arithmetic, shape.vectors, strip._replace(codes_ahead=None)).chunks():
        for v, chunk in enumerate(chunks):
            for step in range(shape.arithmetic.words):
                store(chunk.word(step), panel.value, shape.place(step, v))
            for group in range(shape.arithmetic.groups):
                for i, factor in enumerate((chunk.scale, chunk.offset)[: shape.factors]):
                    store(factor(group), panel.value, shape.factor_place(group, i, v))
        panel.value = panel.value + shape.chunk_size
