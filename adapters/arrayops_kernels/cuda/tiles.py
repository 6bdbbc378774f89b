"""The inner loops of a product. Each gives one tile `(channels, rows)`, summed over a run of K.

The weight is the tensor cores' left operand, which they take from registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from arrayops_kernels.cuda.coding import Coding
from arrayops_kernels.cuda.common import locate
from arrayops_kernels.cuda.weights import PAIRS, TILE, Weight, factors, levels, unpaired, values

# The neighbouring columns that Triton gives one thread in a product with decoded levels. A wrong guess costs only speed.
_ADJACENT = constexpr(4 if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8) else 2)


class Tile(NamedTuple):
    """A program's share of the result, and the columns of K that it takes in one step.

    Attributes:
        ragged: Whether some step goes past the end of K.
        operands: The dtype of the factors that meet.
        precision: How Triton multiplies them if that is float32.
    """

    rows: Any
    channels: Any
    depth: Any
    warps: Any
    ragged: Any = True
    operands: Any = None
    precision: Any = "ieee"


class Dense(NamedTuple):
    """Plain values. Along either axis they may lie in runs of a `tile`, and its stride is then a run's."""

    pointer: Any
    channel_stride: Any
    channel_tile: Any
    depth_stride: Any
    depth_tile: Any
    channels: Any


class Rows(NamedTuple):
    """The rows of `x` that meet one matrix: those from `first` up to `stop`, or the ones `routes` lists."""

    x: Any
    extents: Any
    strides: Any
    step: Any
    routes: Any
    first: Any
    stop: Any


@triton.jit
def numbered(rows: Rows, places: tensor) -> tl.tuple:
    """The rows at `places` in the tile, and which of those there are."""
    numbers = rows.first + places
    if rows.routes is None:
        there = numbers < rows.stop
    else:
        numbers = tl.load(rows.routes + numbers)
        there = numbers >= 0
    return numbers, there


@triton.jit
def _starts(rows: Rows, places: tensor) -> tl.tuple:
    numbers, there = numbered(rows, places)
    return rows.x + locate(numbers, rows.extents, rows.strides), there


@triton.jit
def _load(pointers: tensor, there: tensor, k: tensor, stop: tensor, T: Tile) -> tensor:
    return tl.load(pointers, there & (k < stop) if T.ragged else there, 0)


