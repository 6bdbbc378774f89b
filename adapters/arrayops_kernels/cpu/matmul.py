"""Programs for matrix products."""

from functools import partial
from math import prod

from arrayops.extend import CHUNK, TILE_ROWS, Kernel, Matmul, View, itemsize, tiled
from arrayops_kernels.axes import axes_of
from arrayops_kernels.cpu import matmul_frame as frame
from arrayops_kernels.cpu.activations import prepare, turn_rows
from arrayops_kernels.cpu.arithmetic import VALUES, takes_int8, whole
from arrayops_kernels.cpu.axes import axes_table
from arrayops_kernels.cpu.blocking import (
    OWN_ROWS,
    Tiling,
    cut,
    shares,
    threads_and_tasks,
    tile_dense,
    tile_flipped,
    tile_packed,
    tile_quantized,
)
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.elements import read_index, read_real
from arrayops_kernels.cpu.grid import grid_program
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.pool import WORKSPACE, team
from arrayops_kernels.cpu.program import Program, Scratch, Tables
from arrayops_kernels.cpu.staging import CACHE_LINE, ceil_div
from arrayops_kernels.tables import refuse_table

_NARROW, _BYTES = ("float16", "bfloat16", "float32"), ("int8", "uint8")
_WRAPPING = (*_BYTES, "int16", "uint16", "int32", "uint32")  # Results that are the low bits of an int32.
_LONGEST_ROW = 1 << 20  # Of a dense product.
_BLAS_FROM = 512  # Rows and columns from which BLAS's packing costs it nothing.
_PREPARED = 8 << 20  # Bytes of activations that are prepared at a time, unless one tile of rows has more.
_TURNED = 1 << 18  # Bytes of a transposed `x` that a task turns at once, and finds again in its cache.
_LEAST_TURNED = 8  # Rows that pay for that.
_PLENTY = 4  # Matrices for each thread, from which their numbers even out.
_SHORT_STACK = 1024  # Matrices that a task can look through for each route.
_PREPARE_TASK = 4096  # Activations that take a microsecond or two to prepare.
_AHEAD = 512  # Bytes for each lane that memory delivers to a core while one request is under way.


def _row_axes(problem: Matmul, tables: Tables) -> tuple[int, int, int, int]:
    """The table that locates rows, and the number of matrices, routes and rows that it runs over.

    An axis counts towards the matrices if the weight changes along it, towards the routes if only the
    index does, and otherwise towards the rows, which then share a matrix.
    """
    shape, bias, index = problem.x.shape[:-1], problem.bias, problem.index
    still = (0,) * len(shape)
    by_index = (*index.strides, 0) if index else still
    by_codes, by_scales = ((*problem.weight[i].strides[1 : len(shape)], 0) for i in (0, -1))
    kinds = [0 if by_codes[axis] else 1 if by_index[axis] else 2 for axis in range(len(shape))]
    order = sorted(range(len(shape)), key=kinds.__getitem__)
    strides = (
        problem.x.strides,
        problem.out.strides,
        bias.strides if bias else still,
        by_index,
        by_codes,
        by_scales,
    )
    table = axes_table(
        tables, axes_of(*(tuple(numbers[axis] for axis in order) for numbers in (shape, *strides)))
    )
    matrices, routes, rows = (prod(shape[axis] for axis in order if kinds[axis] == kind) for kind in range(3))
    return table, matrices, routes, rows


def _tiling(problem: Matmul, int8: bool, rows: int, threads: int, tasks: int) -> Tiling:
    weight, n, k = problem.weight[0], problem.out.shape[-1], problem.x.shape[-1]
    if problem.layout is None:
        arithmetic = whole(problem.x.dtype, weight.dtype) if problem.out.dtype in _WRAPPING else VALUES
        return tile_dense(weight, arithmetic, rows, ceil_div(k, CHUNK), threads, tasks)
    scheme = problem.layout.scheme
    if problem.flipped:
        return tile_flipped(scheme, ceil_div(k, CHUNK))
    chunks = weight.shape[-2] * scheme.span // CHUNK
    return (
        tile_packed(scheme.floats, rows, n, chunks)
        if scheme.floats
        else tile_quantized(scheme, int8, rows, n, chunks)
    )


def _weight_strides(problem: Matmul, buffer: View) -> tuple[int, int, int, int]:
    """To the next matrix of the stack, tile of channels, span of columns, and stored tile."""
    if problem.layout is None:
        to_tile = TILE_ROWS * buffer.strides[-2]
        return buffer.strides[0], to_tile, CHUNK * buffer.strides[-1], to_tile
    to_tile = buffer.strides[-3]
    if problem.flipped:  # The decoding finds its channels by itself.
        return buffer.strides[0], 0, CHUNK // TILE_ROWS * to_tile, to_tile
    return buffer.strides[0], to_tile, buffer.shape[-1], to_tile


