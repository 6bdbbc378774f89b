"""Plans for the element-wise, reduction and row ops: how tiles cover the arrays."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import triton.language as tl

from arrayops.extend import Formula, Fused, Lookup, Maths, Shape, View, itemsize
from arrayops_kernels.axes import Axis, merged_axes
from arrayops_kernels.cuda import fused_frame
from arrayops_kernels.cuda.formulas import written
from arrayops_kernels.cuda.fused_frame import Frame, Partials, Space, Span, Strided
from arrayops_kernels.cuda.program import (
    VECTOR,
    Number,
    Pointer,
    Program,
    ceil_div,
    extents,
    power_of_two,
    size,
    stride,
    strides,
)

_TILE_BYTES = 1 << 13  # Of the widest array: two loads for each thread of eight warps.
_THREAD_BYTES = 32
_REGISTER_BYTES = 1 << 17  # Of accumulators: half of a multiprocessor's registers.
_LINE = 128  # Bytes that a warp should find side by side.
_LEAST_COLUMNS = 4
_WAVE = 8  # Programs for each multiprocessor, which keep memory busy.
_MOST_PARTIALS = 1 << 12  # That one program reads.
_LONE_BYTES = 1 << 15  # What one multiprocessor reads in the time that a second launch takes.


@Formula
def _copy(m: Maths, x: Any) -> Any:
    return x


class _Cover(NamedTuple):
    """The axes of a tile's rows and columns, and its shape."""

    rows: list[Axis]
    columns: list[Axis]
    height: int
    width: int


def _length(axes: Sequence[Axis]) -> int:
    return prod(axis.extent for axis in axes)


def _varying(view: View) -> int:
    return prod(n for n, step in zip(view.shape, view.strides, strict=True) if step)


