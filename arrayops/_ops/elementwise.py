"""Functions of each element. Narrow floats are computed in float32 and rounded once."""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from arrayops import _dispatch, _formulas
from arrayops._arrays import DTYPES, FLOATS, Array, dtype_name, is_scalar, namespace_of, promote
from arrayops._dispatch import Call, portable
from arrayops._formulas import Activation, Formula
from arrayops._indices import gather
from arrayops._operands import namespace_for
from arrayops._ops.fusing import broadcast, densely, floating, fuse
from arrayops._problems import Lookup, View, find_kernel, view_of


def sigmoid(x: Array, /) -> Array:
    """`1 / (1 + exp(-x))`, accurate in both tails."""
    return _dispatch.run(_plan, (_formulas.sigmoid,), x)


def tanh(x: Array, /) -> Array:
    """The hyperbolic tangent, of real or complex numbers."""
    return _dispatch.run(_plan, (_formulas.tanh,), x)


def erf(x: Array, /) -> Array:
    """The error function."""
    return _dispatch.run(_plan, (_formulas.erf,), x)


def relu(x: Array, /) -> Array:
    """`max(x, 0)`. A NaN stays."""
    return _dispatch.run(_plan, (_formulas.relu,), x)


def leaky_relu(x: Array, /, *, negative_slope: float = 0.01) -> Array:
    """`x * negative_slope` where `x` is negative, and otherwise `x`."""
    return _dispatch.run(_plan, (_formulas.leaky_relu,), x, negative_slope)


def silu(x: Array, /) -> Array:
    """`x * sigmoid(x)`, which is 0 at minus infinity."""
    return _dispatch.run(_plan, (_formulas.silu,), x)


def gelu(x: Array, /, *, approximate: bool = False) -> Array:
    """`x * Φ(x)`, where Φ is the normal distribution function, or its usual approximation by tanh."""
    return _dispatch.run(_plan, (_gelu(approximate),), x)


def multiply(x1: Array | complex, x2: Array | complex, /) -> Array:
    """`x1 * x2`. One may be a number, which leaves the array's dtype as it is, float16 included."""
    return _dispatch.run(_plan_multiply, (), x1, x2)


def lookup(table: Array, codes: Array, /) -> Array:
    """`table[codes]`, for a table of 256 entries of any dtype and uint8 codes."""
    return _dispatch.run(_plan_lookup, (), table, codes)


def _gelu(approximate: bool) -> Formula:
    if approximate not in (True, False):  # PyTorch's "none" would count as true.
        raise TypeError(f"approximate must be True or False, not {approximate!r}")
    return _formulas.gelu_by_tanh if approximate else _formulas.gelu


_ACTIVATIONS: dict[Callable[..., Any], Callable[..., Activation]] = {
    sigmoid: lambda: Activation(_formulas.sigmoid),
    tanh: lambda: Activation(_formulas.tanh),
    erf: lambda: Activation(_formulas.erf),
    relu: lambda: Activation(_formulas.relu),
    silu: lambda: Activation(_formulas.silu),
    leaky_relu: lambda negative_slope: Activation(_formulas.leaky_relu, (float(negative_slope),)),
    gelu: lambda approximate: Activation(_gelu(approximate)),
}


def activation_key(function: Callable[..., Any]) -> Any:
    """Equal for equal partials, so that they share a plan."""
    if isinstance(function, partial) and not function.args:
        return function.func, *function.keywords.items()
    return function


def as_activation(key: Any) -> Activation:
    """What an `activation_key` stands for."""
    function, *options = key if isinstance(key, tuple) and key else (key,)
    function = inspect.unwrap(function)  # As `jax.jit(silu)` has it.
    if function not in _ACTIVATIONS:
        names = ", ".join(known.__name__ for known in _ACTIVATIONS)
        raise TypeError(f"activation must be one of arrayops' {names}, or a partial of one, not {function!r}")
    arguments = inspect.signature(function).bind(None, **dict(options))
    arguments.apply_defaults()
    return _ACTIVATIONS[function](**arguments.kwargs)


def _plan(formula: Formula, x: Array, *slope: float) -> Call:
    if call := densely(partial(_dispatch.run, _plan, (formula,)), x, *slope):
        return call
    xp = namespace_of(x)
    if slope and not is_scalar(slope[0]):
        raise TypeError(f"negative_slope must be a number, not {type(slope[0]).__name__}")
    if formula is _formulas.tanh and dtype_name(x.dtype, xp).startswith("complex"):
        return portable(xp.tanh, x)
    return fuse(formula, (x, *slope), tuple(x.shape), each=floating(x))


def _plan_multiply(x1: Any, x2: Any) -> Call:
    scalars = [isinstance(x, np.generic) for x in (x1, x2)]
    if scalars[1] and (scalars[0] or not hasattr(x1, "dtype")):  # NumPy's elements stand for 0-d arrays.
        return lambda x1, x2: multiply(np.asarray(x1) if scalars[0] else x1, np.asarray(x2))
    if call := densely(multiply, x1, x2):
        return call
    arrays = [x for x in (x1, x2) if not isinstance(x, int | float | complex)] or [x1]
    for x in arrays:
        namespace_of(x)
    xp, shape = namespace_for(*arrays), broadcast(x1=x1, x2=x2)
    names = [dtype_name(x.dtype, xp) for x in [x for x in arrays if not is_scalar(x)] or arrays]
    if set(names) <= set(FLOATS) and not any(
        "complex" in str(getattr(x, "dtype", type(x))) for x in (x1, x2)
    ):
        return fuse(_formulas.multiply, (x1, x2), shape, each=promote(*names))
    product = xp.multiply if len(arrays) == 2 else operator.mul  # PyTorch's `*` ignores a 0-d array's dtype.
    return portable(lambda x1, x2: xp.asarray(product(x1, x2)), arrays[0])


def _plan_lookup(table: Array, codes: Array) -> Call:
    if call := densely(lookup, table, codes):
        return call
    namespace_of(codes)
    xp = namespace_for(table, codes)
    if tuple(table.shape) != (256,):
        raise ValueError(f"table must have 256 entries, one for each code, not shape {tuple(table.shape)}")
    if dtype_name(codes.dtype, xp) != "uint8":
        raise TypeError(f"codes must be uint8, not {dtype_name(codes.dtype, xp)}")
    entries, view = view_of(table), view_of(codes)
    if entries.dtype in DTYPES:
        out = View.contiguous(view.shape, entries.dtype, like=view)
        if launch := find_kernel(Lookup(entries, view, (out,)), codes):
            return launch
    return portable(lambda table, codes: gather(table, codes, 0), table)
