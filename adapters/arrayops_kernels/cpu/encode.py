"""Quantize by searching: gather a span of a vector's worth of rows, search it, and scatter its fields."""

from functools import reduce
from math import gcd, prod
from operator import or_
from typing import NamedTuple

from arrayops.extend import Encode, Kernel, Scheme
from arrayops_kernels.axes import axes_of
from arrayops_kernels.cpu.axes import axes_table, locate
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.elements import Run
from arrayops_kernels.cpu.grid import Grid, grid_program, items, threads_for
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.program import Program, Tables, word
from arrayops_kernels.cpu.search import places, search_span, span_of
from arrayops_kernels.cpu.staging import (
    F32,
    I32,
    Value,
    Word,
    call,
    ceil_div,
    load,
    loop,
    minimum,
    read,
    store,
    when,
)

_COST = 256  # Of a weight, in vector operations.


class _Plan(NamedTuple):
    axes: Word
    n: Word
    k: Word
    tiles: Word
    gather: Word
    search: Word
    row_stride: Word
    stride: Word
    weighted: Word
    importance_stride: Word


def _gather(
    dtype: str, plan_address: Value, x: Value, importance: Value, rows: Value, columns: Value, out: Value
) -> None:
    """For each column, a vector of values and one of importances. Rows past the end are 0."""
    plan, real = read(_Plan, plan_address), F32 * target().lanes
    for column in loop(0, columns):
        values = Run(dtype, x + column * plan.stride, plan.row_stride, rows).load(0, real.lanes)
        store(values, out, 2 * column * real.size)
        store(real(1), out, (2 * column + 1) * real.size)
        with when(plan.weighted != 0):
            weight = load(F32, importance, column * plan.importance_stride)
            store(real(weight), out, (2 * column + 1) * real.size)


def _scatter(source: Value, count: int, size: int, out: Value, row_stride: Value, rows: Value) -> None:
    """The low `size` bytes of each lane of `count` vectors, a word of a row at a time where they fill one."""
    words, together = I32 * target().lanes, gcd(count, 4 // size)
    for first in loop(0, count, together):
        parts = (load(words, source, (first + i) * words.size) << 8 * size * i for i in range(together))
        Run(f"uint{8 * size * together}", out + first * size, row_stride, rows).store(0, reduce(or_, parts))


def _task(scheme: Scheme, job: Value, task: Value, workspace: Value) -> None:
    """An item is a vector's worth of rows."""
    grid, words, span = Grid(job, _Plan), I32 * target().lanes, span_of(scheme)
    plan, (firsts, vectors) = grid.plan, places(scheme)
    spans, results = ceil_div(plan.k, span), workspace + 2 * span * words.size
    for item in items(grid, task):
        to_x, to_importance, row = locate(plan.axes, item, 3)
        rows = minimum(plan.n - item % plan.tiles * words.lanes, words.lanes)
        for index in loop(0, spans):
            left = index * span
            columns = minimum(plan.k - left, span)
            x = word(grid.buffers, 0) + to_x + left * plan.stride
            importance = word(grid.buffers, 1) + to_importance + left * plan.importance_stride
            call(plan.gather, grid.launch.plan, x, importance, rows, columns, workspace)
            with when(columns < span):
                for at in loop(0, vectors * words.size, words.size):
                    store(words(0), results, at)
            call(plan.search, workspace, columns, plan.weighted, results)
            for i, field in enumerate(scheme.fields.values()):
                count, size = span // field.columns, ceil_div(field.bits, 8)
                out = word(grid.buffers, 2 + i) + (row * spans + index) * (count * size)
                _scatter(
                    results + firsts[field.name] * words.size, count, size, out, spans * (count * size), rows
                )


def _build(problem: Encode) -> Program:
    x, scheme, tables, lanes = problem.x, problem.scheme, Tables(), target().lanes
    *batch, n, k = x.shape
    tiles = ceil_div(n, lanes)
    *to_matrix, to_column = problem.importance.strides if problem.importance else (0,) * (len(batch) + 1)
    axes = axes_of(
        (*batch, tiles),
        (*x.strides[:-2], lanes * x.strides[-2]),
        (*to_matrix, 0),
        (*(n * prod(batch[i + 1 :]) for i in range(len(batch))), lanes),
    )
    gather, search = compiled(_gather, x.dtype), compiled(search_span, scheme)
    plan = _Plan(
        axes_table(tables, axes),
        n,
        k,
        tiles,
        gather,
        search,
        x.strides[-2],
        x.strides[-1],
        bool(problem.importance),
        to_column,
    )
    workspace = 4 * lanes * (2 * span_of(scheme) + places(scheme)[1])
    threads = threads_for(_COST * prod(x.shape))
    return grid_program(tables, compiled(_task, scheme), plan, prod(batch) * tiles, *threads, workspace)


KERNEL = Kernel("cpu-encode", Encode, lambda _: None, _build)
