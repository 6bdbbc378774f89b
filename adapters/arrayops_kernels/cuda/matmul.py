"""Plans for products: which dtype the operands meet in, and which kernels run."""

from math import prod
from typing import Any

import triton.language as tl

from arrayops.extend import CHUNK, Matmul, itemsize
from arrayops_kernels.cuda import blocking, gemms, lanes, matmul_frame, tiles
from arrayops_kernels.cuda.blocking import Blocking
from arrayops_kernels.cuda.coding import Coding, coding_of
from arrayops_kernels.cuda.compiler import TRITON
from arrayops_kernels.cuda.decode import refuse_layout
from arrayops_kernels.cuda.formulas import written_activation
from arrayops_kernels.cuda.matmul_frame import Product
from arrayops_kernels.cuda.operands import Operands
from arrayops_kernels.cuda.program import VECTOR, Program, ceil_div, power_of_two, size
from arrayops_kernels.cuda.stacks import Operand, Stack
from arrayops_kernels.cuda.tiles import Dense, Tile

_NARROW = ("float16", "bfloat16")
_REAL = (*_NARROW, "float32")
_ROUNDED_WORK = 1 << 26  # Multiplications that pay for launches which round and align dense operands first.
_ROUNDED_SIDE, _BLAS_SIDE = 256, 64  # The rows and channels that do: fewer if cuBLAS could write the result.
_ROUTED_AT_ONCE, _ROUTING_WARPS = 2048, 8  # Eight indices for each thread.
# It seldom has more to do than look at the scales, so it has few registers, and many run at once.
_MENDED = Tile(rows=8, channels=32, depth=8 * CHUNK, warps=8, operands=tl.float16, registers=48)
_ADDED = Tile(rows=2, channels=256, depth=None, warps=4)  # One wide load of each part for each thread.


def refusal(problem: Matmul) -> str | None:
    dtypes = {problem.x.dtype, *([] if problem.layout else [problem.weight[0].dtype])}
    if dtypes == {"int8"} and "int" in problem.out.dtype and itemsize(problem.out.dtype) <= 4:
        return None
    if {*dtypes, problem.out.dtype} <= set(_REAL):
        return refuse_layout(problem.layout)
    return "it multiplies int8, or floats of up to 32 bits"


def _meeting(problem: Matmul) -> str:
    """The narrowest dtype for the operands that loses nothing which the caller has not allowed."""
    x, out, layout = problem.x.dtype, problem.out.dtype, problem.layout
    weight = layout.scheme.floats if layout else problem.weight[0].dtype
    if layout and layout.scheme.group < lanes.LEAST_GROUP:
        return "float32"
    if x != "float32" and x == (weight or out):
        return x
    if problem.precision == "float16":
        return "float16"
    return "bfloat16" if problem.precision == "int8" and weight is None else "float32"


