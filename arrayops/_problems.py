"""Problems: what a kernel is asked to compute, with the arguments checked and the axes lined up.

A problem holds no arrays. It describes views of the buffers that a call passes, in the order of `inputs`,
and of the new arrays that it returns, which are `outputs`. Those are in C order if the inputs are.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from arrayops._adapters import Array, Call, Shape, first_kernel
from arrayops._arrays import dtype_of, is_number, is_scalar, itemsize
from arrayops._dispatch import ROUTE
from arrayops._formats.layout import Layout
from arrayops._formats.scheme import Scheme
from arrayops._formulas import Activation, Formula
from arrayops._libraries import adapter_of


class View(NamedTuple):
    """Elements in a buffer. Strides are in bytes, and may be zero or negative.

    A `number` is one value for all elements. Eager kernels get it as a Python scalar. An `aligned` view
    starts on a multiple of 16 bytes, where its adapter tells.
    """

    shape: Shape
    dtype: str
    strides: Shape
    number: bool = False
    aligned: bool = True

    @staticmethod
    def contiguous(shape: Shape, dtype: str, like: "View | None" = None) -> "View":
        """With no gaps, in C order or else with the axes in the order that they have in `like`."""
        axes, strides, size = list(range(len(shape))), [0] * len(shape), itemsize(dtype)
        if like and all(stride or n == 1 for n, stride in zip(shape, like.strides, strict=True)):
            long = [axis for axis in axes if shape[axis] > 1]
            ordered = iter(sorted(long, key=lambda axis: -abs(like.strides[axis])))
            axes = [next(ordered) if axis in long else axis for axis in axes]
        for axis in reversed(axes):
            strides[axis], size = size, size * shape[axis]
        return View(shape, dtype, tuple(strides))

    @property
    def mT(self) -> "View":
        (*batch, m, n), (*strides, down, across) = self.shape, self.strides
        return self._replace(shape=(*batch, n, m), strides=(*strides, across, down))

    def insert(self, position: int, extents: Shape = (1,)) -> "View":
        """With new axes of stride 0 before the one at `position`."""
        return self._replace(
            shape=(*self.shape[:position], *extents, *self.shape[position:]),
            strides=(*self.strides[:position], *[0] * len(extents), *self.strides[position:]),
        )

    def broadcast_to(self, shape: Shape) -> "View":
        view = self.insert(0, (1,) * (len(shape) - len(self.shape)))
        strides = [0 if n == 1 else stride for n, stride in zip(view.shape, view.strides, strict=True)]
        return self._replace(shape=shape, strides=tuple(strides))


def view_of(x: Array) -> View:
    """The dense array `x` as a kernel sees it."""
    shape, dtype, adapter = tuple(x.shape), dtype_of(x), adapter_of(x)
    if (strides := adapter.strides(x)) is None:
        return View.contiguous(shape, dtype)
    return View(shape, dtype, strides, aligned=adapter.is_aligned(x))


def operand_view(x: Any, number_dtype: str = "float64") -> View:
    """`view_of` an array, or the view of a number."""
    return (
        View((), number_dtype, (), number=True) if is_number(x) else view_of(x)._replace(number=is_scalar(x))
    )


def find_kernel(problem: "Problem", like: Array) -> Call | None:
    """The best kernel for `problem`, ready to launch on arrays of `like`'s framework."""
    route = ROUTE.get()
    return route.find_kernel(problem, like) if route else best_kernel(problem, like)


def best_kernel(problem: "Problem", like: Array) -> Call | None:
    adapter = adapter_of(like)
    kernel = first_kernel(adapter.kernels(like), problem)
    return adapter.bind(problem, kernel.build(problem), like) if kernel else None


class Problem(Protocol):
    @property
    def inputs(self) -> tuple[View | None, ...]: ...

    @property
    def outputs(self) -> tuple[View, ...]: ...


@dataclass(frozen=True)
class Matmul:
    """`out[*b, m, n] = activation(scale * sum(x[*b, m, :] * weight[index[*b], *b, n, :]) + bias[*b, m, n])`.

    Attributes:
        x: `(*batch, M, K)`.
        weight: The layout's buffers, `(stack, *batch, n_tiles, k_tiles, bytes)`. With no layout, one dense
            array `(stack, *batch, N, K)`.
        index: `batch`. Negative entries count from the end. Without it, `stack` is 1.
        flipped: The layout holds `(K, N)`, with its groups along N.
        out: `(*batch, M, N)`, a view of the one output.
    """

    x: View
    layout: Layout | None
    weight: tuple[View, ...]
    flipped: bool
    scale: View | None
    bias: View | None
    index: View | None
    activation: Activation | None
    precision: str
    out: View
    outputs: tuple[View]

    @property
    def inputs(self) -> tuple[View | None, ...]:
        return self.x, *self.weight, self.scale, self.bias, self.index


@dataclass(frozen=True)
class Fused:
    """A formula of `inputs`, which all have one shape, with its reductions over `axes`.

    Attributes:
        accumulator: The dtype in which to compute.
        dtype: The formula's `Maths.dtype`.
        results: Views of the outputs with that same shape. One with each row has stride 0 on `axes`.
    """

    formula: Formula
    inputs: tuple[View | None, ...]
    axes: Shape
    accumulator: str
    dtype: str
    results: tuple[View, ...]
    outputs: tuple[View, ...]


@dataclass(frozen=True)
class Lookup:
    """`table[codes]`, for 256 entries and uint8 codes."""

    table: View
    codes: View
    outputs: tuple[View]

    @property
    def inputs(self) -> tuple[View | None, ...]:
        return self.table, self.codes


@dataclass(frozen=True)
class Decode:
    """`out[*b, *i, :] = weight[*b, rows[*i], :]`, or all `n` rows if there is no `rows`.

    Attributes:
        weight: The layout's buffers, `(*batch, n_tiles, k_tiles, bytes)`.
        rows: Negative entries count from the end.
    """

    layout: Layout
    weight: tuple[View, ...]
    n: int
    rows: View | None
    out: View
    outputs: tuple[View]

    @property
    def inputs(self) -> tuple[View | None, ...]:
        return *self.weight, self.rows


@dataclass(frozen=True)
class Encode:
    """Fields of `scheme` that make `sum(importance[*b, k] * (value[*b, n, k] - x[*b, n, k]) ** 2)` small.

    Attributes:
        x: `(*batch, N, K)`, finite and within what the scheme holds.
        importance: float32 `(*batch, K)`, from 0 to 1. Without it, the kernel may favour large values.
        outputs: Each field of whole groups and blocks, as uint8 `(*batch, N, elements, bytes)`.
    """

    scheme: Scheme
    x: View
    importance: View | None
    outputs: tuple[View, ...]

    @property
    def inputs(self) -> tuple[View | None, ...]:
        return self.x, self.importance


@dataclass(frozen=True)
class Repack:
    """The same `n` rows of one scheme, from one layout's buffers to another's."""

    source: Layout
    target: Layout
    n: int
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