def _ahead(tiling: Tiling, span_size: int, spans: int) -> int:
    """The spans by which fetching leads reading. Several tiles share it, and go no further than a strip."""
    tiles = tiling.width // TILE_ROWS
    ahead: int = ceil_div(_AHEAD * target().lanes, tiles * span_size)
    return ahead if tiles == 1 else min(ahead, spans)


def _transposed(x: View) -> bool:
    return x.strides[-2] == itemsize(x.dtype) != x.strides[-1] and x.shape[-2] >= _LEAST_TURNED


def _build(int8: bool, problem: Matmul) -> Program:
    """Threads share each matrix's product, or else take whole matrices if those are small or many.

    A few tall matrices count as many short ones, so that each thread's rows are neighbours.
    """
    x, out, layout, tables = problem.x, problem.out, problem.layout, Tables()
    axes, matrices, routes, rows = _row_axes(problem, tables)
    stack = problem.weight[0].shape[0]
    bits = layout.scheme.bits if layout else 8 * itemsize(problem.weight[0].dtype)
    together, n, k = rows * ceil_div(routes, stack), out.shape[-1], x.shape[-1]
    each, total = (shares(together, n * count, k, bits, int8) for count in (1, matrices * min(routes, stack)))
    outer, inner = threads_and_tasks(total)[0], threads_and_tasks(each)[0]
    if inner < min(outer, routes) and routes <= stack <= _SHORT_STACK:  # Small, and seldom chosen twice.
        matrices, routes = matrices * routes, 1
    cuts = [1] if matrices > 1 and (inner < min(outer, matrices) or matrices >= _PLENTY * outer) else []
    if matrices > 1 and outer > 1 and routes == 1:
        cuts += [c for c in (outer, 2 * outer, _PLENTY * outer) if rows % c == 0 and rows >= c * OWN_ROWS]
    task, turns = compiled(frame.matrix_task), routes == 1 and rows == x.shape[-2] and _transposed(x)
    for c in cuts:
        plan, scratch = _plan(int8, problem, tables, (axes, routes, rows // c), together // c, 0, turns)
        if scratch <= WORKSPACE:
            return grid_program(tables, task, plan, matrices * c, outer, total == 0, scratch)
    plan, scratch = _plan(int8, problem, tables, (axes, routes, rows), together, each, turns)
    return grid_program(tables, task, plan, matrices, 1, total == 0, scratch)


def _plan(
    int8: bool,
    problem: Matmul,
    tables: Tables,
    row_axes: tuple[int, int, int],
    together: int,
    shares: int,
    turns: bool,
) -> tuple[frame.Plan, int]:
    """The plan and its scratch, given how many rows are expected to meet one matrix together."""
    x, out, bias, index, scratch = problem.x, problem.out, problem.bias, problem.index, Scratch()
    (axes, routes, rows), (threads, tasks) = row_axes, threads_and_tasks(shares)
    n, k, stack = out.shape[-1], x.shape[-1], problem.weight[0].shape[0]
    streams = problem.layout is not None and not problem.flipped
    span = problem.layout.scheme.span if problem.layout and streams else CHUNK
    tiling = _tiling(problem, int8, together, threads, tasks)
    height, arithmetic, chunks = tiling.height, tiling.arithmetic, ceil_div(k, span) * span // CHUNK
    row_size = ceil_div(chunks, tiling.slab_chunks) * tiling.slab_chunks * arithmetic.record
    room = _PREPARED // height  # For each row of a tile.
    blocks = cut(tiling, min(together, height * max(1, room // row_size)), n, chunks, threads, tasks)
    held = row_size + (4 * n * blocks.parts if blocks.parts > 1 else 0)
    pass_rows = height * max(1, min(room // held, ceil_div(rows * routes, height)))
    turned_pitch = 4 * chunks * CHUNK + CACHE_LINE  # Rows do not then meet in one set of the cache.
    turned = min(CACHE_LINE // itemsize(x.dtype), _TURNED // turned_pitch) & -4
    turned = turned if turns and not arithmetic.whole else 0
    prepare_rows = ceil_div(_PREPARE_TASK, k)
    if pass_rows >= height * threads:  # Whole tiles, whose records are neighbours.
        prepare_rows += -prepare_rows % height
    if blocks.rows < pass_rows < rows * routes:
        pass_rows -= pass_rows % blocks.rows
    heights = {height, *(rows * count % height for count in range(1, min(routes, height) + 1))}
    codes_strides, scales_strides = (_weight_strides(problem, problem.weight[i]) for i in (0, -1))
    scratch.reserve(4 * tiling.width * blocks.strips * min(blocks.rows, pass_rows))
    most_blocks = ceil_div(pass_rows, blocks.rows) * ceil_div(n, tiling.width * blocks.strips)
    partials = most_blocks * blocks.parts * scratch.size if blocks.parts > 1 else 0
    panel = scratch.reserve(max(tiling.panel_size, turned * turned_pitch - scratch.size))
    assert scratch.size <= WORKSPACE
    source = ("float32", True) if turned else (x.dtype, x.strides[-1] == itemsize(x.dtype))
    plan = frame.Plan(
        team=team(tables, threads),
        axes=axes,
        routes=routes,
        rows=rows,
        stack=stack,
        prepare_task=compiled(frame.prepare_task),
        multiply_task=compiled(frame.multiply_task),
        gather_task=compiled(frame.gather_task) if partials else 0,
        read_index=compiled(read_index, index.dtype) if index else 0,
        read_scale=compiled(read_real, problem.scale.dtype) if problem.scale else 0,
        turn=compiled(turn_rows, x.dtype) if turned else 0,
        prepare=compiled(prepare, *source, arithmetic),
        decode=compiled(*tiling.decode) if tiling.decode else 0,
        tiles=tables.add([compiled(*tiling.tile, h) if h and h in heights else 0 for h in range(height + 1)]),
        finish=compiled(frame.finish, out.dtype, bias.dtype if bias else None, problem.activation),
        weight_buffers=len(problem.weight),
        n=n,
        k=k,
        spans=ceil_div(k, span),
        span_chunks=span // CHUNK,
        x_stride=x.strides[-1],
        out_stride=out.strides[-1],
        bias_stride=bias.strides[-1] if bias else 0,
        codes_strides=tables.add(codes_strides),
        scales_strides=tables.add(scales_strides),
        record=arithmetic.record,
        height=height,
        width=tiling.width,
        slab_spans=tiling.slab_chunks * CHUNK // span,
        ahead_spans=_ahead(tiling, codes_strides[2], ceil_div(k, span))
        if streams and tiling.slab_chunks == chunks
        else 0,
        parts=blocks.parts,
        block_rows=blocks.rows,
        block_strips=blocks.strips,
        prepare_rows=turned or prepare_rows,
        turned_pitch=turned_pitch,
        pass_rows=pass_rows,
        panel=panel,
        order=scratch.reserve(8 * routes),
        ends=scratch.reserve(8 * (stack + 1)),
        headers=scratch.reserve(8 * len(frame.Header._fields) * pass_rows),
        prepared=scratch.reserve(row_size * pass_rows),
        partials=scratch.reserve(partials),
    )
    return plan, scratch.size


def _refuse_tiled(int8: bool, problem: Matmul) -> str | None:
    layout = problem.layout
    if layout is None or layout is not tiled(layout.scheme):
        return "it reads a weight in the tiled layout"
    if "float64" in (problem.x.dtype, problem.out.dtype, layout.scheme.floats):
        return "it accumulates in float32"
    if int8 and (problem.precision != "int8" or problem.flipped or not takes_int8(layout.scheme)):
        return "it needs precision='int8', and integer levels in groups of 16 or more along the inner axis"
    if problem.flipped and layout.scheme.floats:
        return "it reads packed floats only as they were packed"
    return refuse_table(layout)


def _refuse_dense(problem: Matmul) -> str | None:
    if problem.layout:
        return "it reads a dense weight"
    x, (weight,), out = problem.x, problem.weight, problem.out
    operands, plain = {x.dtype, weight.dtype}, not (problem.scale or problem.bias or problem.activation)
    real = out.dtype in _NARROW and operands <= {*_NARROW, *_BYTES}
    if not (real or (out.dtype in _WRAPPING and operands <= {*_BYTES} and plain)):
        return "it accumulates in float32, or multiplies bytes in int32 with no scale or bias"
    if x.shape[-1] > _LONGEST_ROW:
        return "a row would not fit in its scratch"
    if plain and not problem.index and operands == {out.dtype} == {"float32"} and _suits_blas(problem):
        return "the framework's own float32 product is as fast"
    return None


def _suits_blas(problem: Matmul) -> bool:
    (m, k), n = problem.x.shape[-2:], problem.out.shape[-1]
    return min(m, n) >= _BLAS_FROM and m * n * k >= _BLAS_FROM**3


KERNELS = [
    Kernel("cpu-matmul-int8", Matmul, partial(_refuse_tiled, True), partial(_build, True)),
    Kernel("cpu-matmul-tiled", Matmul, partial(_refuse_tiled, False), partial(_build, False)),
    Kernel("cpu-matmul-dense", Matmul, _refuse_dense, partial(_build, False)),
]
