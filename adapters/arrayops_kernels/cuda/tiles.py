"""The inner loops of a product. Each gives one tile `(channels, rows)`, summed over a run of K.

The weight is the tensor cores' left operand, which they take from registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from arrayops_kernels.cuda.coding import Coding
from arrayops_kernels.cuda.common import locate, thirds
from arrayops_kernels.cuda.dealing import dealt, whole_rounds
from arrayops_kernels.cuda.weights import Weight, values


class Tile(NamedTuple):
    """A program's share of the result, and the columns of K that it takes in one step.

    Attributes:
        ragged: Whether some step goes past the end of K.
        operands: The dtype of the factors that meet.
        tf32: Whether float32 ones may be rounded to that.
        stages: Steps whose loads are in flight at once.
        registers: The most for a thread. Told so, the assembler uses them to start loads early.
        drains: Whether a step must wait until the tensor cores have finished the last. Triton before 3.9 lets
            it overwrite the registers that Hopper's are still reading.
        fetches: Whether to bring one more step of the weight into L2, which takes no registers.
        dealt: Whether `x` is in the order of `dealing.py`.
    """

    rows: Any
    channels: Any
    depth: Any
    warps: Any
    ragged: Any = True
    operands: Any = None
    tf32: Any = False
    stages: Any = 1
    registers: Any = None
    drains: Any = False
    fetches: Any = False
    dealt: Any = False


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
def numbered(routes: tensor, numbers: tensor, stop: tensor) -> tl.tuple:
    """The rows at some places, and which of those there are."""
    if routes is None:
        there = numbers < stop
    else:
        numbers = tl.load(routes + numbers)
        there = numbers >= 0
    return numbers, there


@triton.jit
def _starts(rows: Rows, places: tensor) -> tl.tuple:
    numbers, there = numbered(rows.routes, rows.first + places, rows.stop)
    return rows.x + locate(numbers, rows.extents, rows.strides), there


@triton.jit
def _load(pointers: tensor, there: tensor, k: tensor, stop: tensor, T: Tile) -> tensor:
    return tl.load(pointers, there & (k < stop) if T.ragged else there, 0)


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
def _factor(
    weight: tl.tuple, left: tensor, k: tensor, stop: tensor, T: Tile, C: Coding, FLIPPED: constexpr
) -> tensor:
    channels = left + tl.arange(0, T.channels)
    if C.bits == 0:
        a = plain_values(weight, channels, k, stop, T).to(T.operands)
    elif FLIPPED:  # What pads the stored rows may be another array's, and not finite.
        stored = k + tl.arange(0, T.depth)
        a = values(weight, stored, left // C.group, T.channels, T.operands, C)
        a = tl.trans(tl.where(stored[:, None] < stop, a, 0.0) if T.ragged else a)
    else:  # The order of the channels is free: those that one thread holds are neighbours, and so one load.
        a = values(weight, channels, k // T.depth * (T.depth // C.group), T.depth, T.operands, C)
        a = dealt(a) if T.dealt else a
        a = tl.reshape(
            tl.permute(tl.reshape(a, T.warps, 8, T.channels // (16 * T.warps), 2, T.depth), 2, 0, 3, 1, 4),
            a.shape,
        )
    return a


@triton.jit
def _float32_dot(a: tensor, b: tensor) -> tensor:
    """Of the nine products of their thirds, the three least are about as small as float32's rounding."""
    a0, a1, a2 = thirds(a)
    b0, b1, b2 = thirds(b)
    small = tl.dot(a0, b1, tl.dot(a1, b0, tl.dot(a0, b2, tl.dot(a2, b0, tl.dot(a1, b1)))))
    return tl.dot(a0, b0, tl.where(small == small, small, 0.0))  # An infinity may have met a third that is 0.


@triton.jit
def _by_values(
    rows: Rows,
    weight: tl.tuple,
    left: tensor,
    start: tensor,
    stop: tensor,
    T: Tile,
    C: Coding,
    FLIPPED: constexpr,
) -> tensor:
    x, there = _starts(rows, tl.arange(0, T.rows)[None, :])
    depth, end = tl.arange(0, T.depth)[:, None], whole_rounds(stop) if T.dealt else stop
    x += depth.to(tl.int64) * rows.step
    total = tl.zeros((T.channels, T.rows), tl.int32 if T.operands.is_int() else tl.float32)
    for i in tl.range(start // T.depth, tl.cdiv(stop, T.depth), num_stages=T.stages):
        if T.drains:
            tl.inline_asm_elementwise(
                "wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1
            )
        k = i * T.depth
        b = _load(x + tl.cast(k, tl.int64) * rows.step, there, k + depth, end, T).to(T.operands)
        a = _factor(weight, left, tl.cast(k, stop.dtype), stop, T, C, FLIPPED)
        if T.operands.is_fp32() and not T.tf32:
            total += _float32_dot(a, b)
        else:
            total = tl.dot(a, b, total, input_precision="tf32", out_dtype=total.dtype)
    if C.bits > 0 and not FLIPPED:
        total = tl.reshape(total, T.channels // (16 * T.warps), T.warps, 2, 8, T.rows)
        total = tl.reshape(tl.permute(total, 1, 3, 0, 2, 4), T.channels, T.rows)
    return total


@triton.jit
def by_values(
    rows: Rows, weight: tl.tuple, left: tensor, start: tensor, stop: tensor, T: Tile, C: Coding
) -> tensor:
    """The weight, which may be dense, is brought to `T.operands` a step at a time."""
    return _by_values(rows, weight, left, start, stop, T, C, False)


@triton.jit
def by_columns(
    rows: Rows, weight: Weight, left: tensor, start: tensor, stop: tensor, T: Tile, C: Coding
) -> tensor:
    """`by_values`, where the channels are a quantized weight's stored columns."""
    return _by_values(rows, weight, left, start, stop, T, C, True)


@triton.jit
def by_parts(
    rows: Rows, weight: Dense, left: tensor, start: tensor, stop: tensor, T: Tile, C: Coding
) -> tensor:
    """Adds up a product that was split along K. A row of `x` has its parts one after another."""
    x, there = _starts(rows, tl.arange(0, T.rows)[None, :])
    channels = left + tl.arange(0, T.channels)[:, None]
    inside = there & (channels < weight.channels)
    total = tl.load(x + channels, inside, 0)
    for part in tl.static_range(1, T.depth):
        total += tl.load(x + part * weight.channels + channels, inside & (part < stop), 0)
    return total
