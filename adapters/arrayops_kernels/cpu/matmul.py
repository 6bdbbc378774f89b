"""Programs for quantized products."""

from functools import partial
from math import prod

from arrayops.extend import CHUNK, Kernel, QuantizedMatmul, tiled
from arrayops_kernels.cpu import matmul_frame as frame
from arrayops_kernels.cpu.activations import prepare
from arrayops_kernels.cpu.blocking import TASK_WORK, choose_blocking
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.elements import axes_table, read_index, read_real
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.pool import team
from arrayops_kernels.cpu.program import Program, Scratch, Tables
from arrayops_kernels.cpu.staging import ceil_div
from arrayops_kernels.cpu.tiles import from_codes, from_panel
from arrayops_kernels.cpu.weights import decode_panel, span_sizes

_PREPARED = 8 << 20  # Bytes of activations that are prepared at a time, which bounds the scratch.
_PREPARE_TASK = 4096  # Activations that take a microsecond or two to prepare.
_AHEAD = 2048  # Bytes that memory delivers to one core while one request is under way.


def _row_axes(problem: QuantizedMatmul, tables: Tables) -> tuple[int, int, int, int]:
    """The table that locates rows, and the number of matrices, routes and rows that it runs over.

    An axis counts towards the matrices if the weight changes along it, towards the routes if only the
    index does, and otherwise towards the rows, which then share a matrix.
    """
    shape, bias, index = problem.x.shape[:-1], problem.bias, problem.index
    still = (0,) * len(shape)
    by_index = (*index.strides, 0) if index else still
    by_codes, by_scales = ((*buffer.strides[1:-3], 0) for buffer in problem.weight)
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
    table = axes_table(tables, *(tuple(numbers[axis] for axis in order) for numbers in (shape, *strides)))
    matrices, routes, rows = (prod(shape[axis] for axis in order if kinds[axis] == kind) for kind in range(3))
    return table, matrices, routes, rows


def _build(int8: bool, problem: QuantizedMatmul) -> Program:
    x, out, bias, index, (codes, scales) = problem.x, problem.out, problem.bias, problem.index, problem.weight
    scheme, tables, scratch = problem.layout.scheme, Tables(), Scratch()
    n, spans, stack = out.shape[-1], codes.shape[-2], codes.shape[0]
    axes, matrices, routes, rows = _row_axes(problem, tables)
    blocking = choose_blocking(scheme, int8, rows * ceil_div(routes, stack), n, spans)
    arithmetic, height, panel = blocking.arithmetic, blocking.height, blocking.panel
    span_chunks, width = scheme.span // CHUNK, blocking.vectors * target().lanes
    row_size = ceil_div(spans, blocking.slab_spans) * blocking.slab_spans * span_chunks * arithmetic.record
    pass_rows = height * max(1, min(_PREPARED // (row_size * height), ceil_div(rows * routes, height)))
    if pass_rows > blocking.block_rows and pass_rows < rows * routes:
        pass_rows -= pass_rows % blocking.block_rows
    tile = (from_panel, panel) if panel else (from_codes, scheme, arithmetic, blocking.vectors)
    heights = {height, *(rows * count % height for count in range(1, min(routes, height) + 1))}
    scratch.reserve(4 * width * blocking.block_strips * min(blocking.block_rows, pass_rows))
    plan = frame.Plan(
        team=team(tables, blocking.threads),
        axes=axes,
        matrices=matrices,
        routes=routes,
        rows=rows,
        stack=stack,
        prepare_task=compiled(frame.prepare_task),
        multiply_task=compiled(frame.multiply_task),
        read_index=compiled(read_index, index.dtype) if index else 0,
        read_scale=compiled(read_real, problem.scale.dtype) if problem.scale else 0,
        prepare=compiled(prepare, x.dtype, arithmetic),
        decode=compiled(decode_panel, scheme, panel) if panel else 0,
        tiles=tables.add([compiled(*tile, h) if h and h in heights else 0 for h in range(height + 1)]),
        finish=compiled(frame.finish, out.dtype, bias.dtype if bias else None),
        n=n,
        k=x.shape[-1],
        spans=spans,
        span_chunks=span_chunks,
        x_stride=x.strides[-1],
        out_stride=out.strides[-1],
        bias_stride=bias.strides[-1] if bias else 0,
        codes_strides=tables.add([codes.strides[0], codes.strides[-3], codes.shape[-1]]),
        scales_strides=tables.add([scales.strides[0], scales.strides[-3], scales.shape[-1]]),
        record=arithmetic.record,
        height=height,
        width=width,
        slab_spans=blocking.slab_spans,
        ahead_spans=ceil_div(_AHEAD, span_sizes(scheme)[0]) if blocking.slab_spans == spans else 0,
        block_rows=blocking.block_rows,
        block_strips=blocking.block_strips,
        prepare_rows=height * ceil_div(_PREPARE_TASK, height * x.shape[-1]),
        pass_rows=pass_rows,
        panel=scratch.reserve(panel.chunk_size * blocking.slab_spans * span_chunks if panel else 0),
        order=scratch.reserve(8 * routes),
        ends=scratch.reserve(8 * (stack + 1)),
        headers=scratch.reserve(8 * len(frame.Header._fields) * pass_rows),
        prepared=scratch.reserve(row_size * pass_rows),
    )
    brief = matrices * routes * rows * n * x.shape[-1] < TASK_WORK
    return Program(compiled(frame.entry), tables.add(plan), scratch.size, brief, tables)


def _refusal(int8: bool, problem: QuantizedMatmul) -> str | None:
    if problem.layout is not tiled(problem.layout.scheme):
        return f"it reads the tiled layout, not {problem.layout.name}"
    if "float64" in (problem.x.dtype, problem.out.dtype):
        return "it accumulates in float32"
    if int8 and problem.precision != "int8":
        return "it needs precision='int8'"
    return None


KERNELS = [
    Kernel(name, QuantizedMatmul, partial(_refusal, int8), partial(_build, int8))
    for name, int8 in (("cpu-quantized-int8", True), ("cpu-quantized-float32", False))
]
