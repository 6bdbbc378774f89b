"""Dense rows from a quantized matrix: all of them, a tile at a time, or those that an index picks."""

from math import prod
from typing import NamedTuple

from arrayops.extend import CHUNK, TILE_ROWS, Decode, Kernel, tiled
from arrayops_kernels.axes import axes_of
from arrayops_kernels.cpu.arithmetic import VALUES
from arrayops_kernels.cpu.axes import axes_table, locate
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.elements import Run, read_index
from arrayops_kernels.cpu.grid import Grid, grid_program, items, threads_for
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.program import Program, Tables, word
from arrayops_kernels.cpu.staging import (
    F32,
    Value,
    Variable,
    Word,
    call,
    ceil_div,
    load,
    loop,
    minimum,
    select,
    vector,
    when,
    write,
)
from arrayops_kernels.cpu.weights import PanelShape, Strip, decode_panel, span_sizes
from arrayops_kernels.tables import refuse_table

_PANEL_COLUMNS = 256  # Of one tile in float32, these fill half of a first-level cache.


class _Plan(NamedTuple):
    axes: Word
    n: Word
    k: Word
    tiles: Word
    read_index: Word
    decode: Word
    span: Word
    codes_stride: Word
    scales_stride: Word
    codes_size: Word
    scales_size: Word
    out_row_stride: Word
    out_stride: Word


def _task(dtype: str, job: Value, task: Value, panel: Value) -> None:
    """An item is a tile, or else an entry of the index."""
    grid = Grid(job, _Plan)
    plan, lanes = grid.plan, target().lanes
    codes, scales, index, out = (word(grid.buffers, i) for i in range(4))
    for item in items(grid, task):
        to_codes, to_scales, to_index, to_out = locate(plan.axes, item, 4)
        first = Variable(item % plan.tiles * TILE_ROWS)
        with when(plan.read_index != 0):
            first.value = call(plan.read_index, index + to_index, plan.n)
        valid = first.value < plan.n
        with when(~valid):
            grid.fail()
        row = select(valid, first.value, 0)
        count, tile = select(plan.read_index != 0, 1, minimum(plan.n - row, TILE_ROWS)), row // TILE_ROWS
        for left in loop(0, plan.k, _PANEL_COLUMNS):
            columns, span = minimum(plan.k - left, _PANEL_COLUMNS), left // plan.span
            spans = ceil_div(columns, plan.span)
            strip = Strip(
                codes=codes + to_codes + tile * plan.codes_stride + span * plan.codes_size,
                scales=scales + to_scales + tile * plan.scales_stride + span * plan.scales_size,
                codes_stride=0,
                scales_stride=0,
                width=TILE_ROWS,
                channel=0,
                channels=TILE_ROWS,
                columns=columns,
                chunks=spans * plan.span // CHUNK,
                chunk_size=0,
                codes_ahead=0,
                scales_ahead=spans * plan.scales_size,
                panel=panel,
            )
            call(plan.decode, write(strip))
            for i in loop(0, count):
                address = out + to_out + i * plan.out_row_stride + left * plan.out_stride
                for column in loop(0, columns, lanes):
                    source = panel + 4 * (column * TILE_ROWS + row % TILE_ROWS + i)
                    values = vector([load(F32, source, 4 * TILE_ROWS * lane) for lane in range(lanes)])
                    Run(dtype, address, plan.out_stride, columns).store(
                        column, select(valid, values, float("nan"))
                    )


def _build(problem: Decode) -> Program:
    (codes, scales), out, rows, scheme = problem.weight, problem.out, problem.rows, problem.layout.scheme
    batch, tables, tiles, k = codes.shape[:-3], Tables(), codes.shape[-3], out.shape[-1]
    inner = rows.shape if rows else (tiles,)
    axes = axes_of(
        (*batch, *inner),
        *((*buffer.strides[:-3], *[0] * len(inner)) for buffer in problem.weight),
        (*[0] * len(batch), *(rows.strides if rows else (0,))),
        out.strides[:-1] if rows else (*out.strides[:-2], TILE_ROWS * out.strides[-2]),
    )
    plan = _Plan(
        axes_table(tables, axes),
        problem.n,
        k,
        tiles,
        compiled(read_index, rows.dtype) if rows else 0,
        compiled(decode_panel, scheme, PanelShape(VALUES, TILE_ROWS // target().lanes)),
        scheme.span,
        codes.strides[-3],
        scales.strides[-3],
        *span_sizes(scheme),
        0 if rows else out.strides[-2],
        out.strides[-1],
    )
    count, workspace = prod(batch) * prod(inner), 4 * TILE_ROWS * _PANEL_COLUMNS
    threads = threads_for(4 * count * TILE_ROWS * k)
    return grid_program(tables, compiled(_task, out.dtype), plan, count, *threads, workspace)


def _refusal(problem: Decode) -> str | None:
    scheme = problem.layout.scheme
    return (
        refuse_table(problem.layout)
        if problem.layout is tiled(scheme) and not scheme.floats
        else "it reads codes in the tiled layout"
    )


KERNEL = Kernel("cpu-decode", Decode, _refusal, _build)
