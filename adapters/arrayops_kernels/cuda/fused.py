"""Plans for the element-wise, reduction and row ops: how tiles cover the arrays."""

from collections.abc import Sequence
from functools import partial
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
    Card,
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


class _Grain(NamedTuple):
    """How to cut up the widest array, in bytes.

    Attributes:
        wave: The programs for each multiprocessor that share out long rows.
        line: What a warp should find side by side where that is across the rows.
    """

    tile: int
    thread: int
    wave: int = 0
    line: int = 128


# Fitted on an H100. A reduction costs each thread the same however little it holds. The second of a pair is
# for a small array, or for a formula that only reduces.
_MAPS, _SMALL_MAPS = _Grain(4096, 32), _Grain(2048, 8)
_ALONG, _SMALL_ALONG = _Grain(8192, 32, 8), _Grain(4096, 32, 8)
_WHOLE_ROWS, _REDUCED_ROWS = _Grain(8192, 32), _Grain(8192, 64)
_DOWN, _REDUCED_DOWN = _Grain(8192, 128, 16, 256), _Grain(8192, 256, 16, 256)
_THIN_DOWN = _Grain(8192, 64, line=32)  # Narrow tiles that hold whole columns of a small array.
_TINY_ROWS = _Grain(1024, 16)  # Short rows, in an array that would be only a few of the usual tiles.
_TINY_BYTES = 1 << 19
_SMALL_BYTES = 1 << 22  # Less than the card has in flight at once.
_CACHED_BYTES = 1 << 24  # What stays in L2 from one pass to the next.
_REGISTER_BYTES = 1 << 17  # Of accumulators: half of a multiprocessor's registers.
_LEAST_COLUMNS = 4  # Of a tile, so that very short rows share their code.
_MOST_PARTIALS = 1 << 13  # That one program reads.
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


def _cover(views: Sequence[View], reduced: Shape | None, item: int, grain: _Grain) -> _Cover:
    """For elements of `item` bytes. With no reduction, the innermost axis serves as the columns."""
    elements, line = grain.tile // item, grain.line // item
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


def _space(cover: _Cover, warps: int, parts: int, part: int) -> Space:
    rows, columns = _length(cover.rows), _length(cover.columns)
    return Space(
        Span(size(rows, VECTOR if cover.height > 1 else 1), extents(cover.rows), cover.height),
        Span(size(columns, VECTOR // 2), extents(cover.columns), cover.width),
        size(parts),
        size(part, cover.width),
        len(cover.rows) == 0 and columns > cover.width and columns % (VECTOR // 2) > 0,
        32 * warps,
    )


def _warps(cover: _Cover, item: int, grain: _Grain) -> int:
    return max(1, min(32, cover.height * cover.width * item // (32 * grain.thread)))


def _map_cover(views: Sequence[View], item: int) -> tuple[_Cover, _Grain]:
    grain = _SMALL_MAPS if prod(views[0].shape) * item < _SMALL_BYTES else _MAPS
    return _cover(views, None, item, grain), grain


def _reducing_cover(problem: Fused, views: Sequence[View], item: int, card: Card) -> tuple[_Cover, _Grain]:
    """Its tiles hold whole rows if those fit, unless that would leave most of the card idle for long."""
    writes = problem.outputs[0].shape == problem.results[0].shape
    total, grain = prod(views[0].shape) * item, _WHOLE_ROWS if writes else _REDUCED_ROWS
    if total < _TINY_BYTES and prod(views[0].shape[axis] for axis in problem.axes) * item < _TINY_ROWS.tile:
        grain = _TINY_ROWS
    cover = _cover(views, problem.axes, item, grain)
    whole = cover._replace(width=max(cover.width, power_of_two(_length(cover.columns))))
    lone = ceil_div(_length(cover.rows), cover.height) < card.processors // 2
    most = _LONE_BYTES // item if lone else _REGISTER_BYTES // itemsize(problem.accumulator)
    if whole.height * whole.width <= most:
        return whole, grain
    thin = _cover(views, problem.axes, item, _THIN_DOWN)
    if cover.height > 1 and total < _SMALL_BYTES and thin.height * whole.width * item <= _LONE_BYTES:
        return thin._replace(width=whole.width), _THIN_DOWN
    if cover.height == 1:
        grain = _SMALL_ALONG if total < _CACHED_BYTES else _ALONG
    else:
        grain = _ALONG if total < _SMALL_BYTES else _DOWN if writes else _REDUCED_DOWN
    return _cover(views, problem.axes, item, grain), grain


def add_formula(
    program: Program, problem: Fused, operands: Sequence[Any], outputs: Sequence[Pointer]
) -> None:
    given = tuple(view is not None for view in problem.inputs)
    views = [*filter(None, problem.inputs), *problem.results]
    write = partial(written, problem.formula, problem.dtype, problem.accumulator, given)
    formula, widest = (
        write(False),
        max(itemsize(v.dtype) for v in views if _varying(v) == max(map(_varying, views))),
    )
    item, reduces = max(2, min(widest, itemsize(problem.accumulator))), len(formula.passes) > 1
    cover, grain = _reducing_cover(problem, views, item, program.card) if reduces else _map_cover(views, item)
    rows, columns = _length(cover.rows), _length(cover.columns)
    if reduces and (columns > cover.width or grain is _REDUCED_ROWS):
        formula = write(True)
    arrays = [
        _strided(p, view, i, cover)
        for i, (p, view) in enumerate(zip([*filter(None, operands), *outputs], views, strict=True))
    ]
    count, blocks, tiles = sum(given), ceil_div(rows, cover.height), ceil_div(columns, cover.width)
    pairs = list(zip(arrays[count:], formula.depths, strict=True))
    conditions = tuple(view.dtype == "bool" for view in views[:count])
    warps = _warps(cover, item, grain)
    shared = {
        "warps": warps,
        "inputs": tuple(arrays[:count]),
        "results": tuple(tuple(a for a, depth in pairs if depth == p) for p in range(len(formula.passes))),
        "F": Frame(getattr(tl, problem.accumulator), conditions, formula.passes),
        "FORMULA": formula.function,
    }
    if not reduces or tiles == 1:
        program.launch(
            fused_frame.at_once, blocks * tiles, space=_space(cover, warps, tiles, cover.width), **shared
        )
        return
    wanted = ceil_div(grain.wave * program.card.processors, blocks)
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
        space = _space(cover, warps, parts, part) if reads else _space(cover, warps, 1, cover.width)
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
    cover, grain = _map_cover(views, max(2, item))
    tiles = ceil_div(_length(cover.columns), cover.width)
    (table, codes, out), warps = map(program.pointer, range(3)), _warps(cover, max(2, item), grain)
    program.launch(
        fused_frame.look_up,
        ceil_div(_length(cover.rows), cover.height) * tiles,
        warps,
        table=table.of(dtype),
        step=stride(problem.table.strides[0], dtype),
        codes=_strided(codes, views[0], 0, cover),
        out=_strided(out.of(dtype), views[1], 1, cover),
        space=_space(cover, warps, tiles, cover.width),
    )