@triton.jit
def _upper_half(x: tensor) -> tensor:
    return (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _exact_dot(a: tensor, b: tensor) -> tensor:
    """A float32 is the sum of three bfloat16s."""
    if b.dtype == tl.float32:
        high = _upper_half(b)
        rest = tl.where(b == high, 0.0, b - high)
        middle = _upper_half(rest)
        sums = tl.dot(a, (rest - middle).to(tl.bfloat16))
        sums = tl.dot(a, high.to(tl.bfloat16), tl.dot(a, middle.to(tl.bfloat16), sums))
    else:
        sums = tl.dot(a, b)
    return sums


@triton.jit
def _lanes(COUNT: constexpr, T: Tile) -> tl.tuple:
    """A column with `COUNT` entries for each thread: which it is, the warp, and the lane as `divmod(lane, 4)`."""
    i = tl.arange(0, COUNT * 32 * T.warps)[:, None]
    return i // (32 * T.warps), i // 32 % T.warps, i // 4 % 8, i % 4


@triton.jit
def _channels(left: tensor, block: tensor, eighth: tensor, OWN: constexpr) -> tensor:
    return left + (block * 8 + eighth) * OWN + tl.arange(0, OWN)[None, :]


@triton.jit
def _spread(x: tensor, T: Tile) -> tensor:
    """From the factors of each thread's channels to those of its sums."""
    x = tl.reshape(x, T.channels // 8 // x.shape[1], T.warps, 8, 4, x.shape[1])
    x = tl.reshape(tl.permute(x, 1, 0, 4, 2, 3), T.warps, T.channels, 1, 4, 1)
    return tl.reshape(tl.broadcast_to(x, T.warps, T.channels, T.rows // 8, 4, 2), T.warps, T.channels, T.rows)


@triton.jit
def _by_row(x: tensor, ADJACENT: constexpr, T: Tile, C: Coding) -> tensor:
    """From each thread's activations to the right operand, in an order of K that moves none of them."""
    x = tl.reshape(x, T.rows // 8, C.group // 4 // x.shape[1], T.warps, 8, 4, x.shape[1] // ADJACENT, ADJACENT)
    return tl.reshape(tl.permute(x, 2, 1, 5, 4, 6, 0, 3), T.warps, C.group, T.rows)


@triton.jit
def by_groups(
    rows: Rows, weight: Weight, left: tensor, start: tensor, stop: tensor, T: Tile, C: Coding
) -> tensor:
    """Exact, for few rows: each group's levels meet `x`, and its scale multiplies the float32 sum.

    The warps share out K. A thread loads just what the tensor cores want from it, so nothing passes through
    shared memory: it has a quarter of a group, of `own` neighbouring channels and of one row in eight.
    """
    steps: constexpr = T.depth // C.group // T.warps
    own: constexpr = 4 if T.channels > TILE else 2
    blocks: constexpr = T.channels // (8 * own)
    pairs: constexpr = C.group // 8
    words: constexpr = (pairs * C.planes[0].width + PAIRS - 1) // PAIRS
    source: constexpr = rows.x.dtype.element_ty
    narrow: constexpr = tl.float16 if source.is_fp16() else tl.bfloat16
    loads: constexpr = pairs // 2 if source.is_fp32() else 1  # Of `x`, each of 16 bytes at most.

    entry, code_warp, eighth, quarter = _lanes(blocks * words, T)
    code_channels = _channels(left, entry // words, eighth, own)
    code_pairs = quarter * pairs + entry % words * (pairs // words)
    entry, warp, eighth, quarter = _lanes(blocks, T)
    channels = _channels(left, entry, eighth, own)
    entry, x_warp, eighth, quarter = _lanes(T.rows // 8 * loads, T)
    x, there = _starts(rows, entry // loads * 8 + eighth)
    columns = x_warp * (steps * C.group) + (quarter * loads + entry % loads) * (2 * pairs // loads)
    columns += tl.arange(0, 2 * pairs // loads)[None, :]
    x += columns.to(tl.int64) * rows.step

    total = tl.zeros((T.warps, T.channels, T.rows), tl.float32)
    for i in range(start // T.depth, tl.cdiv(stop, T.depth)):
        top = i * (steps * T.warps)
        for step in tl.static_range(steps):
            groups = top + code_warp * steps + step
            a = levels(weight, code_channels, groups, code_pairs, pairs // words, C.zero, narrow, C)
            a = tl.reshape(unpaired(a, narrow), blocks, words, T.warps, 8, 4, own, 2 * pairs // words // _ADJACENT, _ADJACENT)
            a = tl.reshape(tl.permute(a, 2, 0, 5, 3, 1, 6, 4, 7), T.warps, T.channels, C.group)
            scales, offsets = factors(weight, channels, top + warp * steps, top + warp * steps + step, C)
            k = (top + step) * C.group + columns
            b = _load(x + tl.cast(top + step, tl.int64) * (C.group * rows.step), there, k, stop, T)
            total += _exact_dot(a, _by_row(b, _ADJACENT, T, C)) * _spread(scales, T)
            if C.offsets.bits > 0:
                total -= _exact_dot(tl.full(a.shape, 1.0, narrow), _by_row(b, 2, T, C)) * _spread(offsets, T)
    sums = tl.reshape(tl.sum(total, 0), blocks, own, 8, T.rows)
    return tl.reshape(tl.permute(sums, 0, 2, 1, 3), T.channels, T.rows)


@triton.jit
def _in_runs(positions: tensor, stride: tensor, tile: tensor) -> tensor:
    return (positions // tile).to(tl.int64) * stride + positions % tile


@triton.jit
def plain_values(weight: Dense, channels: tensor, k: tensor, stop: tensor, T: Tile) -> tensor:
    """`(len(channels), T.depth)`, from column `k` on."""
    depth = tl.arange(0, T.depth)[None, :]
    pointers = weight.pointer + _in_runs(channels[:, None], weight.channel_stride, weight.channel_tile)
    pointers += _in_runs(depth, weight.depth_stride, weight.depth_tile)
    pointers += (k // weight.depth_tile).to(tl.int64) * weight.depth_stride
    return _load(pointers, channels[:, None] < weight.channels, k + depth, stop, T)


@triton.jit
def _factor(weight: tl.tuple, left: tensor, k: tensor, stop: tensor, T: Tile, C: Coding, FLIPPED: constexpr) -> tensor:
    channels = left + tl.arange(0, T.channels)
    if C.bits == 0:
        a = plain_values(weight, channels, k, stop, T).to(T.operands)
    elif FLIPPED:  # What pads the stored rows may be another array's, and not finite.
        stored = k + tl.arange(0, T.depth)
        a = values(weight, stored, left // C.group, T.channels, T.operands, C)
        a = tl.trans(tl.where(stored[:, None] < stop, a, 0.0) if T.ragged else a)
    else:
        a = values(weight, channels, k // T.depth * (T.depth // C.group), T.depth, T.operands, C)
    return a


@triton.jit
def _by_values(
    rows: Rows, weight: tl.tuple, left: tensor, start: tensor, stop: tensor, T: Tile, C: Coding, FLIPPED: constexpr
) -> tensor:
    x, there = _starts(rows, tl.arange(0, T.rows)[None, :])
    depth = tl.arange(0, T.depth)[:, None]
    x += depth.to(tl.int64) * rows.step
    total = tl.zeros((T.channels, T.rows), tl.int32 if T.operands.is_int() else tl.float32)
    for i in range(start // T.depth, tl.cdiv(stop, T.depth)):
        k = i * T.depth
        b = _load(x + tl.cast(k, tl.int64) * rows.step, there, k + depth, stop, T).to(T.operands)
        a = _factor(weight, left, tl.cast(k, stop.dtype), stop, T, C, FLIPPED)
        total = tl.dot(a, b, total, input_precision=T.precision, out_dtype=total.dtype)
    return total


@triton.jit
def by_values(rows: Rows, weight: tl.tuple, left: tensor, start: tensor, stop: tensor, T: Tile, C: Coding) -> tensor:
    """The weight, which may be dense, is brought to `T.operands` a step at a time."""
    return _by_values(rows, weight, left, start, stop, T, C, False)


@triton.jit
def by_columns(rows: Rows, weight: Weight, left: tensor, start: tensor, stop: tensor, T: Tile, C: Coding) -> tensor:
    """`by_values`, where the channels are a quantized weight's stored columns."""
    return _by_values(rows, weight, left, start, stop, T, C, True)


@triton.jit
def by_parts(rows: Rows, weight: Dense, left: tensor, start: tensor, stop: tensor, T: Tile, C: Coding) -> tensor:
    """Adds up a product that was split along K. A row of `x` has its parts one after another."""
    x, there = _starts(rows, tl.arange(0, T.rows)[None, :])
    channels = left + tl.arange(0, T.channels)[:, None]
    inside = there & (channels < weight.channels)
    total = tl.load(x + channels, inside, 0)
    for part in tl.static_range(1, T.depth):
        total += tl.load(x + part * weight.channels + channels, inside & (part < stop), 0)
    return total
