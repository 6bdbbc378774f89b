"""Programs for formulas: which axis the lanes take, and how the elements are cut into pieces."""

from dataclasses import replace
from math import isqrt, prod

from arrayops.extend import Fused, Kernel, View, itemsize
from arrayops_kernels.axes import MANY, SHORT_ROW, Axis, merged_axes, take_lane_axis
from arrayops_kernels.cpu.axes import axes_table
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.fused_form import Form, Operand, Plan
from arrayops_kernels.cpu.fused_frame import task
from arrayops_kernels.cpu.fused_short import short_task
from arrayops_kernels.cpu.grid import grid_program, threads_for
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.program import Program, Scratch, Tables
from arrayops_kernels.cpu.staging import CACHE_LINE, ceil_div
from arrayops_kernels.tracing import ELEMENT, Graph

_EDGE = 128  # Columns in the widest unrolled step. Pieces start on multiples of it.
_MOST_COLUMNS = 2048  # Of a piece with statistics for each column: their float64 totals fill half of L1.
_LEAST_COLUMNS = 256  # Shorter runs of a line end before the CPU has begun to fetch ahead.
_MAPPED_COLUMNS = 1 << 14  # Of a piece with no statistics: enough that finding it costs nothing.
_EXACT_ROW, _ROW_STEP = 12, 4  # Short rows have code for each length up to here, and then for each step.
_TOGETHER = 1 << 13  # Bytes of rows that go through each pass together, and stay in L1 with their results.
_UNCACHED = 32 << 20  # Bytes of a result that would leave the last-level cache before anything reads it.
_GATHER_COST = 8  # Of an element that is not next to the last, counted as `Graph.cost` is.
_ROW_COST = 400  # What starting and finishing a line costs, in the same units.
_PASS_COST = 900  # The wait for a row's statistic, in the same units.
_MEETING = 3  # What an exchange of partial results costs, as a multiple of starting a thread.


def _operand(view: View | None, stride: int) -> Operand | None:
    if view is None:
        return None
    return Operand(view.dtype, {0: 0, itemsize(view.dtype): 1}.get(stride), view.number)


def _build(problem: Fused) -> Program:
    views, tables, scratch = (*problem.inputs, *problem.results), Tables(), Scratch()
    shape = problem.results[0].shape
    strides = [view.strides if view else (0,) * len(shape) for view in views]
    kept = merged_axes(shape, strides, [axis for axis in range(len(shape)) if axis not in problem.axes])
    reduced = merged_axes(shape, strides, problem.axes)
    lane, across = take_lane_axis(kept, reduced, len(views))
    arrays = tuple(_operand(view, stride) for view, stride in zip(views, lane.strides, strict=True))
    form = Form(problem.formula, problem.accumulator, problem.dtype, arrays, len(problem.results), across)
    graph, columns = form.graph, lane.extent
    lined = not graph.passes and bool(kept) and columns < _LEAST_COLUMNS and prod(shape) >= MANY
    if lined:  # A piece is then many short runs.
        reduced = [kept.pop()]
    outer, lines = (prod(a.extent for a in axes) for axes in (kept, reduced))
    short = bool(graph.passes) and not across and lines <= SHORT_ROW and outer * columns >= MANY
    cost = (
        graph.cost
        + sum(itemsize(x.dtype) for x in arrays if x and x.step != 0) * (1 + len(graph.passes)) // 4
    )
    cost += _GATHER_COST * sum(x is not None and x.step is None for x in arrays)
    work = outer * lines * (columns * cost + _ROW_COST + across * len(graph.passes) * _PASS_COST)
    threads, brief = threads_for(work)
    if graph.passes and outer < threads:  # The threads may have to meet after each pass.
        threads = max(outer, threads_for(work // (_MEETING * len(graph.passes)))[0])
    block_lines, block_columns = _blocks(graph, across, short, outer, lines, columns, threads)
    line_blocks, column_blocks = ceil_div(lines, block_lines), ceil_div(columns, block_columns)
    split = lined or line_blocks > 1 or (across and column_blocks > 1)
    last, block_rows = kept[-1] if kept else Axis(1, (0,) * len(views)), 1
    if across and not split and kept:
        fitting = _TOGETHER // (lines * columns * itemsize(problem.accumulator))
        block_rows = max(
            1, min(fitting, outer // threads, 4 * target().lanes // itemsize(problem.accumulator))
        )
        kept[-1] = Axis(ceil_div(last.extent, block_rows), tuple(block_rows * step for step in last.strides))
    count = prod(axis.extent for axis in kept) * line_blocks * column_blocks
    reductions, pitch = (
        sum(map(len, graph.passes)),
        2 * CACHE_LINE if across else 8 * block_columns + CACHE_LINE,
    )
    scratch.reserve((len(graph.statistics) + reductions) * pitch)
    plan = Plan(
        axes_table(tables, kept),
        axes_table(tables, reduced),
        tables.add(lane.strides),
        tables.add(reduced[-1].strides if reduced else [0] * len(views)),
        tables.add(last.strides),
        lines,
        columns,
        block_lines,
        block_columns,
        last.extent,
        block_rows,
        line_blocks,
        column_blocks,
        pitch,
        scratch.reserve(count * reductions * pitch if split else 0),
    )
    size = itemsize(problem.results[0].dtype)
    streamed = not graph.passes and lane.strides[-1] == size and prod(shape) * size >= _UNCACHED
    if short:
        code = compiled(
            short_task, form, *((lines, False) if lines <= _EXACT_ROW else (lines + -lines % _ROW_STEP, True))
        )
    else:
        narrow = graph.kept not in (None, graph.results[0]) and columns < target().lanes and lines > 1
        code = compiled(
            task, replace(form, nested=len(reduced) > 1, narrow=narrow, split=split, streamed=streamed)
        )
    return grid_program(
        tables, code, plan, count, threads, brief, scratch.size, len(graph.passes) + 1 if split else 1
    )


def _blocks(
    graph: Graph, across: bool, short: bool, outer: int, lines: int, columns: int, threads: int
) -> tuple[int, int]:
    """The lines and columns of a piece. Rows are split only if there would be too few pieces otherwise."""

    def cut(parts: int) -> int:
        return int(ceil_div(columns, parts * _EDGE) * _EDGE)

    wanted = 1 if threads == 1 else ceil_div(threads if outer % threads == 0 else 4 * threads, outer)
    if not graph.passes and lines > 1:
        return min(ceil_div(lines, wanted), _MAPPED_COLUMNS // columns), cut(1)
    if short or not graph.passes:
        return lines, cut(max(wanted, ceil_div(columns * lines, _MAPPED_COLUMNS)))
    if across:
        return (ceil_div(lines, wanted), cut(1)) if lines >= wanted else (lines, cut(wanted))
    least = _MOST_COLUMNS if graph.results[0].varies == ELEMENT else _LEAST_COLUMNS  # Writers share an edge.
    parts = max(ceil_div(columns, _MOST_COLUMNS), min(threads, wanted, columns // least))
    if wanted > 1 and parts >= threads:
        return lines, cut(parts + -parts % threads)
    # Each piece reads the partial results of all that are above and below it.
    stacked = min(ceil_div(wanted, parts), isqrt(lines))
    return ceil_div(lines, stacked), cut(max(parts, min(ceil_div(wanted, stacked), columns // _EDGE)))


KERNEL = Kernel("cpu-fused", Fused, lambda _: None, _build)
