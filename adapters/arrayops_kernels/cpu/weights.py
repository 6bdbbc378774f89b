"""Decoding, generated from a scheme and its tiled layout: the only place that knows either.

A strip is a few vectors of neighbouring output channels. Kernels read it one chunk of columns at a time,
either from the packed codes or from a panel that `decode_panel` has filled with the same vectors.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import NamedTuple, Protocol

from arrayops.extend import CHUNK, TILE_ROWS, Piece, Scheme, tiled
from arrayops_kernels.cpu.arithmetic import Arithmetic
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.staging import (
    CACHE_LINE,
    F32,
    I32,
    U8,
    U16,
    U32,
    Type,
    Value,
    Variable,
    Word,
    fma,
    load,
    loop,
    maximum,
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


@cache
def _pieces(scheme: Scheme) -> dict[tuple[str, int], list[Piece]]:
    pieces = defaultdict(list)
    for leaf in tiled(scheme).leaves:
        for piece in leaf.record.pieces:
            pieces[piece.field, piece.element].append(piece)
    return pieces


def _place(piece: Piece) -> int:
    """In its word."""
    return 8 * (piece.byte % 4) + piece.shift


def _bit_field(scheme: Scheme, column: int) -> tuple[Piece | None, int, int]:
    """The place and width of `level - lowest level`: in the stored piece, or else among four bytes."""
    first, *others = _pieces(scheme)["codes", column]
    return (None, 8 * (column % 4), 8) if others or scheme.table else (first, _place(first), first.width)


def _permuted(scheme: Scheme) -> bool:
    return target().permutes and scheme.bits <= 4


@cache
def exact(scheme: Scheme) -> Arithmetic:
    """The arithmetic for float32 activations straight from the packed codes."""
    lowest, fields = min(scheme.levels), [_bit_field(scheme, column) for column in range(CHUNK)]
    places: tuple[int, ...] | None
    if _permuted(scheme) or (lowest and fields[0][2] < 8):
        places = None
    elif lowest:
        places = (24,) * CHUNK
    else:  # An unsigned level converts where it lies, unless that is on the sign bit.
        places = tuple(0 if place + width == 32 else place for _, place, width in fields)
    return Arithmetic("levels", scheme.group, -lowest, scheme.offset, places)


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
            {name: _field(scheme, name, 0, scales[t] + row * unit) for name in shared} for t, row in places
        ]
        own = _pieces(scheme).get(("scales", CHUNK // scheme.group))
        scales_step = (own[0].byte - _pieces(scheme)["scales", 0][0].byte) * TILE_ROWS if own else 0
        for chunk in loop(0, chunks) if only is None else (only,):
            starts = [address + chunk * (codes_size // chunks) for address in codes]
            yield [
                _PackedChunk(
                    scheme,
                    self.arithmetic,
                    starts[t] + row * 4,
                    None if row else codes_ahead,
                    scales[t] + chunk * scales_step + row * unit,
                    known,
                )
                for (t, row), known in zip(places, factors, strict=True)
            ]


def _field(scheme: Scheme, name: str, element: int, address: Value) -> Value:
    """A scale or an offset as float32."""
    field, unit, isa = scheme.fields[name], tiled(scheme).leaves[1].unit, target()
    piece = _pieces(scheme)[name, element][0]
    bits = load(Type("u", 8 * unit, isa.lanes), address, piece.byte // unit * unit * TILE_ROWS)
    if field.dtype == "float16":
        return isa.from_float16(bits)
    n = (bits.astype(U32) >> 8 * (piece.byte % unit) + piece.shift & (1 << field.bits) - 1).view(I32)
    if field.dtype == "exponent8":
        return maximum(n - 1 << 23, n + 1 << 21).view(F32)  # The second gives the two subnormals.
    return (n - field.zero).astype(F32)


class _PackedChunk:
    def __init__(
        self,
        scheme: Scheme,
        arithmetic: Arithmetic,
        codes: Value,
        ahead: Word,
        scales: Value,
        shared: dict[str, Value],
    ) -> None:
        self._scheme, self._arithmetic, self._codes, self._scales = scheme, arithmetic, codes, scales
        self._ahead, self._shared, self._lowest = ahead, shared, min(scheme.levels)
        self._planes: dict[int, Value] = {}
        self._quads: dict[int, Value] = {}
        self._halves: dict[tuple[int, int], Value] = {}
        self._factors: dict[tuple[str, int], Value] = {}

    def word(self, step: int) -> Value:
        arithmetic = self._arithmetic
        if arithmetic.kind == "values":
            group = step // self._scheme.group
            if self._scheme.offset:
                return fma(self._level(step), self.scale(group), -self._factor("offsets", group))
            return self._level(step) * self.scale(group)
        if arithmetic.kind == "levels":
            return self._level(step)
        if arithmetic.kind == "halves":
            halves = self._bytes(step // 2, 0).view(U16)
            return (halves >> 8 if step % 2 else halves & 0xFF).view(I32)
        return self._bytes(step, arithmetic.centre if arithmetic.kind == "signed" else 0).view(I32)

    def scale(self, group: int) -> Value:
        return self._factor("scales", group)

    def offset(self, group: int) -> Value:
        """It makes up for a centre that is not the level 0."""
        shift, offset = self._arithmetic.centre + self._lowest, self._factor("offsets", group)
        return fma(self.scale(group), -shift, offset) if shift else offset

    def _factor(self, name: str, group: int) -> Value:
        if name in self._shared:
            return self._shared[name]
        if (name, group) not in self._factors:
            own = _field(self._scheme, name, group, self._scales)
            self._factors[name, group] = own * self._shared[f"block_{name}"]
        return self._factors[name, group]

    def _level(self, column: int) -> Value:
        """As float32, times `2 ** place` if the arithmetic has places."""
        isa, scheme, quad = target(), self._scheme, column // 4
        piece, place, width = _bit_field(scheme, column)
        if _permuted(scheme):  # The permute ignores the higher bits, and the table repeats to fit.
            first, *others = _pieces(scheme)["codes", column]
            codes = self._quad(quad) >> 8 * (column % 4) if others else self._plane(first) >> _place(first)
            return isa.permute(scheme.levels * (16 >> scheme.bits), codes)
        if self._arithmetic.places and self._lowest:  # A signed byte converts at the top of its word.
            zero = 4 * isa.lanes
            top = [i for word in range(0, zero, 4) for i in (zero, zero, zero, word + column % 4)]
            return self._bytes(quad, -self._lowest).shuffle(top).view(I32).astype(F32)
        words, mask = self._plane(piece) if piece else self._bytes(quad, 0).view(U32), (1 << width) - 1
        if self._arithmetic.places:
            return (words >> place if place + width == 32 else words & mask << place).view(I32).astype(F32)
        # Under the exponent that makes its lowest bit worth 1, a field reads as a power of two plus itself.
        key, place = (piece.byte // 4 if piece else quad, place & 16), place % 16
        if key not in self._halves:
            half = words >> key[1] | 0xFF << 23
            self._halves[key] = half if isa.bit_select else isa.hold(half)
        return (self._halves[key] & (150 - place << 23 | mask << place)).view(F32) - (
            (1 << 23 - place) - self._lowest
        )

    def _bytes(self, quad: int, centre: int) -> Value:
        """`level - lowest level - centre` for four columns."""
        codes = self._quad(quad).view(U8)
        if self._scheme.table:
            return target().look_up_bytes(
                [level - self._lowest - centre for level in self._scheme.table], codes
            )
        return codes - centre

    def _quad(self, quad: int) -> Value:
        """The codes of four columns, one in each byte."""
        if quad not in self._quads:
            parts = []
            for piece in _pieces(self._scheme)["codes", 4 * quad]:
                plane, down = self._plane(piece), piece.shift - piece.low
                mask = ((1 << piece.width) - 1 << piece.low) * 0x01010101
                parts.append((plane >> down if down >= 0 else plane << -down) & mask)
            self._quads[quad] = reduce(or_, parts)
        return self._quads[quad]

    def _plane(self, piece: Piece) -> Value:
        word = piece.byte // 4
        if word not in self._planes:
            if self._ahead is not None:  # A line for each that is read keeps memory busy all the time.
                prefetch(self._codes + self._ahead, 4 * word * TILE_ROWS)
            self._planes[word] = load(U32 * target().lanes, self._codes, 4 * word * TILE_ROWS)
        return self._planes[word]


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
