"""A product's operands as the kernels walk them: some matrices, each of which meets some rows."""

from collections.abc import Sequence
from copy import copy
from math import prod

from arrayops.extend import Matmul, View, itemsize
from arrayops_kernels.axes import Axis, merged_axes
from arrayops_kernels.cuda.blocking import Reading, Work
from arrayops_kernels.cuda.dealing import add_dealing
from arrayops_kernels.cuda.fused import add_copy
from arrayops_kernels.cuda.matmul_frame import Product
from arrayops_kernels.cuda.program import (
    VECTOR,
    Fixed,
    Number,
    Pointer,
    Program,
    ceil_div,
    extents,
    size,
    stride,
    strides,
)
from arrayops_kernels.cuda.stacks import Operand, Stack, first_matrix, typed
from arrayops_kernels.cuda.tiles import Tile

X, OUT, BIAS, INDEX, WEIGHT = range(5)  # The order of an axis's strides.
_MOST_ROUTED = 1 << 29  # Rows that 32-bit routes can number, with room for their gaps.


def _lined_up(view: View) -> bool:
    steps = sorted(abs(step) for n, step in zip(view.shape, view.strides, strict=True) if n > 1 and step)
    adjacent = steps[:1] == [itemsize(view.dtype)]
    return view.aligned and adjacent and not any(step % VECTOR for step in steps[1:])


class Operands:
    """
    Attributes:
        matrices: The batch axes along which the weight changes,
        rows: and the others, with the axis of rows.
        routed: Whether there are so many indices that the rows should be sorted by the matrix they choose.
        work: Its sizes. With routes, those that an even spread would give.
    """

    def __init__(self, problem: Matmul, program: Program) -> None:
        self.problem, self.program = problem, program
        self.x, self.x_view, self.views = program.pointer(0), problem.x, list(problem.weight)
        self.buffers = typed(problem.layout, [program.pointer(1 + i) for i in range(len(self.views))])
        self.scale, self.bias, self.index = map(program.operand, range(-4, -1))
        self.out, self.height = program.pointer(-1), problem.weight[0].shape[0]
        self._sort_axes()

    def _sort_axes(self) -> None:
        p, rank = self.problem, len(self.problem.out.shape) - 2
        none = (0,) * (rank + 1)
        steps = [self.x_view.strides, p.out.strides, p.bias.strides if p.bias else none]
        steps += [
            (*p.index.strides, 0) if p.index else none,
            *((*v.strides[1 : 1 + rank], 0) for v in self.views),
        ]
        long = [axis for axis in range(rank + 1) if p.out.shape[axis] > 1]
        own = {axis for axis in long if any(s[axis] for s in steps[WEIGHT:])}
        picked = {axis for axis in long if steps[INDEX][axis]}
        indices = prod(p.out.shape[axis] for axis in picked)
        self.routed = not own and indices > self.height and prod(p.out.shape[:-1]) < _MOST_ROUTED
        own = set() if self.routed else own | picked
        self.matrices = merged_axes(p.out.shape, steps, sorted(own))
        self.rows = merged_axes(p.out.shape, steps, (axis for axis in long if axis not in own))
        self.matrix_count, self.row_count = (
            prod(a.extent for a in axes) for axes in (self.matrices, self.rows)
        )
        counts = (
            (self.height, ceil_div(self.row_count, self.height))
            if self.routed
            else (self.matrix_count, self.row_count)
        )
        self.work = Work(*counts, p.out.shape[-1], p.x.shape[-1])

    def round_x(self, dtype: str) -> None:
        """Many rows are read many times, so it pays to round them once, and align them for wide loads."""
        if self.x.dtype != dtype or not _lined_up(self.x_view):
            self.x, self.x_view = add_copy(self.program, self.x, self.x_view, dtype)
            self._sort_axes()

    def round_weight(self, dtype: str) -> None:
        """The same for a dense one, which keeps its order in memory."""
        view = self.views[0]
        if not self.problem.layout and self.height == 1 and (view.dtype != dtype or not _lined_up(view)):
            turned = abs(view.strides[-2]) < abs(view.strides[-1])
            self.buffers[0], new = add_copy(self.program, self.buffers[0], view.mT if turned else view, dtype)
            self.views[0] = new.mT if turned else new
            self._sort_axes()

    def reading(self) -> Reading:
        p = self.problem
        dense = [self.x_view, *([] if p.layout else self.views)]
        wide = all(map(_lined_up, dense)) and self.work.depth % (VECTOR // 2) == 0
        plain = not p.layout or p.layout.scheme.floats
        widest = max(itemsize(self.x.dtype), itemsize(self.buffers[0].dtype) if plain else 0)
        return Reading(widest, wide, not (p.flipped or self.routed))

    def dealt(self, dtype: str) -> "Operands":
        """With a copy of `x` in the order of `dealing.py`. Its rows may be numbered in another way."""
        other = copy(self)
        other.x, other.x_view = add_dealing(self.program, self.x, self.x_view, dtype)
        other._sort_axes()
        return other

    def _operand(self, operand: Pointer | Number | None, array: int, step: int) -> Operand:
        if operand is None:
            return Operand()
        matrices, rows = (strides(axes, array, operand.dtype) for axes in (self.matrices, self.rows))
        return Operand(operand, matrices, rows, stride(step, operand.dtype, inner=True))

    def stack(self, buffers: Sequence[Pointer], views: Sequence[View], channels: int) -> Stack:
        """Of the weight, or of a slab of it."""
        steps = tuple(
            (
                stride(view.strides[0], buffer.dtype) if self.index else Fixed(0),
                strides(self.matrices, WEIGHT + i, buffer.dtype),
            )
            for i, (buffer, view) in enumerate(zip(buffers, views, strict=True))
        )
        first = first_matrix(self.problem.layout, buffers, views, channels, self.problem.flipped)
        return Stack(first, steps, self._operand(self.index, INDEX, 0), size(self.height))

    def product(self, tile: Tile) -> Product:
        """With all of K in one part."""
        p, work = self.problem, self.work
        ends = ((X, self.x), (OUT, self.out))  # If either has its rows side by side, their number matters.
        by_rows = any(axis.strides[i] == itemsize(end.dtype) for axis in self.rows for i, end in ends)
        return Product(
            x=self._operand(self.x, X, self.x_view.strides[-1]),
            stack=self.stack(self.buffers, self.views, work.channels),
            out=self._operand(self.out, OUT, p.out.strides[-1]),
            scale=self.scale,
            bias=self._operand(self.bias, BIAS, p.bias.strides[-1] if p.bias else 0),
            routes=None,
            matrix_extents=extents(self.matrices),
            row_extents=extents(self.rows),
            places=size(self.row_count, VECTOR // 2 if by_rows else 1),
            channels=size(work.channels, VECTOR // 2),
            depth=size(work.depth, VECTOR // 2),
            parts=1,
            part=size(ceil_div(work.depth, tile.depth) * tile.depth, tile.depth),
            run=None,
        )

    def scratch(self, length: int, dtype: str) -> Operand:
        """`length` elements for each row."""
        axes = [*self.matrices, *self.rows]
        view = View.contiguous((*(axis.extent for axis in axes), length), dtype)
        own = [Axis(axis.extent, (step,)) for axis, step in zip(axes, view.strides, strict=False)]
        pointer, count = self.program.reserve(prod(view.shape), dtype), len(self.matrices)
        return Operand(pointer, strides(own[:count], 0, dtype), strides(own[count:], 0, dtype), 1)
