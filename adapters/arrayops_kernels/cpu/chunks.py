"""One chunk of a vector's weights from the packed codes, generated from a scheme and its tiled layout."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, reduce
from operator import add, or_

from arrayops.extend import CHUNK, TILE_ROWS, Piece, Scheme, tiled
from arrayops_kernels.cpu.arithmetic import GAIN, VALUES, Arithmetic
from arrayops_kernels.cpu.elements import widen
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.staging import (
    F32,
    I8,
    I16,
    I32,
    U8,
    U16,
    U32,
    Type,
    Value,
    Word,
    ceil_div,
    fma,
    load,
    maximum,
    prefetch,
    select,
)


@cache
def pieces_of(scheme: Scheme) -> dict[tuple[str, int], list[Piece]]:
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
    first, *others = pieces_of(scheme)["codes", column]
    return (None, 8 * (column % 4), 8) if others or scheme.table else (first, _place(first), first.width)


def _permuted(scheme: Scheme) -> bool:
    return target().permutes and scheme.bits <= 4


@cache
def exact(scheme: Scheme) -> Arithmetic:
    """The arithmetic for float32 activations straight from the packed codes."""
    group, offset = min(scheme.group, CHUNK), scheme.offset or scheme.zero
    if group < CHUNK // 2:
        return VALUES
    if not scheme.integral:
        return Arithmetic("levels", group, offset=offset)
    lowest, fields = min(scheme.levels), [_bit_field(scheme, column) for column in range(CHUNK)]
    places: tuple[int, ...] | None
    if _permuted(scheme) or (lowest and fields[0][2] < 8):
        places = None
    elif lowest:
        places = (24,) * CHUNK
    else:  # An unsigned level converts where it lies, unless that is on the sign bit.
        places = tuple(0 if place + width == 32 else place for _, place, width in fields)
    return Arithmetic("levels", group, -lowest, offset, places)


def read_field(scheme: Scheme, name: str, element: int, address: Value) -> Value:
    """A scale or an offset as float32. FP8 ones lack a factor of 256."""
    field, unit, isa = scheme.fields[name], tiled(scheme).leaves[1].unit, target()
    piece = pieces_of(scheme)[name, element][0]
    bits, *upper = (
        load(Type("u", 8 * unit, isa.lanes), address, (piece.byte // unit + i) * unit * TILE_ROWS)
        for i in range(ceil_div(field.bits, 8 * unit))
    )
    if field.dtype == "float32":
        return (bits.astype(U32) | upper[0].astype(U32) << 16 if upper else bits).view(F32)
    if field.dtype.endswith("float16"):
        return widen(bits, field.dtype)
    place = 8 * (piece.byte % unit) + piece.shift
    if field.dtype == "float8":  # Its bits are those of a float16 that is 256 times smaller.
        moved = bits >> 1 if place else bits << 7
        return isa.from_float16(select((moved & 0x7F80) == 0x3F80, 0, moved & 0x3F80))
    n = (bits.astype(U32) >> place & (1 << field.bits) - 1).view(I32)
    if field.dtype == "exponent8":
        return maximum(n - 1 << 23, n + 1 << 21).view(F32)  # The second gives the two subnormals.
    return (n - field.zero).astype(F32)


def _look_up_bytes(table: Sequence[int], codes: Value) -> Value:
    return target().look_up_bytes([*table] * (16 // len(table)), codes)


def _float8s(codes: Value) -> list[Value]:
    """The levels of four columns. Moved down a bit, a code is the top of a float16."""
    lanes = target().lanes
    columns = codes.view(I8).shuffle([4 * lane + column for column in range(4) for lane in range(lanes)])
    halves = (columns.astype(I16) << 7).view(U16) & 0xBF80
    return [target().from_float16(halves.shuffle(range(i * lanes, (i + 1) * lanes))) for i in range(4)]


def _looked_up(table: Sequence[float], codes: Value) -> list[Value]:
    """The same from a table, one byte of each float32 at a time. No shuffle leaves its 16 bytes."""

    def interleaved(a: Value, b: Value) -> list[Value]:
        n, run = a.type.lanes, 128 // a.type.bits
        starts = [[g + half + i for g in range(0, n, run) for i in range(run // 2)] for half in (0, run // 2)]
        return [a.shuffle([i + other for i in lanes for other in (0, n)], b).view(U16) for lanes in starts]

    by_column = codes.shuffle([i & ~15 | i % 4 * 4 | i // 4 % 4 for i in range(codes.type.lanes)])
    entries = struct.pack(f"<{len(table)}f", *table)
    parts = [_look_up_bytes(entries[byte::4], by_column) for byte in range(4)]
    pairs = zip(interleaved(*parts[:2]), interleaved(*parts[2:]), strict=True)
    return [words.view(F32) for low, high in pairs for words in interleaved(low, high)]


class PackedChunk:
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
        self._ahead, self._shared = ahead, shared
        self._lowest = min(scheme.levels) if scheme.integral else 0
        self._unit = scheme.unit / GAIN if arithmetic.integer and not scheme.integral else scheme.unit
        if scheme.block:
            gain = self._unit * (256 if scheme.scale_dtype == "float8" else 1)
            self._shared = shared | {"block_scales": shared["block_scales"] * gain}
        self._planes: dict[int, Value] = {}
        self._quads: dict[int, Value] = {}
        self._reals: dict[int, list[Value]] = {}
        self._halves: dict[tuple[int, int], Value] = {}
        self._factors: dict[tuple[str, int], Value] = {}

    def word(self, step: int) -> Value:
        arithmetic = self._arithmetic
        if arithmetic.kind == "values":
            group, level = step // self._scheme.group, self._level(step)
            if self._scheme.zero:
                level = level - self._factor("zeros", group) * (1 / self._unit)
            if self._scheme.offset:
                return fma(level, self.scale(group), -self._factor("offsets", group))
            return level * self.scale(group)
        if arithmetic.kind == "levels":
            return self._level(step)
        if not self._scheme.integral:
            levels, codes = (
                [round(level * GAIN) for level in self._scheme.levels],
                self._quad(step // 2).view(U8),
            )
            low, high = (_look_up_bytes([n >> shift for n in levels], codes).view(U16) for shift in (0, 8))
            return (low >> 8 | high & 0xFF00 if step % 2 else low & 0xFF | high << 8).view(I32)
        if arithmetic.kind == "halves":
            halves = self._bytes(step // 2, 0).view(U16)
            return (halves >> 8 if step % 2 else halves & 0xFF).view(I32)
        return self._bytes(step, arithmetic.centre if arithmetic.kind == "signed" else 0).view(I32)

    def scale(self, group: int) -> Value:
        if self._scheme.block:  # The span's factor takes in the unit, once for all its groups.
            return self._factor("scales", group)
        return self._factor("scales", group) * self._unit

    def offset(self, group: int) -> Value:
        """It takes in the zero, and makes up for a centre that is not the level 0."""
        shift = self._arithmetic.centre + self._lowest if self._arithmetic.integer else 0
        terms = [self._factor("offsets", group)] if self._scheme.offset else []
        if self._scheme.zero:
            terms.append(self._factor("scales", group) * (self._factor("zeros", group) - shift * self._unit))
        elif shift:
            terms.append(self.scale(group) * -shift)
        return reduce(add, terms)

    def _factor(self, name: str, group: int) -> Value:
        if name in self._shared:
            return self._shared[name]
        if (name, group) not in self._factors:
            own = read_field(self._scheme, name, group, self._scales)
            self._factors[name, group] = own * self._shared[f"block_{name}"] if self._scheme.block else own
        return self._factors[name, group]

    def _level(self, column: int) -> Value:
        """As float32, times `2 ** place` if the arithmetic has places."""
        isa, scheme, quad = target(), self._scheme, column // 4
        piece, place, width = _bit_field(scheme, column)
        if _permuted(scheme):  # The permute ignores the higher bits, and the table repeats to fit.
            first, *others = pieces_of(scheme)["codes", column]
            codes = self._quad(quad) >> 8 * (column % 4) if others else self._plane(first) >> _place(first)
            return isa.permute(scheme.levels * (16 >> scheme.bits), codes)
        if not scheme.integral:
            if quad not in self._reals:
                codes = self._quad(quad).view(U8)
                self._reals[quad] = _float8s(codes) if scheme.float8 else _looked_up(scheme.levels, codes)
            return self._reals[quad][column % 4]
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
            return _look_up_bytes([level - self._lowest - centre for level in self._scheme.levels], codes)
        return codes - centre

    def _quad(self, quad: int) -> Value:
        """The codes of four columns, one in each byte."""
        if quad not in self._quads:
            parts = []
            for piece in pieces_of(self._scheme)["codes", 4 * quad]:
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