def _cover(views: Sequence[View], reduced: Shape | None, elements: int, line: int) -> _Cover:
    """Tiles of about `elements`. With no reduction, the innermost axis serves as the columns."""
    shape, steps = views[0].shape, [view.strides for view in views]
    rows = merged_axes(shape, steps, (axis for axis in range(len(shape)) if axis not in (reduced or ())))
    most = max(map(_varying, views))
    large = [i for i, view in enumerate(views) if _varying(view) == most]

    def reach(axis: Axis, among: Sequence[int] = large) -> int:
        return min(abs(axis.strides[i]) or 1 << 62 for i in among)

    if reduced is not None:
        columns = merged_axes(shape, steps, reduced)
    else:
        columns = [min(rows, key=lambda axis: reach(axis, [len(views) - 1]))] if rows else []
        rows = [axis for axis in rows if axis is not columns[0]]
    rows.sort(key=reach, reverse=True)
    down = bool(rows) and any(not columns or reach(rows[-1], [i]) < reach(columns[-1], [i]) for i in large)
    tall = min(power_of_two(_length(rows)), line) if down else 1
    width = max(_LEAST_COLUMNS, min(power_of_two(_length(columns)), elements // tall))
    return _Cover(rows, columns, max(tall, elements // width) if rows else 1, width)


def _strided(operand: Pointer | Number | None, view: View, number: int, cover: _Cover) -> Strided:
    def along(axes: list[Axis]) -> tuple[Any, ...]:
        still = view.number or (axes and not any(axis.strides[number] for axis in axes))
        return () if still else strides(axes, number, view.dtype)

    return Strided(operand, along(cover.rows), along(cover.columns))


def _space(cover: _Cover, parts: int, part: int) -> Space:
    rows, columns = _length(cover.rows), _length(cover.columns)
    return Space(
        Span(size(rows, VECTOR if cover.height > 1 else 1), extents(cover.rows), cover.height),
        Span(size(columns, VECTOR // 2), extents(cover.columns), cover.width),
        size(parts),
        size(part, cover.width),
        len(cover.rows) == 0 and columns > cover.width and columns % (VECTOR // 2) > 0,
    )


def _warps(cover: _Cover, item: int) -> int:
    return max(1, min(32, cover.height * cover.width * item // (32 * _THREAD_BYTES)))


def add_formula(
    program: Program, problem: Fused, operands: Sequence[Any], outputs: Sequence[Pointer]
) -> None:
    given = tuple(view is not None for view in problem.inputs)
    views = [*filter(None, problem.inputs), *problem.results]
    formula = written(problem.formula, problem.dtype, problem.accumulator, given, False)
    item, reduces = (
        max(itemsize(view.dtype) for view in views if _varying(view) > 1 or view is views[-1]),
        len(formula.passes) > 1,
    )
    item = max(2, min(item, itemsize(problem.accumulator)))
    cover = _cover(views, problem.axes if reduces else None, _TILE_BYTES // item, _LINE // item)
    rows, columns = _length(cover.rows), _length(cover.columns)
    if reduces and columns > cover.width:
        whole = cover._replace(width=power_of_two(columns))
        lone = ceil_div(rows, cover.height) < program.card.processors // 2
        limit = _LONE_BYTES // item if lone else _REGISTER_BYTES // itemsize(problem.accumulator)
        if whole.height * whole.width <= limit:
            cover = whole
        else:
            formula = written(problem.formula, problem.dtype, problem.accumulator, given, True)
    arrays = [
        _strided(p, view, i, cover)
        for i, (p, view) in enumerate(zip([*filter(None, operands), *outputs], views, strict=True))
    ]
    count, blocks, tiles = sum(given), ceil_div(rows, cover.height), ceil_div(columns, cover.width)
    pairs = list(zip(arrays[count:], formula.depths, strict=True))
    conditions = tuple(view.dtype == "bool" for view in views[:count])
    shared = {
        "warps": _warps(cover, item),
        "inputs": tuple(arrays[:count]),
        "results": tuple(tuple(a for a, depth in pairs if depth == p) for p in range(len(formula.passes))),
        "F": Frame(getattr(tl, problem.accumulator), conditions, formula.passes),
        "FORMULA": formula.function,
    }
    if not reduces or tiles == 1:
        program.launch(fused_frame.at_once, blocks * tiles, space=_space(cover, tiles, cover.width), **shared)
        return
    wanted = ceil_div(_WAVE * program.card.processors, blocks)
    part = ceil_div(tiles, max(1, min(wanted, _MOST_PARTIALS // cover.height))) * cover.width
    parts, reductions = ceil_div(columns, part), sum(map(len, formula.passes))
    down, across = (1, rows) if cover.height > 1 else (parts, 1)
    partials = Partials(
        program.reserve(2 * reductions * rows * parts, problem.accumulator),
        stride(rows * parts, "uint8"),
        stride(down, "uint8"),
        stride(across, "uint8"),
        size(parts),
        max(_LEAST_COLUMNS, power_of_two(parts)),
    )
    for number, kinds in enumerate(formula.passes):
        reads = kinds or any(array.columns for array, depth in pairs if depth == number)
        space = _space(cover, parts, part) if reads else _space(cover, 1, cover.width)
        count = blocks * (parts if reads else 1)
        program.launch(fused_frame.one_pass, count, space=space, partials=partials, PASS=number, **shared)


def add_copy(program: Program, source: Pointer, view: View, dtype: str) -> tuple[Pointer, View]:
    """A copy in scratch as `dtype`, with aligned rows. It is broadcast where the source is."""
    shape = tuple(n if step else 1 for n, step in zip(view.shape, view.strides, strict=True))
    padded = View.contiguous((*shape[:-1], shape[-1] + -shape[-1] % VECTOR), dtype)
    target, copy = program.reserve(prod(padded.shape), dtype), padded._replace(shape=shape)
    problem = Fused(_copy, (view._replace(shape=shape),), (), "float32", dtype, (copy,), (copy,))
    add_formula(program, problem, [source], [target])
    return target, copy.broadcast_to(view.shape)


def build_fused(problem: Fused, program: Program) -> None:
    count = len(problem.inputs)
    outputs = [program.pointer(count + i) for i in range(len(problem.outputs))]
    add_formula(program, problem, [program.operand(i) for i in range(count)], outputs)


def refuse_lookup(problem: Lookup) -> str | None:
    return "its entries are wider than 64 bits" if itemsize(problem.table.dtype) > 8 else None


def build_lookup(problem: Lookup, program: Program) -> None:
    item = itemsize(problem.table.dtype)
    dtype = f"int{8 * item}"
    views = problem.codes, problem.outputs[0]._replace(dtype=dtype)
    cover = _cover(views, None, _TILE_BYTES // max(2, item), _LINE // item)
    tiles = ceil_div(_length(cover.columns), cover.width)
    table, codes, out = map(program.pointer, range(3))
    program.launch(
        fused_frame.look_up,
        ceil_div(_length(cover.rows), cover.height) * tiles,
        table=table.of(dtype),
        step=stride(problem.table.strides[0], dtype),
        codes=_strided(codes, views[0], 0, cover),
        out=_strided(out.of(dtype), views[1], 1, cover),
        space=_space(cover, tiles, cover.width),
    )
