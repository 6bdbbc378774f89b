"""Runs a formula: on a kernel that fuses it, or else on the operands' own library."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from arrayops import _dispatch
from arrayops._arrays import (
    Array,
    Shape,
    accumulator,
    cast,
    constant,
    dtype_name,
    float_name,
    is_number,
    namespace_of,
)
from arrayops._dispatch import Call, portable
from arrayops._formulas import FORMULAS, Formula, Term, width
from arrayops._operands import namespace_for
from arrayops._ops import chunked
from arrayops._ops.decoding import dequantize
from arrayops._problems import Fused, View, find_kernel, operand_view
from arrayops._quantized import QuantizedArray

_SUMMED_AT_ONCE = 32  # Terms that can be added one by one in float32 within a millionth.


class ArrayMaths:
    """`RowMaths` on an Array API library, for arrays like `like`."""

    def __init__(self, like: Array, dtype: str, axes: Shape = ()) -> None:
        self.dtype, self._xp, self._like, self._axes = dtype, namespace_of(like), like, axes
        xp = self._xp
        self.where, self.copysign, self.log, self.tanh = xp.where, xp.copysign, xp.log, xp.tanh
        self.exp, self.decay, self.decay_m1 = xp.exp, xp.exp, xp.expm1

    def sqrt(self, x: Term) -> Term:
        return self._xp.sqrt(x)

    def max(self, x: Term) -> Term:
        return self._extreme(self._xp.max, x, -np.inf)

    def min(self, x: Term) -> Term:
        return self._extreme(self._xp.min, x, np.inf)

    peak = max

    def mean(self, x: Term) -> Term:
        return self.sum(x) / prod(x.shape[axis] for axis in self._axes)

    def sum(self, x: Term) -> Term:
        """In rounds of short sums, since libraries add along some axes one term at a time."""
        xp, shape = self._xp, tuple(1 if axis in self._axes else n for axis, n in enumerate(x.shape))
        kept = [axis for axis in range(x.ndim) if axis not in self._axes]
        rows, n = prod(shape), prod(x.shape[axis] for axis in self._axes)
        x = xp.reshape(xp.permute_dims(x, (*kept, *self._axes)), (rows, n))
        while (n := x.shape[1]) > _SUMMED_AT_ONCE:
            runs = n // _SUMMED_AT_ONCE
            head = xp.reshape(x[:, : runs * _SUMMED_AT_ONCE], (rows, runs, _SUMMED_AT_ONCE))
            x = xp.concat(
                [xp.sum(head, axis=2), xp.sum(x[:, runs * _SUMMED_AT_ONCE :], axis=1, keepdims=True)], axis=1
            )
        return xp.reshape(xp.sum(x, axis=1), shape)

    def _extreme(self, reduce: Callable[..., Array], x: Term, of_nothing: float) -> Term:
        if any(x.shape[axis] == 0 for axis in self._axes):
            return self.sum(x) + of_nothing
        return reduce(x, axis=self._axes, keepdims=True)


def densely(op: Callable[..., Any], *operands: Any) -> Call | None:
    """If some operands are quantized arrays or NumPy scalars, a call of `op` with dense arrays for them."""
    if not any(isinstance(x, QuantizedArray | np.generic) for x in operands):
        return None
    alone = not any(hasattr(x, "shape") and not isinstance(x, np.generic) for x in operands)

    def dense(x: Any, first: bool) -> Any:
        if isinstance(x, np.generic):
            return np.asarray(x) if alone and first else x.item()
        return dequantize(x) if isinstance(x, QuantizedArray) else x

    return lambda *operands: op(*(dense(x, i == 0) for i, x in enumerate(operands)))


def floating(x: Array, argument: str = "x") -> str:
    """The dtype of an array that must be floating-point."""
    xp = namespace_of(x)
    return float_name(x.dtype, xp, argument)


def broadcast(**operands: Any) -> Shape:
    shapes = {name: tuple(x.shape) for name, x in operands.items() if hasattr(x, "shape")}
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        named = " and ".join(f"{name} of shape {shape}" for name, shape in shapes.items())
        raise ValueError(f"{named} do not broadcast") from None


def fuse(
    formula: Formula,
    operands: Sequence[Any],
    shape: Shape,
    axes: Shape = (),
    *,
    each: str | None = None,
    rows: str | None = None,
    keepdims: bool = False,
) -> Call:
    """A call of `formula` on checked operands that broadcast to `shape`, reducing over `axes`.

    Its results are one with each element, of dtype `each`, and then one with each row, of dtype `rows`.
    """
    arrays = [x for x in operands if x is not None and not is_number(x)]
    xp, views = namespace_for(*arrays), [None if x is None else operand_view(x) for x in operands]
    spread = tuple(view and view.broadcast_to(shape) for view in views)
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    results, outputs = [], []
    if each:
        outputs.append(View.contiguous(shape, each, like=next(v for v in spread if v and not v.number)))
        results.append(outputs[0])
    if rows:
        dropped = tuple(n for axis, n in enumerate(shape) if axis not in axes)
        outputs.append(View.contiguous(kept if keepdims else dropped, rows))
        results.append(View.contiguous(kept, rows).broadcast_to(shape))
    finest = max((view.dtype for view in outputs), key=width)
    wide = accumulator(finest, *([] if each else [dtype_name(x.dtype, xp) for x in arrays]))
    if launch := find_kernel(
        Fused(formula, spread, axes, wide, finest, tuple(results), tuple(outputs)), arrays[0]
    ):
        return launch
    if chunked.is_chunked(arrays[0]):
        return partial(chunked.formula, _plan_chunk, formula, shape, axes, each, rows, keepdims, wide)

    def definition(*operands: Any) -> Any:
        like = next(x for x in operands if x is not None and not is_number(x))
        terms = formula.apply(
            ArrayMaths(like, finest, axes), *(_widen(x, like, shape, wide) for x in operands)
        )
        pairs = zip(terms if isinstance(terms, tuple) else (terms,), outputs, strict=True)
        values = [cast(xp.reshape(xp.asarray(term), view.shape), view.dtype) for term, view in pairs]
        return values[0] if len(values) == 1 else tuple(values)

    return portable(definition, arrays[0])


def _plan_chunk(
    name: str, axes: Shape, each: str | None, rows: str | None, keepdims: bool, *operands: Any
) -> Call:
    shape = np.broadcast_shapes(*(x.shape for x in operands if hasattr(x, "shape")))
    if any(isinstance(x, np.generic) for x in operands):  # A chunk with no axes may be a NumPy scalar.
        call = partial(_dispatch.run, _plan_chunk, (name, axes, each, rows, keepdims))
        return lambda *operands: call(*(np.asarray(x) if isinstance(x, np.generic) else x for x in operands))
    return fuse(FORMULAS[name], operands, shape, axes, each=each, rows=rows, keepdims=keepdims)


def _widen(x: Any, like: Array, shape: Shape, dtype: str) -> Array | None:
    xp = namespace_of(like)
    if is_number(x):
        return constant(np.asarray(x, dtype), like=like)
    if x is None:
        return None
    return xp.broadcast_to(x if dtype_name(x.dtype, xp) == "bool" else cast(x, dtype), shape)
