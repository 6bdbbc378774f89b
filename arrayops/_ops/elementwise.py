"""Functions of each element."""

import numpy as np

from arrayops._arrays import Array, accumulator, cast, float_name, namespace_of
from arrayops._ops.decoding import dequantize


@np.errstate(all="ignore")
def silu(x: Array, /) -> Array:
    """`x * sigmoid(x)`."""
    x = dequantize(x)
    xp = namespace_of(x)
    dtype = float_name(x.dtype, xp, "x")
    x = cast(x, accumulator(dtype))
    return cast(x / (1 + xp.exp(-x)), dtype)
