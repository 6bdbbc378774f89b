"""Products with a dense weight so small that gathering and blocking the rows would cost more than the sums.

Each thread widens the whole weight into a panel once, and then takes the rows as they lie, a tile at a time.
"""

from itertools import product
from math import prod
from typing import NamedTuple

from arrayops.extend import Activation, Kernel, Matmul, View, itemsize
from arrayops_kernels.axes import axes_of
from arrayops_kernels.cpu.arithmetic import SHORT_SUM
from arrayops_kernels.cpu.axes import axes_table, locate
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.elements import Run, read_real
from arrayops_kernels.cpu.grid import Grid, grid_program, items, threads_for
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.maths import VectorMaths
from arrayops_kernels.cpu.program import Program, Scratch, Tables, word
from arrayops_kernels.cpu.shuffles import turned
from arrayops_kernels.cpu.staging import (
    F32,
    U32,
    Value,
    Variable,
    Word,
    call,
    ceil_div,
    fma,
    load,
    loop,
    minimum,
    select,
    store,
    when,
    write,
)

_DTYPES = {"float16", "bfloat16", "float32"}
_MOST_BYTES = 448 << 10  # Of the panel and the totals, which fit a workspace and a second-level cache.
_LEAST_ROWS = 8  # That pay for widening the weight.
_SHALLOW, _NARROW = 48, 40  # The most columns, or else channels, at which the general kernel loses.
_TINY = 1 << 20  # Multiplications in a product that is over before the general kernel's threads have met.
_VERY_SHALLOW = 16  # Columns so few that the general kernel spends its time on each row's start and end.
_OWN_ROWS = 96  # For which a thread can afford a panel of its own.


class _Plan(NamedTuple):
    axes: Word
    m: Word
    n: Word
    k: Word
    block_rows: Word
    blocks: Word
    pack: Word
    finish: Word
    read_scale: Word
    x_down: Word
    x_across: Word
    weight_down: Word
    weight_across: Word
    bias_down: Word
    bias_across: Word
    out_down: Word
    out_across: Word
    totals: Word  # Offsets into the workspace, which starts with a tile's rows of `x`.
    panel: Word


class _Form(NamedTuple):
    """
    Attributes:
        x: Its dtype, unless its rows can be read in place.
        out: Its dtype, if sums can go there straight from the registers.
    """

    vectors: int
    height: int
    x: str | None
    out: str | None


