"""The kernels of a product: which tile a program takes, and what becomes of its sums."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from arrayops_kernels.cuda.coding import Coding
from arrayops_kernels.cuda.common import chosen, locate, value_of, wait_for_turn
from arrayops_kernels.cuda.stacks import Operand, Stack, matrix_of
from arrayops_kernels.cuda.tiles import Rows, Tile, numbered
from arrayops_kernels.cuda.weights import TILE, Weight, factors

_BAND = constexpr(8)  # Blocks of rows that go through the channels together, so that L2 holds both operands.
_LARGEST_HALF = constexpr(65504.0)
_LEAST_SCALE = constexpr(2.0**-12)  # Of a row's largest, so that float16 loses nothing of the others.
_CHECKED = constexpr(64)  # Groups at a time.


class Product(NamedTuple):
    """The operands and sizes. Batch axes along which the weight stays the same count as rows.

    Attributes:
        routes: If given, the rows in tiles that each meet one matrix, with -1 in the gaps.
        places: The number of rows, or the length of `routes`.
        parts: The programs that share K. Each takes `part` columns, and its sums lie `channels` further on.
        run: Columns after which the sums start afresh, to keep their rounding small, or None.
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


@triton.jit
def _offsets(p: Product, operand: Operand, matrix: tensor, rows: tensor, channels: tensor) -> tensor:
    offsets = locate(matrix, p.matrix_extents, operand.matrices) + locate(rows, p.row_extents, operand.rows)
    return offsets + channels.to(tl.int64) * operand.step


@triton.jit
def _tile(
    p: Product, weight: tl.tuple, valid: tensor, matrix: tensor, first: tensor, left: tensor, part: tensor,
    T: Tile, C: Coding, MULTIPLY: constexpr, ACTIVATION: constexpr,
) -> None:
    x = p.x.pointer + locate(matrix, p.matrix_extents, p.x.matrices)
    rows, start = Rows(x, p.row_extents, p.x.rows, p.x.step, p.routes, first, p.places), part * p.part
    stop = tl.minimum(start + p.part, p.depth)
    if p.run is None:
        y = MULTIPLY(rows, weight, left, start, stop, T, C)
    else:
        y = tl.zeros((T.channels, T.rows), tl.float32)
        for k in range(start, stop, p.run):
            y += MULTIPLY(rows, weight, left, k, tl.minimum(k + p.run, stop), T, C)

    numbers, there = numbered(rows, tl.arange(0, T.rows)[None, :])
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
def _fetch(pointer: tensor, stride: tensor, tiles: tensor, last: tensor, size: tensor) -> None:
    """Start to bring the first bytes of some tiles' rows into L2."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [(pointer + tiles.to(tl.int64) * stride).to(tl.int64), tl.where(tiles <= last, size, 0)],
        tl.int32,
        False,
        1,
    )


@triton.jit
def product(
    p: Product, ahead: tl.tuple, T: Tile, C: Coding, MULTIPLY: constexpr, ACTIVATION: constexpr, OVERLAPS: constexpr
) -> None:
    """`ahead` has the bytes of codes and of scales to fetch for each tile while the last kernel drains."""
    row_blocks, channel_blocks = tl.cdiv(p.places, T.rows), tl.cdiv(p.channels, T.channels)
    task = tl.program_id(0)
    part, task = task % p.parts, task // p.parts
    matrix, task = task // (row_blocks * channel_blocks), task % (row_blocks * channel_blocks)
    top, task = task // (_BAND * channel_blocks) * _BAND, task % (_BAND * channel_blocks)
    height = tl.minimum(row_blocks - top, _BAND)
    first, left = (top + task % height) * T.rows, task // height * T.channels
    if len(ahead) > 0:
        early, _ = matrix_of(p.stack, p.matrix_extents, matrix, 0, C)
        threads = tl.arange(0, 32 * T.warps)
        last = tl.minimum(early.last_tile, (left + T.channels) // TILE - 1)
        _fetch(early.codes, early.codes_stride, left // TILE + threads, last, ahead[0])
        _fetch(early.scales, early.scales_stride, left // TILE + threads, last, ahead[1])
    wait_for_turn(OVERLAPS)
    offset = 0
    if p.routes is not None:
        leader = tl.load(p.routes + first)
        if leader < 0:
            return
        offset = locate(leader, p.row_extents, p.stack.index.rows)
    weight, valid = matrix_of(p.stack, p.matrix_extents, matrix, offset, C)
    _tile(p, weight, valid, matrix, first, left, part, T, C, MULTIPLY, ACTIVATION)


@triton.jit
def _outside_float16(weight: Weight, left: tensor, T: Tile, C: Coding) -> tensor:
    channels = left + tl.arange(0, T.channels)[:, None]
    largest = tl.zeros((T.channels, _CHECKED), tl.float32)
    for first in range(0, weight.groups, _CHECKED):
        groups = first + tl.arange(0, _CHECKED)[None, :]
        scales, offsets = factors(weight, channels, groups, groups, C)
        largest = tl.maximum(largest, tl.abs(scales) * C.peak + tl.abs(offsets))
    by_channel = tl.max(largest, 1)
    outside = by_channel > _LARGEST_HALF
    if C.scales.kind == "exponent":  # Other scales are whole multiples of float16's smallest step.
        outside |= by_channel < _LEAST_SCALE * C.peak
    return tl.max(outside) != 0


@triton.jit
def mend(p: Product, T: Tile, C: Coding, MULTIPLY: constexpr, ACTIVATION: constexpr, OVERLAPS: constexpr) -> None:
    """After a product in float16: compute again any channels whose weights are outside its range.

    It looks at the scales while that product runs, which has waited for whatever wrote them.
    """
    channel_blocks = tl.cdiv(p.channels, T.channels)
    matrix, left = tl.program_id(0) // channel_blocks, tl.program_id(0) % channel_blocks * T.channels
    weight, valid = matrix_of(p.stack, p.matrix_extents, matrix, 0, C)
    outside = _outside_float16(weight, left, T, C)
    wait_for_turn(OVERLAPS)
    if outside:
        for block in range(tl.cdiv(p.places, T.rows)):
            _tile(p, weight, valid, matrix, block * T.rows, left, left * 0, T, C, MULTIPLY, ACTIVATION)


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
