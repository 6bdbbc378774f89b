"""An order of K in which each thread decodes whole chunks.

The tensor cores deal pairs of columns to four threads in turn. In the stored order all four would load each
word of codes, and work out each scale. But the order of K within a product is free. So a round of four chunks
comes as the first pair of each, then the second of each, and so on, and `x` is copied into that order.
"""

from math import prod

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from arrayops.extend import CHUNK, View
from arrayops_kernels.axes import merged_axes
from arrayops_kernels.cuda.common import locate, wait_for_turn
from arrayops_kernels.cuda.program import VECTOR, Pointer, Program, ceil_div, extents, size, stride, strides

ROUND = 4 * CHUNK
_ROUND = constexpr(ROUND)
_ROWS, _WARPS = 8, 2  # Of a program that copies a round.


@triton.jit
def dealt(a: tensor) -> tensor:
    """A matrix with its columns in that order."""
    rounds = tl.reshape(a, a.shape[0], a.shape[1] // _ROUND, 4, _ROUND // 8, 2)
    return tl.reshape(tl.permute(rounds, 0, 1, 3, 2, 4), a.shape)


@triton.jit
def whole_rounds(columns: tensor) -> tensor:
    return tl.cdiv(columns, _ROUND) * _ROUND


@triton.jit
def _deal(
    x: tensor,
    out: tensor,
    row_extents: tl.tuple,
    x_rows: tl.tuple,
    out_rows: tl.tuple,
    step: tensor,
    count: tensor,
    depth: tensor,
    ROWS: constexpr,
    OVERLAPS: constexpr,
) -> None:
    across = tl.cdiv(depth, _ROUND)
    rows = (tl.program_id(0) // across).to(count.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    k = tl.program_id(0) % across * _ROUND + tl.arange(0, _ROUND)[None, :]
    wait_for_turn(OVERLAPS)
    found = tl.load(
        x + locate(rows, row_extents, x_rows) + k.to(tl.int64) * step, (rows < count) & (k < depth), 0
    )
    tl.store(out + locate(rows, row_extents, out_rows) + k, dealt(found), rows < count)


def add_dealing(program: Program, source: Pointer, view: View, dtype: str) -> tuple[Pointer, View]:
    """A dealt copy in scratch as `dtype`, with zeros to fill its last round."""
    depth = view.shape[-1]
    shape = tuple(n if step else 1 for n, step in zip(view.shape[:-1], view.strides, strict=False))
    copy = View.contiguous((*shape, depth + -depth % ROUND), dtype)
    target = program.reserve(prod(copy.shape), dtype)
    rows = merged_axes(shape, [view.strides, copy.strides], range(len(shape)))
    program.launch(
        _deal,
        ceil_div(prod(shape), _ROWS) * ceil_div(depth, ROUND),
        _WARPS,
        x=source,
        out=target,
        row_extents=extents(rows),
        x_rows=strides(rows, 0, view.dtype),
        out_rows=strides(rows, 1, dtype),
        step=stride(view.strides[-1], view.dtype, inner=True),
        count=size(prod(shape)),
        depth=size(depth, VECTOR // 2),
        ROWS=_ROWS,
    )
    return target, copy.broadcast_to((*view.shape[:-1], copy.shape[-1]))
