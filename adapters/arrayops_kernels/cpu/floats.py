"""Weights that are plain numbers: packed in tiles, or lying wherever a dense array has them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import or_

from arrayops.extend import CHUNK, TILE_ROWS, itemsize
from arrayops_kernels.cpu.arithmetic import SHORT_SUM, VALUES
from arrayops_kernels.cpu.elements import Run, stored, widen
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.shuffles import sum_each, turned
from arrayops_kernels.cpu.staging import (
    CACHE_LINE,
    F32,
    I64,
    U32,
    Type,
    Value,
    Variable,
    branches,
    ceil_div,
    fma,
    load,
    loop,
    maximum,
    minimum,
    prefetch,
    read,
    select,
    store,
    when,
)
from arrayops_kernels.cpu.weights import Chunk, PanelShape, Strip

ABREAST = 4  # Channels, or vectors of them, that are read side by side.
_AHEAD = 2048  # Bytes, for each of the channels that are read side by side.


@dataclass(frozen=True)
class _FloatChunk:
    """It fetches `lines` from `ahead` on, one by one, which keeps memory busy all the time."""

    dtype: str
    address: Value
    ahead: Value
    lines: int

    def word(self, step: int) -> Value:
        for line in range(step * self.lines // CHUNK, (step + 1) * self.lines // CHUNK):
            prefetch(self.ahead, line * CACHE_LINE, locality=2)
        type = stored(self.dtype)
        return widen(load(type * target().lanes, self.address, step * TILE_ROWS * type.size), self.dtype)

    def scale(self, group: int) -> Value:
        raise AssertionError("values have no scales")

    offset = scale


@dataclass(frozen=True)
class PackedFloats:
    """A strip in the tiled layout. Each of `turns` tiles of rows fetches its share of what comes next."""

    dtype: str
    vectors: int
    turns: int
    strip: Strip
    turn: Value

    def chunks(self) -> Iterator[list[Chunk]]:
        strip, size, lanes = self.strip, itemsize(self.dtype), target().lanes
        share = CHUNK * TILE_ROWS * size // self.turns
        ahead = strip.codes_ahead + minimum(self.turn, self.turns - 1) * share
        tiles = [strip.codes + tile * strip.codes_stride for tile in strip.tiles(self.vectors)]
        for chunk in loop(0, strip.chunks):
            starts = [tile + chunk * (CHUNK * TILE_ROWS * size) for tile in tiles]
            places = (divmod(v * lanes, TILE_ROWS) for v in range(self.vectors))
            yield [
                _FloatChunk(
                    self.dtype,
                    starts[tile] + row * size,
                    starts[tile] + ahead,
                    0 if row else share // CACHE_LINE,
                )
                for tile, row in places
            ]


def _strides(strip: Strip) -> tuple[Value, Value]:
    """Of a dense weight: to the next channel, and to the next column."""
    return strip.codes_stride >> TILE_ROWS.bit_length() - 1, strip.chunk_size >> CHUNK.bit_length() - 1


def copy_panel(dtype: str, shape: PanelShape, by_channel: bool, strip_address: Value) -> None:
    """Fill a panel from a dense weight. `by_channel` says that each channel's columns are adjacent."""
    strip, lanes, size = read(Strip, strip_address), target().lanes, itemsize(dtype)
    (to_channel, to_column), pitch = _strides(strip), shape.place(1, 0)
    arithmetic, columns = shape.arithmetic, _columns(strip)
    each, element, width = arithmetic.columns, arithmetic.element, shape.vectors * lanes
    flips = 0x80808080 if arithmetic.centre else 0
    adjacent = columns // (4 * each) * 4 if by_channel else I64(0)  # Steps.
    for v in range(shape.vectors) if by_channel else ():
        channels = [minimum(strip.channels - 1, v * lanes + i) for i in range(lanes)]
        sources = [strip.codes + channel * to_channel for channel in channels]
        for step in loop(0, adjacent, 4):
            with when(step * each * size % CACHE_LINE == 0):
                for source in sources:
                    prefetch(source + strip.codes_ahead, step * each * size, locality=2)
            quads = [load(stored(dtype) * (4 * each), source, step * each * size) for source in sources]
            for i, values in enumerate(turned(quads, lambda x: widen(x, dtype, element).view(U32) ^ flips)):
                store(values, strip.panel, step * pitch + shape.place(i, v))
    steps = ceil_div(columns, each)
    for whole in branches((to_channel == size) & (strip.channels >= width)):
        for step in loop(adjacent, steps):
            # Where a word reaches past the last column, it repeats that one, which then meets zeros.
            starts = [strip.codes + minimum(step * each + i, columns - 1) * to_column for i in range(each)]
            runs = [Run(dtype, start, size if whole else to_channel, strip.channels) for start in starts]
            for start, line in product(starts, range(0, width * size, CACHE_LINE)):
                prefetch(start + strip.codes_ahead, line + CACHE_LINE - 1, locality=2)
            for first in range(0, width, lanes) if whole else loop(0, width, lanes):
                channel = first if whole else minimum(strip.channels - 1, first)
                parts = [run.load(channel, lanes, element, whole=whole) for run in runs]
                store(_interleave(parts) ^ flips, strip.panel, step * pitch + 4 * first)
    for place in loop(steps * pitch, strip.chunks * shape.chunk_size, 4 * lanes):
        store((F32 * lanes)(0), strip.panel, place)