def _tile(n: int) -> tuple[int, int]:
    """Its vectors and rows. Beside its sums it holds a row of weights and an activation."""
    isa = target()
    vectors = min(range(isa.registers // 8, 0, -1), key=lambda v: ceil_div(n, v * isa.lanes) * (4 * v + 1))
    return vectors, min(8, (isa.registers - 1) // vectors - 1)


def _pack(dtype: str, vectors: int, by_channel: bool, address: Value, weight: Value, panel: Value) -> None:
    """The panel is `[strip][column][channel]`. `by_channel` says that each channel's columns are adjacent."""
    plan, lanes = Grid(address, _Plan).plan, target().lanes
    width, turnable = vectors * lanes, plan.k & -4 if by_channel else 0
    for first in loop(0, ceil_div(plan.n, width) * width, lanes):
        strip, channel = (
            panel + 4 * (first // width * width * plan.k + first % width),
            minimum(first, plan.n - 1),
        )
        if by_channel:
            starts = [weight + minimum(first + lane, plan.n - 1) * plan.weight_down for lane in range(lanes)]
            for column in loop(0, turnable, 4):
                quads = [
                    Run(dtype, start, itemsize(dtype), 0).load(column, 4, whole=True) for start in starts
                ]
                for i, values in enumerate(turned(quads)):
                    store(values, strip, 4 * width * (column + i))
        for column in loop(turnable, plan.k):
            run = Run(dtype, weight + column * plan.weight_across, plan.weight_down, plan.n)
            store(run.load(channel, lanes), strip, 4 * width * column)


def _task(form: _Form, job: Value, task: Value, workspace: Value) -> None:
    """An item is a block of one matrix's rows. Totals are `[row][channel]`."""
    grid, lanes, packed = Grid(job, _Plan), target().lanes, Variable(0)
    plan, width = grid.plan, form.vectors * lanes
    totals, panel, pitch = (
        workspace + plan.totals,
        workspace + plan.panel,
        4 * ceil_div(plan.n, width) * width,
    )
    for item in items(grid, task):
        offsets, first = locate(plan.axes, item // plan.blocks, 4), item % plan.blocks * plan.block_rows
        x, weight, bias, out = (
            word(grid.buffers, i) + to for i, to in zip((0, 1, 3, 5), offsets, strict=True)
        )
        with when(weight != packed.value):
            call(plan.pack, job, weight, panel)
            packed.value = weight
        for top in loop(first, minimum(first + plan.block_rows, plan.m), form.height):
            rows = [minimum(top + r, plan.m - 1) for r in range(form.height)]  # The last may repeat.
            for left in loop(0, plan.k, SHORT_SUM):
                columns = minimum(plan.k - left, SHORT_SUM)
                starts = [x + row * plan.x_down + left * plan.x_across for row in rows]
                starts = _widened(form, starts, plan.x_across, columns, workspace)
                for channel in loop(0, plan.n, width):
                    strip = panel + 4 * (channel * plan.k + left * width)
                    for (r, v), y in _sums(form, starts, strip, columns).items():
                        if form.out:
                            results = Run(form.out, out + rows[r] * plan.out_down, itemsize(form.out), plan.n)
                            with when(channel + v * lanes < plan.n):
                                results.store(channel + v * lanes, y)
                        else:
                            place = totals + r * pitch + 4 * (channel + v * lanes)
                            store(y + select(left > 0, load(y.type, place), 0.0), place)
            if not form.out:
                ends = bias + top * plan.bias_down, out + top * plan.out_down
                call(plan.finish, job, totals, pitch, minimum(plan.m - top, form.height), *ends)


def _widened(form: _Form, starts: list[Value], stride: Value, columns: Value, space: Value) -> list[Value]:
    """Where some rows of `x` lie as adjacent float32."""
    if form.x is None:
        return starts
    table, lanes = write(starts), target().lanes
    for row in loop(0, len(starts)):
        for column in loop(0, columns, lanes):
            values = Run(form.x, word(table, row), stride, columns).load(column, lanes)
            store(values, space, 4 * (row * SHORT_SUM + column))
    return [space + 4 * row * SHORT_SUM for row in range(len(starts))]


def _sums(form: _Form, rows: list[Value], strip: Value, columns: Value) -> dict[tuple[int, int], Value]:
    isa, vector = target(), F32 * target().lanes
    sums = {cell: Variable(vector(0)) for cell in product(range(form.height), range(form.vectors))}
    for column in loop(0, columns):
        weights = [
            load(vector, strip, (column * form.vectors + v) * vector.size) for v in range(form.vectors)
        ]
        for (r, v), total in sums.items():
            total.value = isa.hold(fma(weights[v], load(F32, rows[r], 4 * column), total.value))
    return {cell: total.value for cell, total in sums.items()}


def _finish(
    dtype: str,
    bias_dtype: str | None,
    activation: Activation | None,
    job: Value,
    totals: Value,
    pitch: Value,
    rows: Value,
    bias: Value,
    out: Value,
) -> None:
    grid, lanes, scale = Grid(job, _Plan), target().lanes, Variable(F32(1.0))
    plan = grid.plan
    with when(plan.read_scale != 0):
        scale.value = call(plan.read_scale, word(grid.buffers, 2)).astype(U32).view(F32)
    for row in loop(0, rows):
        for channel in loop(0, plan.n, lanes):
            y = load(F32 * lanes, totals + row * pitch, 4 * channel) * scale.value
            if bias_dtype:
                y = y + Run(bias_dtype, bias + row * plan.bias_down, plan.bias_across, plan.n).load(
                    channel, lanes
                )
            y = activation(VectorMaths(dtype), y) if activation else y
            Run(dtype, out + row * plan.out_down, plan.out_across, plan.n).store(channel, y)


def _workspace(n: int, k: int) -> tuple[int, int, int]:
    """Where the totals and the panel are, and the size."""
    (vectors, height), scratch = _tile(n), Scratch()
    padded = n + -n % (vectors * target().lanes)
    scratch.reserve(4 * height * SHORT_SUM)
    return scratch.reserve(4 * height * padded), scratch.reserve(4 * k * padded), scratch.size


def _build(problem: Matmul) -> Program:
    x, (weight,), out, tables = problem.x, problem.weight, problem.out, Tables()
    (*batch, m, k), n = x.shape, out.shape[-1]
    bias = problem.bias or View(out.shape, "", (0,) * len(out.shape))
    (vectors, height), (totals, panel, size) = _tile(n), _workspace(n, k)
    threads, brief = threads_for(prod(batch) * (m + _LEAST_ROWS) * (k + 8) * max(n, target().lanes) // 2)
    parts = max(1, min(ceil_div(threads, prod(batch)), m // _OWN_ROWS))
    block_rows = height * ceil_div(m, parts * height)
    by_channel = weight.strides[-1] == itemsize(weight.dtype) != weight.strides[-2]
    fused = problem.scale or problem.bias or problem.activation
    finished = fused or k > SHORT_SUM or out.strides[-1] != itemsize(out.dtype)
    in_place = x.dtype == "float32" and x.strides[-1] == 4
    form = _Form(vectors, height, None if in_place else x.dtype, None if finished else out.dtype)
    plan = _Plan(
        axes_table(
            tables, axes_of(tuple(batch), *(v.strides[-2 - len(batch) : -2] for v in (x, weight, bias, out)))
        ),
        m,
        n,
        k,
        block_rows,
        ceil_div(m, block_rows),
        compiled(_pack, weight.dtype, vectors, by_channel),
        compiled(_finish, out.dtype, bias.dtype or None, problem.activation) if finished else 0,
        compiled(read_real, problem.scale.dtype) if problem.scale else 0,
        *(step for view in (x, weight, bias, out) for step in view.strides[-2:]),
        totals,
        panel,
    )  # type: ignore[call-arg]
    task = compiled(_task, form)
    return grid_program(tables, task, plan, prod(batch) * plan.blocks, threads, brief, size)


def _refusal(problem: Matmul) -> str | None:
    (m, k), n = problem.x.shape[-2:], problem.out.shape[-1]
    if (
        problem.layout
        or problem.index
        or not {problem.x.dtype, problem.weight[0].dtype, problem.out.dtype} <= _DTYPES
    ):
        return "it multiplies dense floats of up to 32 bits, with no index"
    if (k > _SHALLOW and n > _NARROW and m * k * n > _TINY) or _workspace(n, k)[2] > _MOST_BYTES:
        return "it needs a small and thin weight"
    return None if m >= _least_rows(problem.weight[0]) else "the rows are too few to pay for a panel"


def _least_rows(weight: View) -> int:
    """The general kernel reads in place only along adjacent elements, and well only if they are many."""
    by_column, by_channel = (step == itemsize(weight.dtype) for step in weight.strides[-2:])
    if not by_column and (not by_channel or weight.shape[-1] <= _VERY_SHALLOW):
        return 1
    return _LEAST_ROWS // 2 if weight.shape[-1] <= _VERY_SHALLOW else _LEAST_ROWS - 2 * by_column


KERNEL = Kernel("cpu-matmul-small", Matmul, _refusal, _build)
