"""Dense rows from a quantized array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from arrayops.extend import Array, Decode, Layout, View, rows_of, values_of
from arrayops_jax.op import Axes, Op, Result, mapped, names
from arrayops_jax.primitive import apply


def matrix_of(layout: Layout, padding: tuple[int, int], buffer: Any) -> tuple[int, int]:
    """The stored shape."""
    return buffer.shape[-3] * layout.rows - padding[0], buffer.shape[-2] * layout.scheme.span - padding[1]


def unfolded(buffers: Sequence[Any]) -> list[Array]:
    """XLA would decode a constant while it compiles, and keep the dense matrix."""
    return list(lax.optimization_barrier(tuple(buffers)))


@dataclass(frozen=True)
class Rows(Op):
    """The operands are the buffers, and then the rows to take, or None for all."""

    layout: Layout
    padding: tuple[int, int]
    dtype: str
    kernel: str | None = None

    def results(self, xs: Sequence[Any]) -> list[Result]:
        (n, k), rows = matrix_of(self.layout, self.padding, xs[0]), xs[-1]
        return [Result((*xs[0].shape[:-3], *((n,) if rows is None else rows.shape), k), self.dtype)]

    def axes(self, xs: Sequence[Any]) -> Axes:
        batch, chosen = names("b", xs[0].ndim - 3), ("n",) if xs[-1] is None else names("i", xs[-1].ndim)
        buffers = [(*batch, "n", "k", None)] * (len(xs) - 1)
        return Axes(
            [*buffers, chosen], [(*batch, *chosen, "k")], range(len(xs)), () if xs[-1] is None else ("n",)
        )

    def definition(self, *xs: Array | None) -> list[Array]:
        stored = self.layout, unfolded(xs[:-1]), *matrix_of(self.layout, self.padding, xs[0])
        return [(values_of(*stored) if xs[-1] is None else rows_of(*stored, xs[-1])).astype(self.dtype)]

    def problem(self, views: Sequence[Any], outputs: tuple[View, ...]) -> Decode:
        n = matrix_of(self.layout, self.padding, views[0])[0]
        return Decode(self.layout, tuple(views[:-1]), n, views[-1], outputs[0], (outputs[0],))

    def batched(self, xs: Sequence[Any], dims: Sequence[int | None]) -> tuple[list[Array], list[int]]:
        *buffers, rows = (
            x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(xs, dims, strict=True)
        )
        if all(dim is None for dim in dims[:-1]):
            return apply(self, *buffers, rows), [buffers[0].ndim - 3]
        if dims[-1] is None and None not in dims[:-1]:
            return apply(self, *buffers, rows), [0]
        return mapped(self.definition, xs, dims)
