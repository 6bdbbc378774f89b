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
from arrayops_kernels.cuda.weights import Weight, factors, load_factors

_BAND = constexpr(8)  # Blocks of rows that go through the channels together, so that L2 holds both operands.
_LARGEST_HALF, _SMALLEST_HALF = constexpr(65504.0), constexpr(2.0**-24)
_CHECKED = constexpr(128)  # Groups at a time.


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
    p: Product,
    weight: tl.tuple,
    valid: tensor,
    matrix: tensor,
    first: tensor,
    left: tensor,
    part: tensor,
    T: Tile,
    C: Coding,
    MULTIPLY: constexpr,
    ACTIVATION: constexpr,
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

    numbers, there = numbered(p.routes, first + tl.arange(0, T.rows)[None, :], p.places)
    channels = left + tl.arange(0, T.channels)[:, None]
    if p.scale is not None:
        y *= value_of(p.scale, 0, True).to(y.dtype)
    if p.bias.pointer is not None:
        offsets = _offsets(p, p.bias, matrix, numbers, channels)
        y += value_of(p.bias.pointer, offsets, there & (channels < p.channels)).to(y.dtype)
    if ACTIVATION is not None:
        y = ACTIVATION(y)
    if p.stack.choice.pointer is not None:
        y = tl.where(valid, y, 0 if y.dtype.is_int() else float("nan"))
    offsets = _offsets(p, p.out, matrix, numbers, channels + part * p.channels)
    tl.store(p.out.pointer + offsets, y, there & (channels < p.channels))


@triton.jit
def _weight_of(p: Product, matrix: tensor, first: tensor, C: Coding) -> tl.tuple:
    """`matrix_of` the tile that starts at place `first`, and whether any row lies there."""
    to_index, there = 0, True
    if p.routes is not None:
        leader = tl.load(p.routes + first)
        to_index, there = locate(tl.maximum(leader, 0), p.row_extents, p.stack.choice.rows), leader >= 0
    weight, valid = matrix_of(p.stack, p.matrix_extents, matrix, to_index, C)
    return weight, valid, there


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
    weight, valid, there = _weight_of(p, matrix, first, C)
    if there:
        _tile(p, weight, valid, matrix, first, left, part, T, C, MULTIPLY, ACTIVATION)


@triton.jit
def _outside_float16(weight: Weight, left: tensor, T: Tile, C: Coding) -> tensor:
    channels = left + tl.arange(0, T.channels)[None, :]
    largest, outside = tl.zeros((_CHECKED, T.channels), tl.float32), tl.zeros((_CHECKED, T.channels), tl.int1)
    for first in range(0, weight.groups, _CHECKED * C.sharing):
        groups = first + C.sharing * tl.arange(0, _CHECKED)[:, None]
        scales, offsets = factors(load_factors(weight, channels, groups, groups, False, C), groups, C)
        outside |= tl.abs(scales) * max(C.peak, 1.0 / C.gain) + tl.abs(offsets) > _LARGEST_HALF
        if C.dtype == "exponent8":  # The lowest exponent is a block of zeros'.
            outside |= (scales < _SMALLEST_HALF) & (scales.to(tl.int32, bitcast=True) > 0x00200000)
        elif C.least > 0:
            largest = tl.maximum(largest, tl.abs(scales) * (1.0 / C.gain) + tl.abs(offsets))
    # A few small groups do not count in a channel with larger ones.
    if C.dtype != "exponent8" and C.least > 0:
        peaks = tl.max(largest, 0, keep_dims=True)
        outside |= (peaks > 0) & (peaks < C.least)
    return tl.max(outside) != 0


@triton.jit
def mend(p: Product, height: tensor, T: Tile, C: Coding, ACTIVATION: constexpr, OVERLAPS: constexpr) -> None:
    """After a product in float16: compute exactly any channels whose weights are outside its range.

    A program answers for `height` places. It looks at the scales while the kernel before it runs, which has
    waited for whatever wrote them.
    """
    row_blocks, channel_blocks = tl.cdiv(p.places, height), tl.cdiv(p.channels, T.channels)
    task, left = tl.program_id(0) // channel_blocks, tl.program_id(0) % channel_blocks * T.channels
    matrix, top = task // row_blocks, task % row_blocks * height
    weight, valid, there = _weight_of(p, matrix, top, C)
    outside = there and _outside_float16(weight, left, T, C)
    wait_for_turn(OVERLAPS)
    if outside:
        for first in range(top, top + height, T.rows):
            _tile(p, weight, valid, matrix, first, left, left * 0, T, C, by_groups, ACTIVATION)


@triton.jit
def _wanted(p: Product, first: tensor, count: tensor, BLOCK: constexpr) -> tensor:
    """The matrix that each of some rows meets. Bad indices come after the stack, and no row after them."""
    rows = first + tl.arange(0, BLOCK)
    index = tl.load(p.stack.choice.pointer + locate(rows, p.row_extents, p.stack.choice.rows), rows < count)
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
