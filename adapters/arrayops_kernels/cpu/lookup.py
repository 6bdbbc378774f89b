"""Bytes through a table of 256 entries. Scalar loads do this as fast as a vector gather, on any CPU."""

from math import prod
from typing import NamedTuple

from arrayops.extend import Kernel, Lookup, itemsize
from arrayops_kernels.axes import merged_axes, take_lane_axis
from arrayops_kernels.cpu.axes import axes_table, locate
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.grid import Grid, grid_program, items, threads_for
from arrayops_kernels.cpu.program import Program, Tables, word
from arrayops_kernels.cpu.staging import I64, U8, Type, Value, Word, ceil_div, load, loop, minimum, store

_PIECE = 1 << 12  # Codes: enough that finding a piece costs nothing.
_UNROLL = 8
_COST = 8  # Of a code, in vector operations.


class _Plan(NamedTuple):
    axes: Word
    columns: Word
    pieces: Word
    table_stride: Word
    codes_stride: Word
    out_stride: Word


def _task(size: int, contiguous: bool, job: Value, index: Value, workspace: Value) -> None:
    grid = Grid(job, _Plan)
    plan, (table, codes, out) = grid.plan, (word(grid.buffers, i) for i in range(3))
    strides = (size, 1, size) if contiguous else (plan.table_stride, plan.codes_stride, plan.out_stride)
    for item in items(grid, index):
        to_codes, to_out = locate(plan.axes, item // plan.pieces, 2)
        left = item % plan.pieces * _PIECE
        right = minimum(left + _PIECE, plan.columns)
        for start, stop, step in ((left, right & -_UNROLL, _UNROLL), (right & -_UNROLL, right, 1)):
            for column in loop(start, stop, step):
                source, target = codes + to_codes + column * strides[1], out + to_out + column * strides[2]
                for i in range(step):
                    code = load(U8, source, i * strides[1]).astype(I64)
                    store(load(Type("u", 8 * size), table, code * strides[0]), target, i * strides[2])


def _build(problem: Lookup) -> Program:
    codes, (out,), tables = problem.codes, problem.outputs, Tables()
    axes, size = (
        merged_axes(codes.shape, (codes.strides, out.strides), range(len(codes.shape))),
        itemsize(out.dtype),
    )
    lane, _ = take_lane_axis(axes, [], 2)
    strides, pieces = (*problem.table.strides, *lane.strides), ceil_div(lane.extent, _PIECE)
    plan = _Plan(axes_table(tables, axes), lane.extent, pieces, *strides)
    code, count = (
        compiled(_task, size, strides == (size, 1, size)),
        pieces * prod(axis.extent for axis in axes),
    )
    return grid_program(tables, code, plan, count, *threads_for(_COST * prod(codes.shape)))


KERNEL = Kernel("cpu-lookup", Lookup, lambda _: None, _build)
