"""Ops that normalise an array along some axes. Results have the dtype of `x`."""

from functools import partial
from typing import Any

from arrayops import _dispatch, _formulas
from arrayops._arrays import Array, accumulator, dtype_of, is_scalar
from arrayops._dispatch import Call
from arrayops._formulas import Formula
from arrayops._ops.fusing import broadcast, densely, floating, fuse
from arrayops._ops.reductions import Axes, normalize_axes


def softmax(x: Array, /, *, axis: Axes = -1, where: Array | None = None) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`.

    Entries where the boolean `where` is false are left out and become 0, even if that is the whole row.
    A row with a NaN or plus infinity, or with only minus infinity, becomes NaN.
    """
    return _dispatch.run(_plan_softmax, (_formulas.softmax, axis), x, where)


def log_softmax(x: Array, /, *, axis: Axes = -1, where: Array | None = None) -> Array:
    """The logarithm of `softmax`, with no underflow."""
    return _dispatch.run(_plan_softmax, (_formulas.log_softmax, axis), x, where)


def exp_sum(x: Array, shift: Array | float, /, *, axis: Axes = -1) -> tuple[Array, Array]:
    """`exp(x - shift)` and its sum along `axis`: the step of a softmax that arrives a chunk at a time.

    `shift` broadcasts against `x`. Minus infinity in `x` gives 0, whatever the shift. The sum drops `axis`
    and is float32 or wider.
    """
    pair: tuple[Array, Array] = _dispatch.run(_plan_exp_sum, (axis,), x, shift)
    return pair


def rms_norm(x: Array, weight: Array | None = None, /, *, eps: float = 1e-6) -> Array:
    """`x / sqrt(mean(x ** 2) + eps) * weight` along the last axis."""
    return _dispatch.run(_plan_norm, (_formulas.rms_norm,), x, weight, eps)


def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, /, *, eps: float = 1e-5
) -> Array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis."""
    return _dispatch.run(_plan_norm, (_formulas.layer_norm,), x, weight, bias, eps)


def _check_fits(x: Array, **operands: Any) -> None:
    for name, operand in operands.items():
        if broadcast(x=x, **{name: operand}) != tuple(x.shape):
            raise ValueError(
                f"{name} of shape {tuple(operand.shape)} does not fit x of shape {tuple(x.shape)}"
            )


def _plan_softmax(formula: Formula, axis: Axes, x: Array, where: Array | None) -> Call:
    if call := densely(partial(_dispatch.run, _plan_softmax, (formula, axis)), x, where):
        return call
    dtype = floating(x)
    if where is not None and dtype_of(where) != "bool":
        raise TypeError(f"where must be boolean, not {dtype_of(where)}")
    _check_fits(x, where=where)
    return fuse(formula, (x, where), tuple(x.shape), normalize_axes(axis, x.ndim), each=dtype)


def _plan_exp_sum(axis: Axes, x: Array, shift: Array | float) -> Call:
    if call := densely(partial(_dispatch.run, _plan_exp_sum, (axis,)), x, shift):
        return call
    dtype = floating(x)
    if not is_scalar(shift):
        floating(shift, "shift")
    shape = broadcast(x=x, shift=shift)
    axes = normalize_axes(axis, len(shape))
    return fuse(_formulas.exp_sum, (x, shift), shape, axes, each=dtype, rows=accumulator(dtype))


def _plan_norm(formula: Formula, x: Array, *others: Any) -> Call:
    if call := densely(partial(_dispatch.run, _plan_norm, (formula,)), x, *others):
        return call
    dtype, (*affine, eps) = floating(x), others
    given = {
        name: operand
        for name, operand in zip(("weight", "bias"), affine, strict=False)
        if operand is not None
    }
    for name, operand in given.items():
        floating(operand, name)
    if not is_scalar(eps):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")
    _check_fits(x, **given)
    return fuse(formula, (x, *others), tuple(x.shape), normalize_axes(-1, x.ndim), each=dtype)
