"""Turn a row of activations into the records that an arithmetic reads."""

from collections.abc import Iterator
from operator import add
from typing import NamedTuple

from arrayops.extend import CHUNK, itemsize
from arrayops_kernels.cpu.arithmetic import Arithmetic
from arrayops_kernels.cpu.elements import Run
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.levels import ROUNDER
from arrayops_kernels.cpu.shuffles import turned
from arrayops_kernels.cpu.staging import (
    F32,
    I8,
    I16,
    I32,
    I64,
    U32,
    Value,
    Variable,
    Word,
    branches,
    fma,
    fold,
    loop,
    maximum,
    minimum,
    prefetch,
    read,
    store,
)

_COLUMNS_AHEAD = 32  # Of a transposed `x`. Each is in a line of its own, which no CPU would fetch unasked.
_LEAST_PEAK = 2.0**-32  # Of a chunk, in a row whose peak is near 1. It keeps ratios of scales finite.


class Geometry(NamedTuple):
    """A row of `k` elements becomes `chunks` records, `pitch` bytes apart within each slab."""

    k: Word
    stride: Word
    chunks: Word
    slab_chunks: Word
    slab_size: Word
    pitch: Word


def prepare(
    dtype: str, contiguous: bool, arithmetic: Arithmetic, geometry: Value, source: Value, records: Value
) -> Value:
    """Returns the bits of the float32 factor for the row's totals, or the term to add to whole ones."""
    shape = read(Geometry, geometry)
    row = Run(dtype, source, itemsize(dtype) if contiguous else shape.stride, shape.k)
    if arithmetic.whole:
        total = Variable((I32 * CHUNK)(0))
        for column, record in _records(shape, records):
            x = row.load(column, CHUNK, I32)
            store(x.astype(arithmetic.element), record)
            total.value = total.value + x
        return (fold(add, total.value)[0] * -arithmetic.centre).astype(I64)
    exponent = _normalising_exponent(row) if arithmetic.scaled else I32(0)
    normal, peak = (exponent + 127 << 23).view(F32), Variable(F32(1.0))
    for column, record in _records(shape, records):
        x = row.load(column, CHUNK) * normal
        if arithmetic.integer:
            x = _round(arithmetic, x, peak, record)
        elif arithmetic.places:
            store(x * x.type([2.0**-place for place in arithmetic.places]), record)
        else:
            store(x, record)
        _store_sums(arithmetic, x, record)
    factor = (127 - exponent << 23).view(F32)
    return (factor * (peak.value / 127.0) if arithmetic.integer else factor).view(U32).astype(I64)


def turn_rows(dtype: str, geometry: Value, source: Value, rows: Value, copy: Value, pitch: Value) -> None:
    """Copy some rows of a transposed `x`, whose columns are adjacent elements, to rows of float32."""
    shape, lanes, size = read(Geometry, geometry), target().lanes, itemsize(dtype)
    for column in loop(0, shape.k, lanes):
        starts = [source + minimum(column + i, shape.k - 1) * shape.stride for i in range(lanes)]
        for start in starts:
            prefetch(start + _COLUMNS_AHEAD * shape.stride, rows * size - 1)
        for row in loop(0, rows, 4):
            for whole in branches(row + 4 <= rows):
                quads = [Run(dtype, start, size, rows).load(row, 4, whole=whole) for start in starts]
                for i, values in enumerate(turned(quads)):
                    store(values, copy, (row + i) * pitch + 4 * column)


def _records(shape: Geometry, records: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over each chunk's first column and the address of its record."""
    slab = Variable(records)
    for first in loop(0, shape.chunks, shape.slab_chunks):
        for chunk in loop(first, minimum(first + shape.slab_chunks, shape.chunks)):
            yield chunk * CHUNK, slab.value + (chunk - first) * shape.pitch
        slab.value = slab.value + shape.slab_size


def _normalising_exponent(row: Run) -> Value:
    """With the row's peak near 1, sums of levels overflow or underflow only where the result does."""
    peaks = Variable((I32 * CHUNK)(0))
    for column in loop(0, row.count, CHUNK):
        peaks.value = maximum(peaks.value, _size(row.load(column, CHUNK)))
    return minimum(maximum(127 - (fold(maximum, peaks.value)[0] >> 23), -126), 126)


def _size(x: Value) -> Value:
    """Magnitudes as integers, whose maximum does not lose a NaN."""
    return abs(x).view(I32)


def _round(arithmetic: Arithmetic, x: Value, previous: Variable, record: Value) -> Value:
    """Store a chunk as int8, with its peak at 127, and return those levels."""
    peak = maximum(fold(maximum, _size(x))[0], _size(F32(_LEAST_PEAK))).view(F32)
    store(previous.value / peak, record, arithmetic.extras["ratio", 0])
    previous.value = peak
    levels = fma(x, 127.0 / peak, ROUNDER).view(I32) - F32(ROUNDER).view(I32)
    if arithmetic.kind == "halves":
        store(levels.astype(I16).shuffle([i + j for i in range(0, CHUNK, 4) for j in (0, 2, 1, 3)]), record)
    else:
        store(levels.astype(I8), record)
    return levels


def _store_sums(arithmetic: Arithmetic, x: Value, record: Value) -> None:
    for group in range(arithmetic.groups):
        quarters = fold(add, x.shuffle(range(group * arithmetic.group, (group + 1) * arithmetic.group)), 4)
        halves = quarters.shuffle([0, 2]) + quarters.shuffle([1, 3])
        whole = halves[0] + halves[1]
        if ("start", group) in arithmetic.extras:
            start = halves.astype(I16) if arithmetic.kind == "narrow" else whole
            store(start * -arithmetic.centre, record, arithmetic.extras["start", group])
        if arithmetic.offset:
            store(whole.astype(F32), record, arithmetic.extras["sum", group])
