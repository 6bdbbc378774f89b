"""Matrix products, with their fused scale, bias and activation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import lax

from arrayops.extend import (
    FLOATS,
    Activation,
    Array,
    Layout,
    Matmul,
    Shape,
    View,
    accumulator,
    blank,
    in_range,
    values_of,
)
from arrayops_jax.decoding import matrix_of, unfolded
from arrayops_jax.formulas import evaluate
from arrayops_jax.op import Axes, Op, Operands, Result, mapped, mapped_to, names
from arrayops_jax.primitive import apply

_SLAB = 1 << 22  # Weights that the portable lowering decodes at a time, which keep an accelerator busy,
_LEAST_SLABS = 8  # and the fewest slabs, so that even a small dense weight never exists.
_SHORT_SUM = 2048  # Terms that one chain of float32 additions sums within the error bound.
_LIFT = 2.0**60  # For rows of tiny activations, since XLA flushes subnormal products to zero.


@dataclass(frozen=True)
class Product(Op):
    """The operands are those of a `Matmul` problem, with a size of 1 wherever that has a stride of 0."""

    layout: Layout | None
    padding: tuple[int, int]
    flipped: bool
    activation: Activation | None
    precision: str
    dtype: str
    plain: bool = False  # Quantized, and with no scale, bias or activation.
    kernel: str | None = None

    def _batch(self, xs: Sequence[Any]) -> Shape:
        x, weight, *_, bias, index = xs
        rank = len(x.shape) - 2
        shapes = [a.shape[:rank] for a in (x, bias, index) if a is not None]
        return tuple(jnp.broadcast_shapes(weight.shape[1 : 1 + rank], *shapes))

    def _wide(self, xs: Sequence[Any]) -> str:
        dtypes = self.dtype, xs[0].dtype.name, xs[1].dtype.name
        return accumulator(*dtypes) if self.dtype in FLOATS else "int32"

    def results(self, xs: Sequence[Any]) -> list[Result]:
        x, weight = xs[:2]
        n = matrix_of(self.layout, self.padding, weight)[self.flipped] if self.layout else weight.shape[-2]
        return [Result((*self._batch(xs), x.shape[-2], n), self.dtype)]

    def axes(self, xs: Sequence[Any]) -> Axes:
        batch, labels = names("b", xs[0].ndim - 2), ("k", "n") if self.flipped else ("n", "k")
        stored = [None if padding else label for label, padding in zip(labels, self.padding, strict=True)]
        n, k = (label if label in stored else None for label in "nk")
        weights, result = [(None, *batch, *stored, None)[: xs[1].ndim]] * (len(xs) - 4), (*batch, "m", n)
        return Axes(
            [(*batch, "m", k), *weights, (), result, batch],
            [result],
            (1, 0, len(xs) - 1, len(xs) - 2),
            ("k",),
        )

    def definition(self, *xs: Any) -> list[Array]:
        x, *weight, scale, bias, index = xs
        wide, valid = self._wide(xs), None
        narrow = not self.layout and x.dtype == weight[0].dtype == self.dtype  # Tensor cores can take these.
        x = x if narrow and self.dtype in FLOATS else x.astype(wide)
        if index is not None:
            index, valid = in_range(index, len(weight[0]))
        if self.layout:
            lift = jnp.where(abs(x).max(-1, keepdims=True) < 1 / _LIFT, _LIFT, 1).astype(wide)
            y = self._by_slabs(self.layout, x * lift, weight, index) / lift
        else:
            y = _dot(x, _selected(weight[0], index).mT, wide)
        return [self._finished(y if valid is None else blank(y, valid, 2), scale, bias)]

    def _finished(self, y: Array, scale: Array | None, bias: Array | None) -> Array:
        y = y if scale is None else y * scale.astype(y.dtype)
        y = y if bias is None else y + bias.astype(y.dtype)
        if self.activation:
            y = evaluate(self.activation.formula, self.dtype, (), y, *self.activation.constants)
        return y.astype(self.dtype)

    def _by_slabs(self, layout: Layout, x: Array, buffers: Sequence[Array], index: Array | None) -> Array:
        """In a loop, since XLA would be free to decode all the slabs of an unrolled one first."""
        (n, k), tiles, buffers = (
            matrix_of(layout, self.padding, buffers[0]),
            buffers[0].shape[-3],
            unfolded(buffers),
        )
        matrices = prod(jnp.broadcast_shapes(buffers[0].shape[1:-3], () if index is None else index.shape))
        step = max(1, min(_SLAB // (matrices * layout.rows * k), tiles // _LEAST_SLABS))
        count = (tiles - 1) // step  # Whole slabs, before the last.

        def part(first: Any, size: int, rows: int) -> Array:
            slab = [_selected(lax.dynamic_slice_in_dim(b, first, size, b.ndim - 3), index) for b in buffers]
            values = values_of(layout, slab, rows, k)
            if self.flipped:
                return _dot(lax.dynamic_slice_in_dim(x, first * layout.rows, rows, x.ndim - 1), values)
            return _dot(x, values.mT)

        last = part(count * step, tiles - count * step, n - count * step * layout.rows)
        if not count:
            return last
        if self.flipped:
            return lax.fori_loop(0, count, lambda i, y: y + part(i * step, step, step * layout.rows), last)
        parts = jnp.moveaxis(
            lax.map(lambda i: part(i * step, step, step * layout.rows), jnp.arange(count)), 0, -2
        )
        return jnp.concat([parts.reshape(*last.shape[:-1], -1), last], axis=-1)

    def problem(self, views: Sequence[Any], outputs: tuple[View, ...]) -> Matmul | None:
        (x, *weight, scale, bias, index), (out,), batch = views, outputs, self._batch(views)
        if is_outer(self.layout, x):
            return None
        return Matmul(
            x=x.broadcast_to((*batch, *x.shape[-2:])),
            layout=self.layout,
            weight=tuple(w.broadcast_to((w.shape[0], *batch, *w.shape[1 + len(batch) :])) for w in weight),
            flipped=self.flipped,
            scale=scale,
            bias=bias and bias.broadcast_to(out.shape),
            index=index and index.broadcast_to(batch),
            activation=self.activation,
            precision=self.precision,
            out=out,
            outputs=(out,),
        )

    def batched(self, xs: Operands, dims: Sequence[int | None]) -> tuple[list[Array], list[int]]:
        if dims[-3] is not None or len({dim is None for dim in dims[1:-3]}) > 1:
            return mapped(self.differentiable if dims[-3] is not None else self.definition, xs, dims)
        places = [0, *[1] * (len(xs) - 4), None, 0, 0]
        operands = (
            x if axis is None else mapped_to(axis, x, dim)
            for axis, x, dim in zip(places, xs, dims, strict=True)
        )
        return apply(self, *operands), [0]

    def differentiable(self, *xs: Any) -> list[Array]:
        """A quantized product is linear, and the rest is in JAX's own operations."""
        if not self.layout:
            return self.definition(*xs)
        *factors, scale, bias, index = xs
        (y,) = apply(
            replace(self, activation=None, dtype=self._wide(xs), plain=True), *factors, None, None, index
        )
        return [self._finished(y, scale, bias)]

    @property
    def linear(self) -> bool:
        return self.plain

    def tangent(self, change: Array, xs: Operands) -> Array:
        return apply(replace(self, precision="full", kernel=None), change, *xs[1:])[0]

    def transposed(self, cotangent: Array, xs: Sequence[Any]) -> Array:
        x = xs[0]
        op = replace(self, flipped=not self.flipped, precision="full", dtype=self._wide(xs), kernel=None)
        (change,) = apply(op, cotangent, *xs[1:])
        broadcast = [axis for axis, n in enumerate(x.shape) if n != change.shape[axis]]
        return change.sum(broadcast, keepdims=True).astype(x.dtype)

    @property
    def strided(self) -> Sequence[int]:
        return () if self.layout else (1,)

    @property
    def packed(self) -> bool:
        return self.layout is not None


def is_outer(layout: Layout | None, x: View) -> bool:
    """A dense product with no sum is element-wise, so XLA can fuse it."""
    return layout is None and x.shape[-1] == 1


def _dot(a: Array, b: Array, dtype: str | None = None) -> Array:
    """XLA adds the terms of a product with a vector one by one, and in blocks once it has a second row."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if a.dtype == "float32" and isinstance(k, int) and k > _SHORT_SUM:
        if m == 1:
            return _dot(jnp.concat([a, jnp.zeros_like(a)], axis=-2), b, dtype)[..., :1, :]
        if n == 1:
            return _dot(a, jnp.concat([b, jnp.zeros_like(b)], axis=-1), dtype)[..., :1]
    return jnp.matmul(a, b.astype(a.dtype), precision=lax.Precision.HIGHEST, preferred_element_type=dtype)


def _selected(stack: Array, index: Array | None) -> Array:
    if index is None:
        return stack[0]
    return jnp.take_along_axis(stack, lax.expand_dims(index, [0, *range(1 + index.ndim, stack.ndim)]), 0)[0]
