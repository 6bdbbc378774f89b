"""Plans for quantized products: which tiles, and how the work is cut to fit caches and threads."""

import os
from dataclasses import dataclass
from functools import partial
from math import prod

from arrayops.extend import CHUNK, Kernel, QuantizedMatmul, Scheme, get_num_threads, tiled
from arrayops_kernels.cpu import matmul_frame as frame
from arrayops_kernels.cpu.activations import prepare
from arrayops_kernels.cpu.arithmetic import VALUES, Arithmetic, exact, rounded
from arrayops_kernels.cpu.compiler import compiled
from arrayops_kernels.cpu.elements import axes_table, read_index, read_real
from arrayops_kernels.cpu.isa import target
from arrayops_kernels.cpu.pool import team
from arrayops_kernels.cpu.program import Program, Scratch, Tables
from arrayops_kernels.cpu.staging import ceil_div
from arrayops_kernels.cpu.tiles import from_codes, from_panel
from arrayops_kernels.cpu.weights import PanelShape, decode_panel, span_sizes

T = dict(PANEL=16 << 10, TOTALS=1 << 17, SLAB=192 << 10, AHEAD=2048, SH=4, PH=0, PASSES=2, TASK=1 << 17, TPT=8, SSLAB=0, V=0)
_PREPARED = 1 << 23  # Bytes of activations that are prepared at a time.


@dataclass(frozen=True)
class _Blocking:
    arithmetic: Arithmetic
    panel: PanelShape | None
    vectors: int
    height: int
    slab_spans: int
    block_rows: int
    block_strips: int
    threads: int


def _block(scheme: Scheme, int8: bool, rows: int, n: int, spans: int) -> _Blocking:
    """For `rows` rows that meet one matrix."""
    isa, span_chunks = target(), scheme.span // CHUNK
    vectors = T["V"] or (2 if isa.lanes == 8 else 4)
    width, tallest = vectors * isa.lanes, (isa.registers - vectors - 2) // vectors
    streamed = min(tallest, T["SH"])
    if rows <= streamed * T["PASSES"]:
        arithmetic, panel = rounded(scheme) if int8 else exact(scheme), None
        height = ceil_div(rows, ceil_div(rows, streamed))
        slab_spans, block_rows = spans, 4 * height
        if rows > height and T["SSLAB"]:
            slab_spans = min(spans, T["SSLAB"] // scheme.span)
    else:
        arithmetic = rounded(scheme) if int8 else VALUES
        panel, height = PanelShape(arithmetic, vectors), T["PH"] or tallest
        height = ceil_div(rows, ceil_div(rows, height))
        slab_spans = max(1, T["PANEL"] // (panel.chunk_size * span_chunks))
        slab_spans = ceil_div(spans, ceil_div(spans, slab_spans))
        block_rows = T["SLAB"] // (slab_spans * span_chunks * arithmetic.record)
        block_rows = height * ceil_div(rows, height * ceil_div(rows, block_rows))
    work = n * spans * scheme.span * (rows + 2) // 3
    threads = max(1, min(get_num_threads(), work // T["TASK"]))
    tasks = 1 if threads == 1 else min(threads * T["TPT"], work // T["TASK"] // threads * threads)
    strips = ceil_div(n, width)
    while strips * ceil_div(rows, block_rows) < tasks and block_rows > 8 * height:
        block_rows = height * ceil_div(block_rows, 2 * height)
    most = max(1, T["TOTALS"] // (4 * width * block_rows))
    block_strips = min(most, ceil_div(strips, ceil_div(tasks, ceil_div(rows, block_rows))))
    return _Blocking(arithmetic, panel, vectors, height, slab_spans, block_rows, block_strips, threads)


def _build(int8: bool, problem: QuantizedMatmul) -> Program:
    """The axes of the rows fall in three classes: those along which the matrix changes, those along which
    only the index does (routes), and the rest, whose rows share a matrix.
    """
    x, out, bias, index, (codes, scales) = problem.x, problem.out, problem.bias, problem.index, problem.weight
    scheme, tables, scratch = problem.layout.scheme, Tables(), Scratch()
    shape, n, spans, stack = x.shape[:-1], out.shape[-1], codes.shape[-2], codes.shape[0]
    still = (0,) * len(shape)
    by_index, by_codes, by_scales = (*index.strides, 0) if index else still, *((*v.strides[1:-3], 0) for v in problem.weight)
    classes = [0 if c or s else 1 if i else 2 for i, c, s in zip(by_index, by_codes, by_scales, strict=True)]
    matrices, routes, rows = (prod(e for e, c in zip(shape, classes, strict=True) if c == kind) for kind in range(3))
    order = sorted(range(len(shape)), key=classes.__getitem__)
    columns = shape, x.strides, out.strides, bias.strides if bias else still, by_index, by_codes, by_scales
    axes = axes_table(tables, *(tuple(column[axis] for axis in order) for column in columns))

    blocking = _block(scheme, int8, rows * ceil_div(routes, stack), n, spans)
    arithmetic, height, panel = blocking.arithmetic, blocking.height, blocking.panel
    span_chunks, width = scheme.span // CHUNK, blocking.vectors * target().lanes
    row_size = ceil_div(spans, blocking.slab_spans) * blocking.slab_spans * span_chunks * arithmetic.record
    pass_rows = blocking.block_rows * max(1, _PREPARED // (row_size * blocking.block_rows))
    pass_rows = min(pass_rows, height * ceil_div(rows * routes, height))
    tile = partial(compiled, from_panel, panel) if panel else partial(compiled, from_codes, scheme, arithmetic, blocking.vectors)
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
        tiles=tables.add([tile(h) if h and h in heights else 0 for h in range(height + 1)]),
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
        ahead_spans=ceil_div(T["AHEAD"], span_sizes(scheme)[0]) if blocking.slab_spans == spans else 0,
        block_rows=blocking.block_rows,
        block_strips=blocking.block_strips,
        prepare_rows=height * ceil_div(4096, height * x.shape[-1]),
        pass_rows=pass_rows,
        panel=scratch.reserve(panel.chunk_size * blocking.slab_spans * span_chunks if panel else 0),
        order=scratch.reserve(8 * routes),
        ends=scratch.reserve(8 * (stack + 1)),
        headers=scratch.reserve(8 * len(frame.Header._fields) * pass_rows),
        prepared=scratch.reserve(row_size * pass_rows),
    )
    brief = matrices * routes * rows * n * x.shape[-1] < T["TASK"]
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
