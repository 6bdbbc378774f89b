"""Dense rows from a quantized matrix."""

from math import prod
from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from arrayops.extend import Decode, Layout, View
from arrayops_kernels.axes import merged_axes
from arrayops_kernels.cuda.coding import Coding, coding_of
from arrayops_kernels.cuda.common import chosen, locate, wait_for_turn
from arrayops_kernels.cuda.program import VECTOR, Fixed, Program, ceil_div, extents, size, stride, strides
from arrayops_kernels.cuda.stacks import Operand, Stack, first_matrix, matrix_of, typed
from arrayops_kernels.cuda.tiles import Tile, plain_values
from arrayops_kernels.cuda.weights import values
from arrayops_kernels.tables import refuse_table

_WHOLE = Tile(rows=None, channels=32, depth=256, warps=4)  # Two tiles of rows, and four lines of each.
_SOME = Tile(rows=None, channels=4, depth=512, warps=2)  # Chosen rows share no loads.


@triton.jit
def _decode(
    stack: Stack,
    rows: Operand,
    out: Operand,
    matrix_extents: tl.tuple,
    row_extents: tl.tuple,
    count: tensor,
    stored: tensor,
    columns: tensor,
    T: Tile,
    C: Coding,
    OVERLAPS: constexpr,
) -> None:
    """`count` rows of each matrix: the first, or those that `rows` picks from the `stored` ones."""
    task, across, down = tl.program_id(0), tl.cdiv(columns, T.depth), tl.cdiv(count, T.channels)
    matrix, left = task // across // down, task % across * T.depth
    places = task // across % down * T.channels + tl.arange(0, T.channels)
    wait_for_turn(OVERLAPS)
    weight, valid = matrix_of(stack, matrix_extents, matrix, 0, C)
    numbers = places
    if rows.pointer is not None:
        numbers, valid = chosen(
            tl.load(rows.pointer + locate(places, row_extents, rows.rows), places < count), stored
        )
        valid = valid[:, None]
    if C.bits == 0:
        found = plain_values(weight, numbers, left, columns, T)
    else:
        found = values(weight, numbers, task % across * (T.depth // C.group), T.depth, tl.float32, C)
    if rows.pointer is not None or stack.choice.pointer is not None:
        found = tl.where(valid, found, tl.full((), float("nan"), found.dtype))
    k = left + tl.arange(0, T.depth)[None, :]
    offsets = locate(matrix, matrix_extents, out.matrices) + locate(places[:, None], row_extents, out.rows)
    tl.store(
        out.pointer + offsets + k.to(tl.int64) * out.step, found, (places[:, None] < count) & (k < columns)
    )


def refuse_layout(layout: Layout | None) -> str | None:
    return "it holds float64" if layout and layout.scheme.floats == "float64" else refuse_table(layout)


def add_decoding(
    program: Program, layout: Layout, stack: Stack, out: Operand, shape: tuple[int, int, int], **others: Any
) -> None:
    """`shape` is the number of matrices, and of rows and columns in each."""
    matrices, rows, columns = shape
    arguments: dict[str, Any] = {
        "rows": Operand(),
        "matrix_extents": (),
        "row_extents": (),
        "stored": None,
    } | others
    tile = _WHOLE if others.get("stored") is None else _SOME
    program.launch(
        _decode,
        matrices * ceil_div(rows, tile.channels) * ceil_div(columns, tile.depth),
        warps=tile.warps,
        stack=stack,
        out=out,
        count=size(rows, VECTOR // 2),
        columns=size(columns, VECTOR // 2),
        T=tile,
        C=coding_of(layout),
        **arguments,
    )


def build(problem: Decode, program: Program) -> None:
    layout, out, rank = problem.layout, problem.out, len(problem.weight[0].shape) - 3
    buffers = typed(layout, [program.pointer(i) for i in range(len(problem.weight))])
    batch = merged_axes(out.shape, [view.strides for view in (out, *problem.weight)], range(rank))
    chosen = problem.rows or View(out.shape[rank:-1], "int32", (0,))
    inner = merged_axes(chosen.shape, [out.strides[rank:], chosen.strides], range(len(chosen.shape)))
    steps = tuple((Fixed(0), strides(batch, 1 + i, buffer.dtype)) for i, buffer in enumerate(buffers))
    stack = Stack(first_matrix(layout, buffers, problem.weight, problem.n, False), steps, Operand(), None)
    along = stride(out.strides[-1], out.dtype)
    picks = {}
    if problem.rows:
        picks = {
            "rows": Operand(program.pointer(-2), rows=strides(inner, 1, chosen.dtype)),
            "stored": size(problem.n),
        }
    add_decoding(
        program,
        layout,
        stack,
        Operand(program.pointer(-1), strides(batch, 0, out.dtype), strides(inner, 0, out.dtype), along),
        (prod(out.shape[:rank]), prod(chosen.shape), out.shape[-1]),
        matrix_extents=extents(batch),
        row_extents=extents(inner),
        **picks,
    )
