"""Ops that normalise an array along one axis."""

from arrayops._arrays import Array, accumulator, cast, float_name, normalize_axis
from arrayops._dispatch import quietly
from arrayops._ops.decoding import dequantize
from arrayops._quantized import namespace_for


def softmax(x: Array, /, *, axis: int = -1, where: Array | None = None) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`, over the entries that `where` keeps. The others are 0."""
    x = dequantize(x)
    xp = namespace_for(x, where)
    dtype, axis = float_name(x.dtype, xp, "x"), normalize_axis(axis, x.ndim)

    def definition(x: Array) -> Array:
        x = x if where is None else xp.where(where, x, -xp.inf)
        weights = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
        weights = weights / xp.sum(weights, axis=axis, keepdims=True)
        return cast(weights if where is None else xp.where(where, weights, 0.0), dtype)

    return quietly(definition)(cast(x, accumulator(dtype))) if x.shape[axis] else xp.asarray(x, copy=True)


def rms_norm(x: Array, weight: Array | None = None, /, *, eps: float = 1e-6) -> Array:
    """`x / sqrt(mean(x ** 2) + eps) * weight` along the last axis."""
    x = dequantize(x)
    xp = namespace_for(x, weight)
    dtype = float_name(x.dtype, xp, "x")
    x = cast(x, accumulator(dtype))
    x = x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + eps)
    return cast(x if weight is None else x * cast(weight, accumulator(dtype)), dtype)
