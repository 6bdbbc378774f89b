"""How a quantized product is cut to fit registers, caches and threads."""

from dataclasses import dataclass

from arrayops.extend import CHUNK, Scheme, get_num_threads
from arrayops_kernels.cpu.arithmetic import VALUES, Arithmetic, rounded
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.staging import ceil_div
from arrayops_kernels.cpu.weights import PanelShape, exact

TASK_WORK = 1 << 17  # Multiply-adds that take a few microseconds, which pays for handing them to a thread.

_TASKS_PER_THREAD = 8  # Enough to even out threads of unequal speed.
_PANEL = 3 << 9  # Bytes for each lane, from 8 up: half of the first-level cache of a CPU with such vectors.
_SLAB = 192 << 10  # Bytes of activations, which stay in the second-level cache while the strips pass.
_TOTALS = 128 << 10  # Bytes of a task's totals, which share that cache.
_STREAMED = 5  # The most rows that leave registers over for decoding.
_PANEL_FROM = 11  # Rows from which decoding once into a panel beats decoding for each tile of rows,
_PANEL_FROM_IF_CHEAP = 17  # and the same where a shift and a mask are all the decoding there is.


@dataclass(frozen=True)
class Blocking:
    """
    Attributes:
        panel: None if the tiles read the packed codes.
        vectors: In a strip.
        height: The rows of a register tile.
        slab_spans: The spans of one pass over a strip.
        block_rows, block_strips: One task's part of the result.
    """

    arithmetic: Arithmetic
    panel: PanelShape | None
    vectors: int
    height: int
    slab_spans: int
    block_rows: int
    block_strips: int
    threads: int


def choose_blocking(scheme: Scheme, int8: bool, rows: int, n: int, spans: int) -> Blocking:
    """For `rows` rows that meet one matrix."""
    isa, span_chunks = target(), scheme.span // CHUNK
    vectors = 2 if isa.lanes == 8 else 4
    tallest = (
        isa.registers - 2
    ) // vectors - 1  # Beside the sums: a row of weights, an activation, a product.
    cheap = int8 and scheme.bits.bit_count() == 1 and not scheme.table
    if rows < (_PANEL_FROM_IF_CHEAP if cheap else _PANEL_FROM):
        arithmetic, panel = rounded(scheme) if int8 else exact(scheme), None
        height = _evenly(rows, min(tallest, _STREAMED))
        slab_spans, block_rows = spans, height * ceil_div(rows, height)
    else:
        arithmetic = rounded(scheme) if int8 else VALUES
        panel = PanelShape(arithmetic, vectors)
        height = min(tallest, 4) if int8 and isa.registers == 16 else tallest  # Scaling needs registers too.
        slab_spans = _evenly(spans, _PANEL * max(8, isa.lanes) // (panel.chunk_size * span_chunks))
        most = min(
            _SLAB // (slab_spans * span_chunks * arithmetic.record), _TOTALS // (4 * vectors * isa.lanes)
        )
        block_rows = height * _evenly(ceil_div(rows, height), most // height)
    # The weights cost about as much to fetch and decode as two rows cost to multiply.
    shares = n * spans * scheme.span * (rows + 2) // (3 * TASK_WORK)
    threads = max(1, min(get_num_threads(), shares))
    tasks = 1 if threads == 1 else threads * min(_TASKS_PER_THREAD, shares // threads)
    strips = ceil_div(n, vectors * isa.lanes)
    while strips * ceil_div(rows, block_rows) < tasks and block_rows > 8 * height:
        block_rows = height * ceil_div(block_rows, 2 * height)
    column_blocks = ceil_div(tasks, ceil_div(rows, block_rows))
    most = min(ceil_div(strips, column_blocks), _TOTALS // (4 * vectors * isa.lanes * block_rows))
    return Blocking(
        arithmetic, panel, vectors, height, slab_spans, block_rows, _evenly(strips, most), threads
    )


def _evenly(count: int, most: int) -> int:
    """The size of the fewest near-equal parts of at most `most`, or else of 1."""
    return int(ceil_div(count, ceil_div(count, max(1, most))))
