"""Which register tile a product uses, and how it is cut to fit caches and threads."""

from typing import Any, NamedTuple

from arrayops.extend import CHUNK, TILE_ROWS, Scheme, View, get_num_threads, itemsize
from arrayops_kernels.cpu.arithmetic import VALUES, Arithmetic, rounded
from arrayops_kernels.cpu.chunks import exact
from arrayops_kernels.cpu.flipped import flip_panel
from arrayops_kernels.cpu.floats import ABREAST, across_channels, along_channels, copy_panel
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.staging import ceil_div
from arrayops_kernels.cpu.tiles import from_codes, from_floats, from_panel
from arrayops_kernels.cpu.weights import PanelShape, decode_panel

_SHARE = 3 << 17  # Multiply-adds of int8 that take a few microseconds, and so pay for a thread.
_TASKS_PER_THREAD = 8  # Fewer than other ops have, since each task starts its streams of memory afresh.
_PANEL = 3 << 9  # Bytes for each lane, from 8 up: half of the first-level cache of a CPU with such vectors.
_SLAB = 192 << 10  # Bytes of activations, which stay in the second-level cache while the strips pass.
_TOTALS = 128 << 10  # Bytes of a task's totals, which share that cache.
_WIDE_STRIP = 4096  # Totals of a dense strip: with their short sums they fill the first level.
_DEPTH = 8  # Columns of a dense weight that are read side by side: as many as one set of a cache holds.
_LONG_RUN = 1024  # Bytes of a column from which a row or two are faster if they read memory in order.
_MOST_PARTS = 8  # Of a sum that threads share while there are channels to share as well.
_IN_PLACE_TILES = 3  # Of rows, that read a dense weight where it lies faster than it is copied to a panel.
_LEAST_SLABS = 4  # That pay for a part's own totals.
_LEAST_TILES, _AMPLE_TILES = 4, 8  # Of rows in a block, that pay for decoding a panel: barely, and well.
OWN_ROWS = 48  # Rows for which a thread can afford to decode the whole weight by itself.
# The most rows, in float32 and in int8, that wait for memory. It is fastest with one tile read at a time.
_MEMORY_BOUND = (2, 4)
_STREAMED = 5  # The most rows that leave registers over for decoding.
_PANEL_FROM = 11  # Rows from which decoding once into a panel beats decoding for each tile of rows,
_PANEL_FROM_IF_CHEAP = 17  # and the same where a shift and a mask are all the decoding there is.


class Tiling(NamedTuple):
    """
    Attributes:
        tile: A staged function and its constants, but for the number of rows.
        decode: The same for what fills the panel, if the tile reads one.
        height, width: The rows and channels of a tile.
        slab_chunks: The chunks of one pass over a strip.
        panel_size: The bytes that the tile or the decoding needs.
        parts: The fewest tasks that share the columns of one block.
        divisible: Whether more may. The result then depends on the number of threads.
    """

    arithmetic: Arithmetic
    tile: tuple[Any, ...]
    height: int
    width: int
    slab_chunks: int
    decode: tuple[Any, ...] | None = None
    panel_size: int = 0
    parts: int = 1
    divisible: bool = False


class Blocks(NamedTuple):
    """A task's share of the result, and the tasks that share its columns."""

    rows: int
    strips: int
    parts: int


