"""The kernels of a product: which tile a program takes, and what becomes of its sums."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from arrayops_kernels.cuda.coding import Coding
from arrayops_kernels.cuda.common import chosen, locate, value_of, wait_for_turn
from arrayops_kernels.cuda.lanes import by_groups
from arrayops_kernels.cuda.stacks import Operand, Stack, matrix_of
from arrayops_kernels.cuda.tiles import Rows, Tile, numbered
from arrayops_kernels.cuda.weights import Weight, factors, load_factors, vanishing

_BAND = constexpr(8)  # Blocks of rows that go through the channels together, so that L2 holds both operands.
_LARGEST_HALF = constexpr(65504.0)
_INFINITY = constexpr(float("inf"))
_CHECKED = constexpr(128)  # Groups at a time.


class Product(NamedTuple):
    """The operands and sizes. Batch axes along which the weight stays the same count as rows.

    Attributes:
        routes: If given, the rows in tiles that each meet one matrix, with -1 in the gaps.
        places: The number of rows, or the length of `routes`.
        parts: The programs that share K. Each takes `part` columns, and its sums lie `channels` further on.
        run: Columns after which the sums start afresh, to keep their rounding small, or None.
        careful: If it has rows, the tile with which to compute again what float16 may have spoilt.
    """

    x: Operand
    stack: Stack
    out: Operand
    scale: Any
    bias: Operand
    routes: Any
    matrix_extents: Any
    row_extents: Any
    places: Any
    channels: Any
    depth: Any
    parts: Any
    part: Any
    run: Any
    careful: Tile


@triton.jit
def _offsets(p: Product, operand: Operand, matrix: tensor, rows: tensor, channels: tensor) -> tensor:
    offsets = locate(matrix, p.matrix_extents, operand.matrices) + locate(rows, p.row_extents, operand.rows)
    return offsets + channels.to(tl.int64) * operand.step


@triton.jit
def _sums(
    p: Product, weight: tl.tuple, matrix: tensor, first: tensor, left: tensor, part: tensor,
    T: Tile, C: Coding, MULTIPLY: constexpr,
) -> tensor:
    x = p.x.pointer + locate(matrix, p.matrix_extents, p.x.matrices)
    rows, start = Rows(x, p.row_extents, p.x.rows, p.x.step, p.routes, first, p.places), part * p.part
    stop = tl.minimum(start + p.part, p.depth)
    if p.run is None:
        y = MULTIPLY(rows, weight, left, start, stop, T, C)
    else:
        y = tl.zeros((T.channels, T.rows), tl.float32)
        for k in range(start, stop, p.run):
            y += MULTIPLY(rows, weight, left, k, tl.minimum(k + p.run, stop), T, C)
    return y


@triton.jit
def _finish(
    p: Product, y: tensor, valid: tensor, matrix: tensor, first: tensor, left: tensor, part: tensor, T: Tile, ACTIVATION: constexpr
) -> None:
    numbers, there = numbered(p.routes, first + tl.arange(0, T.rows)[None, :], p.places)
    channels = left + tl.arange(0, T.channels)[:, None]
    if p.scale is not None:
        y *= value_of(p.scale, 0, True).to(y.dtype)
    if p.bias.pointer is not None:
        offsets = _offsets(p, p.bias, matrix, numbers, channels)
        y += value_of(p.bias.pointer, offsets, there & (channels < p.channels)).to(y.dtype)
    if ACTIVATION is not None:
        y = ACTIVATION(y)
    if p.stack.index.pointer is not None:
        y = tl.where(valid, y, 0 if y.dtype.is_int() else float("nan"))
    offsets = _offsets(p, p.out, matrix, numbers, channels + part * p.channels)
    tl.store(p.out.pointer + offsets, y, there & (channels < p.channels))


@triton.jit
def _redo(
    p: Product, weight: Weight, valid: tensor, matrix: tensor, top: tensor, bottom: tensor, left: tensor, right: tensor, part: tensor,
    C: Coding, ACTIVATION: constexpr,
) -> None:
    """A block of the result, in exact arithmetic."""
    for channel in range(left, tl.minimum(right, p.channels), p.careful.channels):
        for row in range(top, tl.minimum(bottom, p.places), p.careful.rows):
            y = _sums(p, weight, matrix, row, channel, part, p.careful, C, by_groups)
            _finish(p, y, valid, matrix, row, channel, part, p.careful, ACTIVATION)


@triton.jit
def _task(
    p: Product, to_index: tensor, matrix: tensor, first: tensor, left: tensor, part: tensor,
    T: Tile, C: Coding, MULTIPLY: constexpr, ACTIVATION: constexpr,
) -> None:
    weight, valid = matrix_of(p.stack, p.matrix_extents, matrix, to_index, C)
    y = _sums(p, weight, matrix, first, left, part, T, C, MULTIPLY)
    if p.careful.rows > 0 and tl.max(~(tl.abs(y) < _INFINITY)) != 0:
        _redo(p, weight, valid, matrix, first, first + T.rows, left, left + T.channels, part, C, ACTIVATION)
    else:
        _finish(p, y, valid, matrix, first, left, part, T, ACTIVATION)


@triton.jit
def product(
    p: Product, T: Tile, C: Coding, MULTIPLY: constexpr, ACTIVATION: constexpr, OVERLAPS: constexpr
) -> None:
    row_blocks, channel_blocks = tl.cdiv(p.places, T.rows), tl.cdiv(p.channels, T.channels)
    task = tl.program_id(0)
    part, task = task % p.parts, task // p.parts
    matrix, task = task // (row_blocks * channel_blocks), task % (row_blocks * channel_blocks)
    top, task = task // (_BAND * channel_blocks) * _BAND, task % (_BAND * channel_blocks)
    height = tl.minimum(row_blocks - top, _BAND)
    first, left = (top + task % height) * T.rows, task // height * T.channels
    wait_for_turn(OVERLAPS)
    if p.routes is None:
        _task(p, 0, matrix, first, left, part, T, C, MULTIPLY, ACTIVATION)
    else:
        leader = tl.load(p.routes + first)
        if leader >= 0:
            to_index = locate(leader, p.row_extents, p.stack.index.rows)
            _task(p, to_index, matrix, first, left, part, T, C, MULTIPLY, ACTIVATION)


@triton.jit
def _outside_float16(weight: Weight, left: tensor, T: Tile, C: Coding) -> tensor:
    channels = left + tl.arange(0, T.channels)[None, :]
    outside = tl.zeros((_CHECKED, T.channels), tl.int1)
    for first in range(0, weight.groups, _CHECKED):
        groups = first + tl.arange(0, _CHECKED)[:, None]
        scales, offsets = factors(load_factors(weight, channels, groups, groups, C), groups, C)
        outside |= tl.abs(scales) * C.peak + tl.abs(offsets) > _LARGEST_HALF
        if C.exponents:
            outside |= vanishing(scales)
    return tl.max(outside) != 0


@triton.jit
def mend(p: Product, T: Tile, C: Coding, ACTIVATION: constexpr, OVERLAPS: constexpr) -> None:
    """After cuBLAS's product in float16: compute again any channels whose weights are outside its range.

    It looks at the scales while that product runs, which has waited for whatever wrote them.
    """
    channel_blocks = tl.cdiv(p.channels, T.channels)
    matrix, left = tl.program_id(0) // channel_blocks, tl.program_id(0) % channel_blocks * T.channels
    weight, valid = matrix_of(p.stack, p.matrix_extents, matrix, 0, C)
    outside = _outside_float16(weight, left, T, C)
    wait_for_turn(OVERLAPS)
    if outside:
        _redo(p, weight, valid, matrix, left * 0, p.places, left, left + T.channels, left * 0, C, ACTIVATION)


@triton.jit
def _wanted(p: Product, first: tensor, count: tensor, BLOCK: constexpr) -> tensor:
    """The matrix that each of some rows meets. Bad indices come after the stack, and no row after them."""
    rows = first + tl.arange(0, BLOCK)
    index = tl.load(p.stack.index.pointer + locate(rows, p.row_extents, p.stack.index.rows), rows < count)
    entry, valid = chosen(index, p.stack.height)
    return tl.where(rows < count, tl.where(valid, entry, p.stack.height), p.stack.height + 1)


@triton.jit
def route(p: Product, count: tensor, T: Tile, BLOCK: constexpr, OVERLAPS: constexpr) -> None:
    """Write one matrix's stretch of `routes`. Each earlier matrix may leave up to a tile empty."""
    wait_for_turn(OVERLAPS)
    entry, before = tl.program_id(0), count * 0
    for first in range(0, count, BLOCK):
        before += tl.sum((_wanted(p, first, count, BLOCK) < entry).to(tl.int32))
    start, found = (before // T.rows + entry) * T.rows, count * 0
    for first in range(0, count, BLOCK):
        mine = (_wanted(p, first, count, BLOCK) == entry).to(tl.int32)
        tl.store(p.routes + start + found + tl.cumsum(mine) - 1, first + tl.arange(0, BLOCK), mine != 0)
        found += tl.sum(mine)
    gap = start + found + tl.arange(0, T.rows)
    tl.store(p.routes + gap, -1, gap < ((before + found) // T.rows + entry + 1) * T.rows)
