"""Panels for a product over a quantized weight's stored rows, as in a backward pass."""

from arrayops.extend import CHUNK, TILE_ROWS, Scheme
from arrayops_kernels.cpu.arithmetic import VALUES
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.shuffles import turned
from arrayops_kernels.cpu.staging import (
    F32,
    Value,
    first_lanes,
    load,
    loop,
    minimum,
    read,
    select,
    stack,
    store,
)
from arrayops_kernels.cpu.weights import Packed, PanelShape, Strip


def flip_panel(scheme: Scheme, shape: PanelShape, strip_address: Value) -> None:
    """The strip's columns are stored rows, and its channels stored columns: decode a chunk, and turn it."""
    strip, lanes, pitch = read(Strip, strip_address), target().lanes, shape.place(1, 0)
    width, column_size = shape.vectors * lanes, 4 * TILE_ROWS
    decoded = stack(CHUNK * column_size)
    for top in loop(0, strip.chunks * CHUNK, TILE_ROWS):
        tile = minimum(top, strip.columns - 1) // TILE_ROWS
        at = strip._replace(
            codes=strip.codes + tile * strip.codes_stride, scales=strip.scales + tile * strip.scales_stride
        )
        for left in loop(0, width, CHUNK):
            channel = strip.channel + minimum(left, strip.channels - 1)
            for chunks in Packed(scheme, VALUES, TILE_ROWS // lanes, at).one_chunk(channel // CHUNK):
                for v, chunk in enumerate(chunks):
                    inside = first_lanes(strip.columns - top - v * lanes, lanes)
                    for step in range(CHUNK):
                        store(
                            select(inside, chunk.word(step), 0.0), decoded, step * column_size + 4 * v * lanes
                        )
            for first in loop(0, min(width, CHUNK), lanes):
                source = decoded + ((strip.channel + left) % CHUNK + first) * column_size
                for row in range(0, TILE_ROWS, 4):
                    quads = [load(F32 * 4, source, i * column_size + 4 * row) for i in range(lanes)]
                    for i, values in enumerate(turned(quads)):
                        store(values, strip.panel + top * pitch + 4 * (left + first), (row + i) * pitch)
