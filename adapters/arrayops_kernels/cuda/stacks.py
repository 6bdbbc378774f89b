"""A stack of weights as a kernel's arguments, and how a program finds its own matrix in one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from arrayops.extend import TILE_ROWS, Layout, View, itemsize
from arrayops_kernels.cuda.coding import Coding, coding_of
from arrayops_kernels.cuda.common import chosen, locate, value_of
from arrayops_kernels.cuda.program import VECTOR, Fixed, Pointer, size, stride
from arrayops_kernels.cuda.tiles import Dense
from arrayops_kernels.cuda.weights import Weight


class Operand(NamedTuple):
    """An array or a number, with its strides over the matrices, over the rows, and along a row."""

    pointer: Any = None
    matrices: Any = ()
    rows: Any = ()
    step: Any = None


class Stack(NamedTuple):
    """
    Attributes:
        first: The `Weight` or `Dense` at the start of the buffers.
        strides: For each buffer, its stride from entry to entry, and then those over the matrices.
        choice: The index, which chooses among the `height` entries.
    """

    first: Any
    strides: Any
    choice: Operand
    height: Any


@triton.jit
def matrix_of(stack: Stack, extents: tl.tuple, matrix: tensor, to_index: tensor, C: Coding) -> tl.tuple:
    """And whether its index, which lies `to_index` elements beyond the matrix's own, was within range."""
    entry, valid = 0, True
    if stack.choice.pointer is not None:
        to_index += locate(matrix, extents, stack.choice.matrices)
        entry, valid = chosen(value_of(stack.choice.pointer, to_index, True), stack.height)
    w = stack.first
    start = w[0] + entry * stack.strides[0][0] + locate(matrix, extents, stack.strides[0][1])
    if C.bits == 0:
        weight = Dense(start, w.channel_stride, w.channel_tile, w.depth_stride, w.depth_tile, w.channels)
    else:
        scales = w.scales + entry * stack.strides[1][0] + locate(matrix, extents, stack.strides[1][1])
        weight = Weight(start, scales, w.codes_stride, w.scales_stride, w.groups, w.last_tile)
    return weight, valid


def typed(layout: Layout | None, pointers: Sequence[Pointer]) -> list[Pointer]:
    """The buffers as arrays of what kernels load from them."""
    if layout is None:
        return list(pointers)
    if layout.scheme.floats:
        return [pointers[0].of(layout.scheme.floats)]
    return [pointers[0].of("int32"), pointers[1].of(f"uint{coding_of(layout).unit}")]


def first_matrix(
    layout: Layout | None, pointers: Sequence[Pointer], views: Sequence[View], channels: int, flipped: bool
) -> Weight | Dense:
    """Of `typed` buffers. `flipped` says that the channels are the stored columns."""
    count = size(channels, VECTOR // 2)
    if layout is None:
        down, across = (stride(step, views[0].dtype) for step in views[0].strides[-2:])
        return Dense(pointers[0], down, 1, across, 1, count)
    steps = [stride(view.strides[-3], p.dtype) for view, p in zip(views, pointers, strict=True)]
    if layout.scheme.floats:
        assert itemsize(layout.scheme.floats) == layout.leaves[0].unit
        rows, columns = (steps[0], TILE_ROWS), (Fixed(TILE_ROWS), 1)
        return Dense(pointers[0], *(columns if flipped else rows), *(rows if flipped else columns), count)
    tiles, spans = views[0].shape[-3:-1]
    return Weight(
        pointers[0], pointers[1], steps[0], steps[1], size(spans * coding_of(layout).groups), size(tiles - 1)
    )
