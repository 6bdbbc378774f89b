"""Ops that reduce axes. Floats accumulate in float32 or wider, however long the axis and whichever it is."""

from functools import partial
from typing import TypeAlias

from arrayops import _dispatch, _formulas
from arrayops._arrays import (
    FLOATS,
    INTEGERS,
    Array,
    DType,
    Shape,
    dtype_name,
    dtype_named,
    namespace_of,
    normalize_axis,
)
from arrayops._dispatch import Call, portable
from arrayops._formulas import Formula
from arrayops._ops.fusing import densely, floating, fuse

Axes: TypeAlias = int | tuple[int, ...] | None


def sum(x: Array, /, *, axis: Axes = None, dtype: DType = None, keepdims: bool = False) -> Array:
    """The sum over `axis`, or over all axes. Integers widen as the standard says, and no terms give 0."""
    return _dispatch.run(_plan, (_formulas.total, axis, keepdims, dtype), x)


def mean(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The mean over `axis`, or over all axes. No terms give NaN."""
    return _dispatch.run(_plan, (_formulas.mean, axis, keepdims, None), x)


def max(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The largest value over `axis`, or over all axes, or NaN if there is one. No terms are a ValueError."""
    return _dispatch.run(_plan, (_formulas.maximum, axis, keepdims, None), x)


def min(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The smallest value over `axis`, or over all axes, or NaN if there is one. No terms are a ValueError."""
    return _dispatch.run(_plan, (_formulas.minimum, axis, keepdims, None), x)


def logsumexp(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))` with no overflow. No terms, or only minus infinity, give minus infinity."""
    return _dispatch.run(_plan, (_formulas.logsumexp, axis, keepdims, None), x)


def normalize_axes(axis: Axes, ndim: int) -> Shape:
    if axis is None:
        return tuple(range(ndim))
    axes = [normalize_axis(a, ndim) for a in (axis if isinstance(axis, tuple) else (axis,))]
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis {axis} names an axis twice")
    return tuple(sorted(axes))


_COMPLEX = ("complex64", "complex128")
# The standard's own function takes the dtypes that the standard allows and our formulas do not.
_STANDARD = {
    _formulas.total: ("sum", (*INTEGERS, "bool", *_COMPLEX)),
    _formulas.mean: ("mean", _COMPLEX),
    _formulas.maximum: ("max", INTEGERS),
    _formulas.minimum: ("min", INTEGERS),
}


def _plan(formula: Formula, axis: Axes, keepdims: bool, dtype: DType, x: Array) -> Call:
    if call := densely(partial(_dispatch.run, _plan, (formula, axis, keepdims, dtype)), x):
        return call
    xp = namespace_of(x)
    shape, axes, given = tuple(x.shape), normalize_axes(axis, x.ndim), dtype_name(x.dtype, xp)
    result = given if dtype is None else dtype_name(dtype, xp)
    name, others = _STANDARD.get(formula, ("", ()))
    if name in ("max", "min") and any(shape[a] == 0 for a in axes):
        raise ValueError(f"{name} of no values: axis {axis} of shape {shape} is empty")
    if result in FLOATS and given in (*FLOATS, *INTEGERS):
        return fuse(formula, (x,), shape, axes, rows=result, keepdims=keepdims)
    if result not in others and given not in others:
        floating(x)
    options = {} if dtype is None else {"dtype": dtype_named(result, xp)}
    return portable(lambda x: xp.asarray(getattr(xp, name)(x, axis=axes, keepdims=keepdims, **options)), x)
