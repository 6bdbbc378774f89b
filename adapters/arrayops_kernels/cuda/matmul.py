"""Plans for products: which dtype the operands meet in, and which kernels run."""

from collections.abc import Sequence
from math import prod
from typing import Any

from arrayops.extend import TILE_ROWS, Matmul, View, itemsize
from arrayops_kernels.axes import Axis, merged_axes
from arrayops_kernels.cuda import blocking, lanes, matmul_frame, tiles
from arrayops_kernels.cuda.blocking import Blocking, Work
from arrayops_kernels.cuda.coding import coding_of
from arrayops_kernels.cuda.compiler import TRITON
from arrayops_kernels.cuda.decode import add_decoding, refuse_layout
from arrayops_kernels.cuda.formulas import written_activation
from arrayops_kernels.cuda.fused import add_copy
from arrayops_kernels.cuda.matmul_frame import Product
from arrayops_kernels.cuda.program import (
    GEMM_WORKSPACE,
    VECTOR,
    Fixed,
    Gemm,
    Matrices,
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
from arrayops_kernels.cuda.stacks import Operand, Stack, first_matrix, typed
from arrayops_kernels.cuda.tiles import Dense, Tile

_NARROW = ("float16", "bfloat16")
_REAL = (*_NARROW, "float32")
_BLAS_WORK = 1 << 22  # Multiplications below which cuBLAS costs the host more than it saves.
_DECODED_ROWS = 1024  # From here, decoding a weight for cuBLAS costs less than its faster product saves.
_SLAB = 1 << 27  # Bytes that are decoded at a time.
_ROUNDED_SIDE = 256  # Rows and channels from which operands are read often enough to round them first.
_ROUTED_AT_ONCE = 2048
_X, _OUT, _BIAS, _INDEX, _WEIGHT = range(5)  # The order of an axis's strides.
TUNE: dict[str, Any] = {}


def refusal(problem: Matmul) -> str | None:
    dtypes = {problem.x.dtype, *([] if problem.layout else [problem.weight[0].dtype])}
    if dtypes == {"int8"} and "int" in problem.out.dtype and itemsize(problem.out.dtype) <= 4:
        return None
    if {*dtypes, problem.out.dtype} <= set(_REAL):
        return refuse_layout(problem.layout)
    return "it multiplies int8, or floats of up to 32 bits"


def _meeting(problem: Matmul) -> str:
    """The narrowest dtype that the operands may be rounded to, with no loss that the caller has not allowed."""
    x, out, layout = problem.x.dtype, problem.out.dtype, problem.layout
    weight = layout.scheme.floats if layout else problem.weight[0].dtype
    if (x == weight and x != "float32") or (weight is None and x == out):
        return x
    if problem.precision == "float16":
        return "float16"
    return "bfloat16" if problem.precision == "int8" and weight is None else "float32"


class _Planner:
    def __init__(self, problem: Matmul, program: Program) -> None:
        self.problem, self.program, self.card = problem, program, program.card
        self.coding, self.dtype = coding_of(problem.layout), _meeting(problem)
        self.x, self.x_view, self.views = program.pointer(0), problem.x, list(problem.weight)
        self.buffers = typed(problem.layout, [program.pointer(1 + i) for i in range(len(self.views))])
        self.scale, self.bias, self.index, self.out = (program.operand(i) for i in range(-4, 0))
        self.channels, self.depth = problem.out.shape[-1], problem.x.shape[-1]
        self._sort_axes()

    def _sort_axes(self) -> None:
        """Into those of the matrices and those of the rows. Routed rows may each choose their own matrix."""
        p, rank = self.problem, len(self.problem.out.shape) - 2
        none = (0,) * (rank + 1)
        steps = [self.x_view.strides, p.out.strides, p.bias.strides if p.bias else none]
        steps += [(*p.index.strides, 0) if p.index else none, *((*v.strides[1 : 1 + rank], 0) for v in self.views)]
        long = [axis for axis in range(rank + 1) if p.out.shape[axis] > 1]
        own = [axis for axis in long if any(s[axis] for s in steps[_WEIGHT:])]
        picked = [axis for axis in long if steps[_INDEX][axis]]
        entries = prod(p.out.shape[axis] for axis in picked)
        self.routed = not own and entries > self.views[0].shape[0] and prod(p.out.shape[:-1]) < 1 << 29
        own = [] if self.routed else [*{*own, *picked}]
        self.matrices = merged_axes(p.out.shape, steps, own)
        self.rows = merged_axes(p.out.shape, steps, (axis for axis in long if axis not in own))
        counts = (prod(axis.extent for axis in axes) for axes in (self.matrices, self.rows))
        self.work = Work(*counts, self.channels, self.depth)
        if self.routed:
            height = self.views[0].shape[0]
            self.work = self.work._replace(matrices=height, rows=ceil_div(self.work.rows, height))

    def plan(self) -> None:
        p, coding = self.problem, self.coding
        if coding.bits and not p.flipped:
            if self.dtype == "float32" or self.work.rows <= TUNE.get("few", blocking.FEW_ROWS):
                self._multiply(lanes.by_groups, blocking.exact(self.work, coding, self.x.dtype, self.card))
            elif not (self.work.rows >= TUNE.get("decoded", _DECODED_ROWS) and self._by_slabs()):
                self._tidy_x()
                self._stepwise(tiles.by_values)
        elif coding.bits:
            self._stepwise(tiles.by_columns)
        else:
            self._dense()

    def _dense(self) -> None:
        work, view = self.work, self.views[0]
        if min(work.rows, work.channels) > _ROUNDED_SIDE and self.dtype in _NARROW:
            self._tidy_x()
            if not self.problem.layout and view.dtype != self.dtype and view.shape[0] == 1:
                turned = abs(view.strides[-2]) < abs(view.strides[-1])
                self.buffers[0], copy = add_copy(self.program, self.buffers[0], view.mT if turned else view, self.dtype)
                self.views[0] = copy.mT if turned else copy
                self._sort_axes()
        if not (prod(work) >= _BLAS_WORK and self._by_blas()):
            self._stepwise(tiles.by_values)

    def _tidy_x(self) -> None:
        """Many rows are read many times, so it pays to round them once."""
        if self.x.dtype != self.dtype:
            self.x, self.x_view = add_copy(self.program, self.x, self.x_view, self.dtype)
            self._sort_axes()

    def _stepwise(self, multiply: Any) -> None:
        dtype, precision, p = self.dtype, TUNE.get("precision", "bf16x6"), self.problem
        if p.flipped and self.coding.bits and dtype == "float16":
            dtype, precision = "float32", "tf32"  # It has float16's digits, and any weight is within its range.
        exact = p.out.dtype == "float32" and p.precision == "full" and self.depth > blocking.RUN and dtype != "float32"
        widest = max(itemsize(self.x.dtype), 0 if self.coding.bits else itemsize(self.buffers[0].dtype))
        plan = blocking.stepwise(self.work, self.coding, dtype, widest, self.card)
        untouched = not self.coding.bits and self.buffers[0].dtype == dtype != "float32" and not p.layout
        drains = TRITON < (3, 9) and self.card.architecture == 90 and not untouched
        self._multiply(multiply, plan._replace(tile=plan.tile._replace(drains=drains, precision=precision)), exact)

    # Triton

    def _operand(self, operand: Pointer | Number | None, array: int, step: int) -> Operand:
        if operand is None:
            return Operand()
        return Operand(
            operand,
            strides(self.matrices, array, operand.dtype),
            strides(self.rows, array, operand.dtype),
            stride(step, operand.dtype, inner=True),
        )

    def _stack(self, buffers: Sequence[Pointer], views: Sequence[View], channels: int) -> Stack:
        steps = tuple(
            (
                stride(view.strides[0], buffer.dtype) if self.index else Fixed(0),
                strides(self.matrices, _WEIGHT + i, buffer.dtype),
            )
            for i, (buffer, view) in enumerate(zip(buffers, views, strict=True))
        )
        first = first_matrix(self.problem.layout, buffers, views, channels, self.problem.flipped)
        return Stack(first, steps, self._operand(self.index, _INDEX, 0), size(views[0].shape[0]))

    def _product(self, tile: Tile) -> Product:
        p, depth = self.problem, size(self.depth, VECTOR // 2)
        return Product(
            x=self._operand(self.x, _X, self.x_view.strides[-1]),
            careful=Tile(0, 0, 0, 0),
            stack=self._stack(self.buffers, self.views, self.channels),
            out=self._operand(self.out, _OUT, p.out.strides[-1]),
            scale=self.scale,
            bias=self._operand(self.bias, _BIAS, p.bias.strides[-1] if p.bias else 0),
            routes=None,
            matrix_extents=extents(self.matrices),
            row_extents=extents(self.rows),
            places=size(prod(axis.extent for axis in self.rows), VECTOR // 2 if tile.operands else 1),
            channels=size(self.channels, VECTOR // 2),
            depth=depth,
            parts=1,
            part=size(ceil_div(self.depth, tile.depth) * tile.depth, tile.depth),
            run=None,
        )

    def _activation(self) -> Any:
        return self.problem.activation and written_activation(self.problem.activation, self.problem.out.dtype)

    def _launch(self, product: Product, plan: Blocking, multiply: Any, activation: Any, parts: int = 1) -> None:
        tile, coding = plan.tile, self.coding
        tasks = prod(axis.extent for axis in self.matrices) * ceil_div(product.places.value, tile.rows)
        self.program.launch(
            matmul_frame.product,
            tasks * ceil_div(self.channels, tile.channels) * parts,
            tile.warps,
            tile.registers,
            p=product,
            T=tile,
            C=coding_of(None) if multiply is tiles.by_parts else coding._replace(ragged=tile.ragged or self.problem.flipped),
            MULTIPLY=multiply,
            ACTIVATION=activation,
        )

    def _multiply(self, multiply: Any, plan: Blocking, in_runs: bool = False) -> None:
        tile = plan.tile._replace(ragged=self.depth % plan.tile.depth > 0)
        plan, product = plan._replace(tile=tile), self._product(tile)._replace(run=blocking.RUN if in_runs else None)
        if multiply is tiles.by_values and self.coding.bits and self.dtype == "float16" and not TUNE.get("reckless"):
            product = product._replace(careful=self._careful(tile))
        if self.routed:
            product = self._route(product, tile)
        part = ceil_div(self.depth, plan.parts * tile.depth) * tile.depth
        if part >= self.depth or self.routed:
            self._launch(product, plan, multiply, self._activation())
            return
        parts, wide = ceil_div(self.depth, part), "int32" if self.dtype == "int8" else "float32"
        sums = self._scratch(parts * self.channels, wide)
        bare = product._replace(out=sums, scale=None, bias=Operand(), parts=size(parts), part=size(part, tile.depth))
        self._launch(bare, plan, multiply, None, parts)
        tile = Tile(rows=TUNE.get("sumrows", 2), channels=256, depth=power_of_two(parts), warps=4)
        nothing = Dense(sums.pointer, 0, 1, 0, 1, product.channels)
        stack = Stack(nothing, ((0, (0,) * len(sums.matrices)),), Operand(), None)
        adding = product._replace(x=sums, careful=Tile(0, 0, 0, 0), stack=stack, depth=size(parts), part=size(parts), run=None)
        self._launch(adding, Blocking(tile), tiles.by_parts, self._activation())

    def _careful(self, tile: Tile) -> Tile:
        """Its steps divide the tile's, so that both split K at the same places."""
        return Tile(8, 32, tile.warps * self.coding.group, tile.warps, ragged=tile.ragged)

    def _scratch(self, length: int, dtype: str) -> Operand:
        """`length` elements for each row."""
        axes = [*self.matrices, *self.rows]
        view = View.contiguous((*(axis.extent for axis in axes), length), dtype)
        own = [Axis(axis.extent, (step,)) for axis, step in zip(axes, view.strides, strict=False)]
        pointer, count = self.program.reserve(prod(view.shape), dtype), len(self.matrices)
        return Operand(pointer, strides(own[:count], 0, dtype), strides(own[count:], 0, dtype), 1)

    def _route(self, product: Product, tile: Tile) -> Product:
        """The entry after the stack's last takes the rows whose index is out of range."""
        entries, count = self.views[0].shape[0] + 1, product.places
        places = (count.value // tile.rows + entries) * tile.rows
        product = product._replace(routes=self.program.reserve(places, "int32"), places=size(places))
        self.program.launch(matmul_frame.route, entries, 8, p=product, count=count, T=tile, BLOCK=_ROUTED_AT_ONCE)
        return product

    def _mend(self) -> None:
        tile = Tile(rows=8, channels=32, depth=8 * self.coding.group, warps=8)
        self.program.launch(
            matmul_frame.mend,
            self.work.programs(self.work.rows, tile.channels),
            tile.warps,
            p=self._product(tile)._replace(careful=tile),
            T=tile,
            C=self.coding,
            ACTIVATION=self._activation(),
        )

    # cuBLAS

    def _matrices(self, pointer: Any, array: int, down: int, across: int, shape: tuple[int, int]) -> Matrices | None:
        """An operand as cuBLAS takes it, if it is aligned and has rows or columns that lie side by side."""
        item, between = itemsize(pointer.dtype), self.matrices[0].strides[array] if self.matrices else 0
        for turned in (False, True):
            (outer, inner), (count, length) = (pair[:: -1 if turned else 1] for pair in ((down, across), shape))
            pitch = outer if count > 1 else length * item + -length * item % VECTOR
            fits = (inner == item or length == 1) and length * item <= pitch < 1 << 31 and between >= 0
            if fits and pointer.aligned and pitch % VECTOR == between % VECTOR == 0:
                return Matrices(pointer, between // item, pitch // item, turned)
        return None

    def _ends(self) -> tuple[Matrices, Matrices] | None:
        """`x` and the result, if cuBLAS can take them and there is nothing else to do."""
        p, rows = self.problem, self.work.rows
        if p.scale or p.bias or p.activation or self.routed or max(len(self.matrices), len(self.rows)) > 1:
            return None
        exact = p.out.dtype == "float32" and p.precision == "full" and self.depth > blocking.RUN and not TUNE.get("sgemm")
        if exact or self.x.dtype != self.dtype or p.out.dtype not in (self.dtype, "float32") or self.work.matrices >= 1 << 16:
            return None
        down = self.rows[0].strides if self.rows else (0, 0)
        x = self._matrices(self.x, _X, down[_X], self.x_view.strides[-1], (rows, self.depth))
        out = self._matrices(self.out, _OUT, down[_OUT], p.out.strides[-1], (rows, self.channels))
        return (x, out) if x and out else None

    def _by_blas(self) -> bool:
        ends, view = self._ends(), self.views[0]
        if not ends or self.problem.layout or self.index or view.dtype != self.dtype or TUNE.get("noblas"):
            return False
        weight = self._matrices(self.buffers[0], _WEIGHT, view.strides[-1], view.strides[-2], (self.depth, self.channels))
        if weight:
            workspace = self.program.reserve(GEMM_WORKSPACE, "uint8")
            self.program.steps.append(Gemm(ends[0], weight, ends[1], self.work, workspace))
        return bool(weight)

    def _by_slabs(self) -> bool:
        p, layout = self.problem, self.problem.layout
        if p.scale or p.bias or p.activation or self.matrices or self.routed or len(self.rows) > 1:
            return False
        self._tidy_x()
        if not (ends := self._ends()):
            return False
        assert layout
        (x, out), pitch = ends, self.depth + -self.depth % VECTOR
        slabs = ceil_div(self.channels * pitch * itemsize(self.dtype), TUNE.get("slab", _SLAB))
        height = ceil_div(self.channels, slabs * 256) * 256
        slab = self.program.reserve(min(height, self.channels) * pitch, self.dtype)
        workspace = self.program.reserve(GEMM_WORKSPACE, "uint8")
        for top in range(0, self.channels, height):
            count = min(height, self.channels - top)
            buffers = [b.advanced(top // TILE_ROWS * v.strides[-3]) for b, v in zip(self.buffers, self.views, strict=True)]
            views = [v._replace(shape=(*v.shape[:-3], ceil_div(count, TILE_ROWS), *v.shape[-2:])) for v in self.views]
            target = Operand(slab, (0,), (stride(pitch * itemsize(self.dtype), self.dtype),), 1)
            add_decoding(self.program, layout, self._stack(buffers, views, count), target, (1, count, self.depth))
            part = out._replace(pointer=out.pointer.advanced(top * self.problem.out.strides[-1]))
            shape = self.work._replace(channels=count)
            self.program.steps.append(Gemm(x, Matrices(slab, 0, pitch, True), part, shape, workspace))
        if self.dtype == "float16" and p.precision != "float16" and not TUNE.get("reckless"):
            self._mend()
        return True


def build(problem: Matmul, program: Program) -> None:
    _Planner(problem, program).plan()
