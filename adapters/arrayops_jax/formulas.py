"""Element-wise, reduction and row ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from arrayops.extend import Array, ArrayMaths, Formula, Fused, Shape, View
from arrayops_jax.op import Axes, Op, Operands, Result, mapped_to, names
from arrayops_jax.primitive import apply

LEFT_TO_XLA = ("multiply", "relu", "leaky_relu")  # Only memory limits these, and XLA can fuse them away.

# XLA has these ready, with true derivatives where ours would be those of a polynomial.
_NATIVE: dict[str, Callable[[Array], Array]] = {
    "erf": lambda x: jnp.where(abs(y := lax.erf(x)) > 1, jnp.sign(y), y),  # On a GPU it can pass 1.
    "gelu": lambda x: jax.nn.gelu(jnp.where(x < -40, -40, x), approximate=False),
}


class _Maths(ArrayMaths):
    def sum(self, x: Array) -> Array:
        return jnp.sum(x, self._axes, keepdims=True)

    def peak(self, x: Array) -> Array:
        """No formula's value depends on which number it subtracts or scales by."""
        return jnp.max(lax.stop_gradient(x), self._axes, keepdims=True)

    def _extreme(self, reduce: Callable[..., Array], x: Array, of_nothing: float) -> Array:
        """On a CPU, XLA's can lose a NaN."""
        return jnp.where(
            jnp.isnan(x).any(self._axes, keepdims=True), jnp.nan, reduce(x, self._axes, keepdims=True)
        )


def evaluate(formula: Formula, dtype: str, axes: Shape, x: Array, *others: Any) -> Any:
    if native := _NATIVE.get(repr(formula)):
        return native(x)
    return formula.apply(_Maths(x, dtype, axes), x, *others)


@dataclass(frozen=True)
class Formulated(Op):
    """The operands have one rank, and results keep the reduced axes.

    Attributes:
        numbers: For each operand, whether it has one value for all elements.
        kinds: Each result's dtype, and whether it has a value for each element rather than each row.
    """

    formula: Formula
    numbers: tuple[bool, ...]
    reduced: Shape
    accumulator: str
    dtype: str
    kinds: tuple[tuple[str, bool], ...]
    kernel: str | None = None

    def _shape(self, xs: Sequence[Any]) -> Shape:
        return tuple(jnp.broadcast_shapes(*(x.shape for x in xs if x is not None)))

    def results(self, xs: Operands) -> list[Result]:
        shape = self._shape(xs)
        kept = tuple(1 if axis in self.reduced else n for axis, n in enumerate(shape))
        return [Result(shape if each else kept, dtype) for dtype, each in self.kinds]

    def axes(self, xs: Operands) -> Axes:
        labels = names("a", len(self._shape(xs)))
        return Axes(
            [labels] * len(xs),
            [labels] * len(self.kinds),
            range(len(xs)),
            tuple(labels[axis] for axis in self.reduced),
        )

    def definition(self, *xs: Array | None) -> list[Array]:
        def widened(x: Array, number: bool) -> Array:
            x = x if x.dtype == bool else x.astype(self.accumulator)
            return x if number else jnp.broadcast_to(x, self._shape(xs))

        operands = [None if x is None else widened(x, n) for x, n in zip(xs, self.numbers, strict=True)]
        terms = evaluate(self.formula, self.dtype, self.reduced, *operands)
        pairs = zip(terms if isinstance(terms, tuple) else [terms], self.kinds, strict=True)
        return [term.astype(dtype) for term, (dtype, _) in pairs]

    def problem(self, views: Sequence[View | None], outputs: tuple[View, ...]) -> Fused | None:
        if repr(self.formula) in LEFT_TO_XLA:
            return None
        shape = self._shape(views)
        inputs = tuple(
            v and v.broadcast_to(shape)._replace(number=n) for v, n in zip(views, self.numbers, strict=True)
        )
        results = tuple(view.broadcast_to(shape) for view in outputs)
        return Fused(self.formula, inputs, self.reduced, self.accumulator, self.dtype, results, outputs)

    def batched(self, xs: Operands, dims: Sequence[int | None]) -> tuple[list[Array], list[int]]:
        numbers = tuple(number and dim is None for number, dim in zip(self.numbers, dims, strict=True))
        op = replace(self, numbers=numbers, reduced=tuple(axis + 1 for axis in self.reduced))
        return apply(op, *(mapped_to(0, x, dim) for x, dim in zip(xs, dims, strict=True))), [0] * len(
            self.kinds
        )