def build(problem: Matmul, program: Program) -> None:
    o, coding, dtype = Operands(problem, program), coding_of(problem.layout), _meeting(problem)
    if not coding.bits:
        side = _ROUNDED_SIDE if o.work.channels % (VECTOR // 2) else _BLAS_SIDE
        if dtype in _NARROW and min(o.work[1:3]) >= side and prod(o.work) >= _ROUNDED_WORK:
            o.round_x(dtype)
            o.round_weight(dtype)
        if not gemms.add_dense(o, dtype):
            _stepwise(o, tiles.by_values, dtype)
    elif problem.flipped:  # tf32 has float16's digits, and any weight is within its range.
        _stepwise(o, tiles.by_columns, "float32" if dtype == "float16" else dtype, tf32=dtype == "float16")
    elif coding.group < lanes.LEAST_GROUP:
        _stepwise(o, tiles.by_values, dtype)
    elif dtype == "float32" or blocking.few_rows(o.work, coding):
        tile = blocking.exact(o.work, coding, o.x.dtype, o.routed, program.card)
        _multiply(o, lanes.by_groups, Blocking(tile._replace(operands=getattr(tl, dtype))))
    else:
        o.round_x(dtype)
        whole = None if gemms.add_slabs(o, dtype) else _stepwise(o, tiles.by_values, dtype)
        if dtype == "float16" and problem.precision != "float16":
            _mend(o, coding, *(whole if whole and o.routed else (None, o.row_count)))


def _activation(o: Operands) -> Any:
    return o.problem.activation and written_activation(o.problem.activation, o.problem.out.dtype)


def _stepwise(o: Operands, multiply: Any, dtype: str, *, tf32: bool = False) -> tuple[Product, int]:
    """It gives the kernel's operands, and the rows of its tile."""
    p, coding, card = o.problem, coding_of(o.problem.layout), o.program.card
    tile, parts = blocking.stepwise(o.work, coding, dtype, o.reading(), card)
    o = o.dealt(dtype) if tile.dealt else o
    in_registers = bool(p.layout) or o.buffers[0].dtype != dtype or dtype not in _NARROW
    behind = (
        card.architecture == 90 and tile.warps >= 4
    )  # Only then do the tensor cores run behind the warps.
    tile = tile._replace(tf32=tf32, drains=TRITON < (3, 9) and behind and in_registers)
    in_runs = p.out.dtype == "float32" != dtype and p.precision == "full" and o.work.depth > blocking.RUN
    return _multiply(o, multiply, Blocking(tile, parts), blocking.RUN if in_runs else None), tile.rows


def _multiply(o: Operands, multiply: Any, plan: Blocking, run: int | None = None) -> Product:
    tile, (*_, channels, depth) = plan.tile._replace(ragged=o.work.depth % plan.tile.depth > 0), o.work
    coding = coding_of(o.problem.layout)._replace(ragged=tile.ragged or o.problem.flipped)
    product = o.product(tile)._replace(run=run)
    product = _route(o, product, tile) if o.routed else product
    part = ceil_div(depth, plan.parts * tile.depth) * tile.depth
    if part >= depth:
        _launch(o, product, tile, coding, multiply, _activation(o))
        return product
    parts = ceil_div(depth, part)
    sums = o.scratch(parts * channels, "int32" if o.x.dtype == "int8" else "float32")
    bare = product._replace(
        out=sums, scale=None, bias=Operand(), parts=size(parts), part=size(part, tile.depth)
    )
    _launch(o, bare, tile, coding, multiply, None, parts)
    nothing = Stack(
        Dense(sums.pointer, 0, 1, 0, 1, product.channels), ((0, (0,) * len(sums.matrices)),), Operand(), None
    )
    adding = o.product(tile)._replace(x=sums, stack=nothing, depth=size(parts), part=size(parts))
    _launch(o, adding, _ADDED._replace(depth=power_of_two(parts)), Coding(), tiles.by_parts, _activation(o))
    return product


def _launch(
    o: Operands, product: Product, tile: Tile, coding: Coding, multiply: Any, activation: Any, parts: int = 1
) -> None:
    tasks = (
        o.matrix_count * ceil_div(product.places.value, tile.rows) * ceil_div(o.work.channels, tile.channels)
    )
    arguments = {"p": product, "T": tile, "C": coding, "MULTIPLY": multiply, "ACTIVATION": activation}
    o.program.launch(matmul_frame.product, tasks * parts, tile.warps, tile.registers, **arguments)


def _route(o: Operands, product: Product, tile: Tile) -> Product:
    """The entry after the stack's last takes the rows whose index is out of range."""
    entries, places = o.height + 1, (o.row_count // tile.rows + o.height + 1) * tile.rows
    product = product._replace(routes=o.program.reserve(places, "int32"), places=size(places))
    o.program.launch(
        matmul_frame.route,
        entries,
        _ROUTING_WARPS,
        p=product,
        count=size(o.row_count),
        T=tile,
        BLOCK=_ROUTED_AT_ONCE,
    )
    return product


def _mend(o: Operands, coding: Coding, routed: Product | None, height: int) -> None:
    """`height` places in a row meet one matrix."""
    tile, product = _MENDED, o.product(_MENDED)
    if routed:
        product = product._replace(routes=routed.routes, places=routed.places)
    tasks = o.matrix_count * ceil_div(product.places.value, height) * ceil_div(o.work.channels, tile.channels)
    arguments = {"p": product, "height": size(height), "T": tile, "C": coding, "ACTIVATION": _activation(o)}
    o.program.launch(matmul_frame.mend, tasks, tile.warps, tile.registers, **arguments)