def _columns(strip: Strip) -> Value:
    """Those that the weight has in this slab."""
    return minimum(strip.columns, strip.chunks * CHUNK)


def _interleave(parts: Sequence[Value]) -> Value:
    """Words that hold a lane of each part."""
    bits = parts[0].type.bits
    return reduce(or_, (part.view(Type("u", bits)).astype(U32) << bits * i for i, part in enumerate(parts)))


def along_channels(
    dtype: str, rows: int, strip_address: Value, x: Value, pitch: Value, totals: Value
) -> None:
    """A tile for few rows and a dense weight whose channels are contiguous. Lanes run over the columns."""
    strip, isa, size = read(Strip, strip_address), target(), itemsize(dtype)
    lanes, to_channel, cells = isa.lanes, _strides(strip)[0], list(product(range(rows), range(ABREAST)))
    apart = ceil_div(minimum(strip.channels, strip.width), ABREAST)  # So that each stream of memory is long.
    for first in loop(0, apart):
        channels = [first + c * apart for c in range(ABREAST)]
        sources = [strip.codes + minimum(channel, strip.channels - 1) * to_channel for channel in channels]
        runs = [Run(dtype, source, size, strip.columns) for source in sources]
        for left in loop(0, strip.columns, SHORT_SUM * lanes):
            right = minimum(left + SHORT_SUM * lanes, strip.columns)
            sums = {cell: Variable((F32 * lanes)(0)) for cell in cells}
            for start, stop, step in ((left, right & -CHUNK, CHUNK), (right & -CHUNK, right, lanes)):
                for column in loop(start, stop, step):
                    record = x + column // CHUNK * pitch + (0 if step == CHUNK else column % CHUNK * 4)
                    beyond = column * size + _AHEAD - strip.columns * size  # Then the next channels follow.
                    ahead = select(beyond < 0, column * size + _AHEAD, to_channel + beyond)
                    for source, line in product(sources, range(0, step * size, CACHE_LINE)):
                        prefetch(source + ahead, line)
                    for i in range(0, step, lanes):
                        xs = [load(F32 * lanes, record, row * VALUES.record + 4 * i) for row in range(rows)]
                        for c, run in enumerate(runs):
                            w = run.load(column + i, lanes, whole=step == CHUNK)
                            for row in range(rows):
                                sums[row, c].value = isa.hold(fma(w, xs[row], sums[row, c].value))
            for row in range(rows):
                total = sum_each([sums[row, c].value for c in range(ABREAST)])
                for c, channel in enumerate(channels):
                    place = 4 * (row * strip.width + channel)
                    store(load(F32, totals, place) + total[c], totals, place)


def across_channels(
    dtype: str, depth: int, rows: int, strip_address: Value, x: Value, pitch: Value, totals: Value
) -> None:
    """A tile for few rows and a dense weight whose columns are contiguous.

    The strip is wide, so that memory is read in long runs, and its short sums are kept in the panel.
    `depth` columns are read side by side.
    """
    strip, isa, size = read(Strip, strip_address), target(), itemsize(dtype)
    lanes, to_column, channels = isa.lanes, _strides(strip)[1], minimum(strip.channels, strip.width)
    wide, vector, columns = ABREAST * lanes, F32 * lanes, _columns(strip)
    ahead = maximum(ceil_div(I64(ABREAST * _AHEAD), channels * size), depth) * to_column
    for left in loop(0, columns, SHORT_SUM):
        for place in loop(0, rows * strip.width, lanes):
            store(vector(0), strip.panel, 4 * place)
        for top in loop(left, minimum(left + SHORT_SUM, columns), depth):
            record = x + top // CHUNK * pitch + top % CHUNK * 4
            for start, stop, count in ((0, channels & -wide, ABREAST), (channels & -wide, channels, 1)):
                for first in loop(start, stop, count * lanes):
                    places = {
                        (r, v): 4 * (r * strip.width + first + v * lanes)
                        for r in range(rows)
                        for v in range(count)
                    }
                    sums = {
                        cell: Variable(load(vector, strip.panel, place)) for cell, place in places.items()
                    }
                    for i in loop(0, minimum(columns - top, depth) if depth > 1 else 1):
                        run = Run(dtype, strip.codes + (top + i) * to_column, size, channels)
                        for line in range(0, count * lanes * size, CACHE_LINE):
                            prefetch(run.address + ahead + first * size, line)
                        xs = [vector(load(F32, record + 4 * i, row * VALUES.record)) for row in range(rows)]
                        for v in range(count):
                            w = run.load(first + v * lanes, lanes, whole=count > 1)
                            for row in range(rows):
                                sums[row, v].value = isa.hold(fma(w, xs[row], sums[row, v].value))
                    for cell, place in places.items():
                        store(sums[cell].value, strip.panel, place)
        for place in loop(0, 4 * rows * strip.width, 4 * lanes):
            store(load(vector, totals, place) + load(vector, strip.panel, place), totals, place)