def _registers(n: int = 0) -> tuple[int, int]:
    """A tile's vectors and rows. Beside its sums it holds a row of weights, an activation and a product.

    Given the `n` channels, a taller tile may be chosen. It suits the usual counts of rows, and loads less.
    """
    isa = target()
    # Three vectors by eight rows, unless that pads the channels by much more than four vectors would.
    if isa.lanes == TILE_ROWS and n and -n % (3 * TILE_ROWS) <= max(n // 32, -n % (4 * TILE_ROWS)):
        return 3, 8
    vectors = 2 if isa.lanes == 8 else 4
    return vectors, (isa.registers - 2) // vectors - 1


def _slab(chunks: int, chunk_size: int, span_chunks: int = 1) -> int:
    most = _PANEL * max(8, target().lanes) // (chunk_size * span_chunks)
    return span_chunks * _evenly(chunks // span_chunks, most)


def _panel(
    arithmetic: Arithmetic, chunks: int, span_chunks: int = 1, n: int = 0
) -> tuple[PanelShape, Tiling]:
    vectors, height = _registers(n)
    if arithmetic.scaled and target().registers == 16:  # Scaling needs registers too.
        height = min(height, 4)
    shape = PanelShape(arithmetic, vectors)
    slab, width = _slab(chunks, shape.chunk_size, span_chunks), vectors * target().lanes
    return shape, Tiling(
        arithmetic, (from_panel, shape), height, width, slab, panel_size=slab * shape.chunk_size
    )


def tile_quantized(scheme: Scheme, int8: bool, rows: int, n: int, chunks: int) -> Tiling:
    vectors, tallest = _registers()
    if rows <= _MEMORY_BOUND[int8]:
        vectors = TILE_ROWS // target().lanes
    cheap = int8 and scheme.bits.bit_count() == 1 and not scheme.table
    if rows < (_PANEL_FROM_IF_CHEAP if cheap else _PANEL_FROM):
        arithmetic, height = (
            rounded(scheme) if int8 else exact(scheme),
            _evenly(rows, min(tallest, _STREAMED)),
        )
        return Tiling(
            arithmetic, (from_codes, scheme, arithmetic, vectors), height, vectors * target().lanes, chunks
        )
    shape, tiling = _panel(rounded(scheme) if int8 else VALUES, chunks, scheme.span // CHUNK, n)
    return tiling._replace(decode=(decode_panel, scheme, shape))


def tile_flipped(scheme: Scheme, chunks: int) -> Tiling:
    shape, tiling = _panel(VALUES, chunks)
    return tiling._replace(decode=(flip_panel, scheme, shape))


def tile_packed(dtype: str, rows: int, n: int, chunks: int) -> Tiling:
    vectors, tallest = _registers(n if rows > _registers()[1] else 0)
    height, width = _evenly(rows, tallest), vectors * target().lanes
    turns = 1 << min(3, ceil_div(rows, height).bit_length() - 1)
    slab = chunks if rows == height else _slab(chunks, CHUNK * width * itemsize(dtype))
    return Tiling(VALUES, (from_floats, dtype, vectors, turns), height, width, slab)


def tile_dense(
    weight: View, arithmetic: Arithmetic, rows: int, chunks: int, threads: int, tasks: int
) -> Tiling:
    dtype, n, (to_channel, to_column) = weight.dtype, weight.shape[-2], weight.strides[-2:]
    by_channel, by_column = to_column == itemsize(dtype), to_channel == itemsize(dtype)
    tallest = (target().registers - 1) // (ABREAST + 1)
    if rows <= _IN_PLACE_TILES * tallest and not arithmetic.whole and (by_channel or by_column):
        height = _evenly(rows, tallest)
        if by_channel:
            return _along(dtype, rows, height, n, chunks, tasks)
        return _across(dtype, rows, height, n, chunks, threads)
    shape, tiling = _panel(arithmetic, chunks, n=n)
    return tiling._replace(decode=(copy_panel, dtype, shape, by_channel), divisible=not arithmetic.whole)


def _along(dtype: str, rows: int, height: int, n: int, chunks: int, tasks: int) -> Tiling:
    """A strip that several tiles pass over must stay in cache."""
    cached = _SLAB // (chunks * CHUNK * itemsize(dtype)) if rows > height else n
    most = min(cached, _WIDE_STRIP // height, ceil_div(n, tasks))
    width = TILE_ROWS * _evenly(ceil_div(n, TILE_ROWS), ceil_div(most, TILE_ROWS))
    return Tiling(VALUES, (along_channels, dtype), height, width, chunks)


def _across(dtype: str, rows: int, height: int, n: int, chunks: int, threads: int) -> Tiling:
    """Threads share out the columns first. With the channels shared out, each fetches the others' too."""
    parts, step = min(threads, _MOST_PARTS, chunks), max(TILE_ROWS, ABREAST * target().lanes)
    abreast = ceil_div(threads, parts)
    width = step * ceil_div(n, step * abreast * ceil_div(n * height, _WIDE_STRIP * abreast))
    cached = _SLAB // (CHUNK * width * itemsize(dtype)) if rows > height else chunks
    slab = _evenly(ceil_div(chunks, parts), cached)
    depth = 1 if height <= 2 and width * itemsize(dtype) >= _LONG_RUN else _DEPTH
    tile = across_channels, dtype, depth
    return Tiling(VALUES, tile, height, width, slab, panel_size=4 * height * width, parts=parts)


def shares(rows: int, n: int, k: int, bits: int, int8: bool) -> int:
    """How many threads a product could keep busy. Fetching two bits costs as much as one int8 row."""
    return n * k * ((1 if int8 else 2) * rows + bits // 2) // _SHARE


def cut(tiling: Tiling, rows: int, n: int, chunks: int, threads: int, tasks: int) -> Blocks:
    """Into about `tasks` blocks if they are not too thin, and into more if caches need that.

    Given enough rows, each thread gets its own, which the ops before and after will give it as well. If some
    threads would get nothing, long sums are cut, and then the rows after all.
    """
    height, strips, strip_size = tiling.height, ceil_div(n, tiling.width), 4 * tiling.width
    most = min(_SLAB // (tiling.slab_chunks * tiling.arithmetic.record), _TOTALS // strip_size)
    owners = threads if rows >= OWN_ROWS * threads else 1
    block_rows = height * _evenly(ceil_div(rows, height * owners), max(most // height, _LEAST_TILES))
    while strips * ceil_div(rows, block_rows) < tasks and block_rows > _AMPLE_TILES * height:
        block_rows = height * ceil_div(block_rows, 2 * height)
    parts = tiling.parts
    if tiling.divisible:
        wanted = ceil_div(threads, strips * ceil_div(rows, block_rows))
        parts = max(parts, min(wanted, chunks // (_LEAST_SLABS * tiling.slab_chunks)))
    while parts * strips * ceil_div(rows, block_rows) < threads and block_rows > height:
        block_rows = height * ceil_div(block_rows, 2 * height)
    column_blocks = ceil_div(tasks, ceil_div(rows, block_rows))
    most = min(strips // column_blocks, _TOTALS // (strip_size * block_rows))
    return Blocks(block_rows, _evenly(strips, most), parts)


def threads_and_tasks(shares: int) -> tuple[int, int]:
    threads = max(1, min(get_num_threads(), shares))
    return threads, 1 if threads == 1 else threads * min(_TASKS_PER_THREAD, 2 * shares // threads)


def _evenly(count: int, most: int) -> int:
    """The size of the fewest near-equal parts of at most `most`, or else of 1."""
    return int(ceil_div(count, ceil_div(count, max(1, most))))
