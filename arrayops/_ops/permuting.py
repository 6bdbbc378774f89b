"""Arrays whose stored columns are in another order, as GPTQ's act-order leaves them.

Kernels see only the stored order. It is the dense side of an op that is rearranged.
"""

import numpy as np

from arrayops._arrays import Array, Shape, known, namespace_of
from arrayops._libraries import adapter_of
from arrayops._quantized import QuantizedArray


def in_order(x: Array, order: Array, axis: int, inner: int) -> Array:
    """`take` along `axis`, one of the last `inner`. The other axes of `order` broadcast with the rest."""
    xp, x = namespace_of(x), adapter_of(x).unsharded(x, axis)
    if order.ndim == 1:
        return xp.take(x, order, axis=x.ndim + axis)
    lined: Shape = (*order.shape[:-1], *(order.shape[-1] if i == axis else 1 for i in range(-inner, 0)))
    shape = np.broadcast_shapes(tuple(x.shape), lined)
    indices = xp.broadcast_to(xp.reshape(order, lined), shape)
    return xp.take_along_axis(xp.broadcast_to(x, shape), indices, axis=len(shape) + axis)


def inverse(order: Array) -> Array:
    return namespace_of(order).argsort(order, axis=-1)


def check_same_order(op: str, a: Array | None, b: Array | None) -> Array | None:
    """Rows of one matrix share an order. Where that cannot be checked now, it gives the flag to look at."""
    if a is None or b is None or a is b:
        return None
    same = namespace_of(a).all(a == b)
    if (seen := known(same, wait=True)) is not None and not bool(seen):
        raise ValueError(f"{op} cannot mix rows whose columns are permuted differently: `dequantize` first")
    return same if seen is None else None


def spoilt_unless(same: Array | None, q: QuantizedArray) -> QuantizedArray:
    """With NaN for every value, if a check that had to wait fails."""
    if same is None:
        return q
    xp, (codes, scales) = namespace_of(same), q._tiles
    return q._retiled([codes, xp.where(same, scales, xp.full_like(scales, 0xFF))])
