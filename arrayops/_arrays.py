"""Small things that every op needs from an Array API library: namespaces, dtypes, axes and constants."""

import importlib
import operator
from numbers import Real
from typing import Any, TypeAlias

import array_api_compat
import numpy as np

from arrayops._adapters import Array as Array
from arrayops._adapters import Namespace as Namespace
from arrayops._adapters import Shape as Shape
from arrayops._libraries import adapter_of, library_name
from arrayops._libraries import namespace_of as namespace_of

DType: TypeAlias = Any

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = (*FLOATS, *INTEGERS, "bool", "complex64", "complex128")


def is_number(x: object) -> bool:
    """Whether `x` is a real Python or NumPy scalar."""
    return isinstance(x, Real) or (isinstance(x, np.generic) and x.dtype.name == "bfloat16")


def is_scalar(x: Any) -> bool:
    """Whether `x` is a number, or the 0-d array that a framework has made of one."""
    return is_number(x) or (getattr(x, "ndim", None) == 0 and adapter_of(x).is_weak(x))


def known(x: Array | int, *, wait: bool = False) -> Array | None:
    """A number, or an array whose values can be looked at now. It is None for one that is traced or lazy."""
    return x if is_number(x) else adapter_of(x).known(x, wait=wait)


def common_namespace(*arrays: Array) -> Namespace:
    """The namespace of dense `arrays`, which must be of one framework and on one device."""
    places = [(namespace_of(x), adapter_of(x).place(x)) for x in arrays]
    first = next((place for place in places if place[1] is not None), places[0])
    for place in places:
        if place[0] is not first[0] or place[1] not in (None, first[1]):
            names = (library_name(xp) + (f" on {on}" if on else "") for xp, on in (first, place))
            error = ValueError if place[0] is first[0] else TypeError
            raise error(f"operands are in different places, {' and '.join(names)}: move one with `to_device`")
    return first[0]


def dtype_name(dtype: DType, xp: Namespace) -> str:
    """The name that `dtype` has in every library, such as "float32"."""
    if isinstance(dtype, np.dtype):
        return str(dtype.type.__name__) if dtype.type.__name__ in DTYPES else dtype.name
    if isinstance(dtype, str):
        return dtype
    if isinstance(dtype, type):
        return np.dtype(dtype).name
    for name in DTYPES:
        if hasattr(xp, name) and getattr(xp, name) == dtype:
            return name
    raise TypeError(f"{dtype!r} is not a dtype of {xp.__name__}")


def dtype_of(x: Array) -> str:
    """`dtype_name` for a dense array."""
    xp = namespace_of(x)
    return dtype_name(x.dtype, xp)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy's and CuPy's dtype. Importing ml_dtypes takes 0.4 s, so only its own types pay for that."""
    if name.startswith(("bfloat", "float8")):
        scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), name)
        return np.dtype(scalar)
    return np.dtype(name)


def dtype_named(name: str, xp: Namespace) -> DType:
    """The inverse of `dtype_name`."""
    if array_api_compat.is_numpy_namespace(xp) or array_api_compat.is_cupy_namespace(xp):
        return numpy_dtype(name)
    if not hasattr(xp, name):
        raise TypeError(f"{xp.__name__} has no dtype {name}")
    return getattr(xp, name)


def float_name(dtype: DType, xp: Namespace, argument: str) -> str:
    """`dtype_name` for an argument that must be floating-point."""
    name = dtype_name(dtype, xp)
    if name not in FLOATS:
        raise TypeError(f"{argument} must be {', '.join(FLOATS[:-1])} or {FLOATS[-1]}, not {name}")
    return name


def promote(*names: str) -> str:
    """The narrowest floating-point dtype that holds each of these."""
    return names[0] if len(set(names)) == 1 else accumulator(*names)


def accumulator(*names: str) -> str:
    """The dtype in which to compute with these."""
    return "float64" if "float64" in names else "float32"


def cast(x: Array, name: str) -> Array:
    """`x` in the named dtype, with no copy if it has that one."""
    xp = namespace_of(x)
    return xp.astype(x, dtype_named(name, xp), copy=False)


def reinterpret(x: Array, name: str) -> Array:
    """The bytes of the last axis as the named dtype. The standard has no way, so some go through NumPy."""
    xp = namespace_of(x)
    flat = xp.reshape(x, (-1,))
    if hasattr(flat, "view"):
        flat = xp.asarray(flat, copy=True).view(dtype_named(name, xp))
    else:
        flat = constant(np.array(np.from_dlpack(flat, device="cpu")).view(name), like=x)
    return xp.reshape(flat, (*x.shape[:-1], x.shape[-1] * itemsize(dtype_of(x)) // itemsize(name)))


def itemsize(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip("abcdefghijklmnopqrstuvwxyz")) // 8


def normalize_axis(axis: int, ndim: int) -> int:
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim)
    return axis % ndim


def broadcasts_to(shape: Shape, full: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(n in (1, size) for n, size in pairs)


def along(axis: int, key: object) -> tuple[Any, ...]:
    """An index that applies `key` to one axis."""
    if axis < 0:
        return (..., key, *[slice(None)] * (-1 - axis))
    return (*[slice(None)] * axis, key, ...)


def constant(values: Any, *, like: Array) -> Array:
    """Host `values` beside the array `like`."""
    return adapter_of(like).constant(values, namespace_of(like), like)


def at_once(like: Array, count: int, cached: int, each: int) -> int:
    """How many of `count` runs of `each` elements to take together, where a CPU would take `cached`."""
    adapter = adapter_of(like)
    return max(1, count if adapter.fuses else adapter.piece * cached // max(1, each))


def runs_of(count: int, step: int) -> list[slice]:
    """An axis cut every `step` entries. An empty axis is one run, so that there is something to join."""
    return [slice(start, min(start + step, count)) for start in range(0, max(1, count), step)]


def pad(x: Array, size: int, *, axis: int, zeros: bool = False) -> Array:
    """`x`, grown to `size` along `axis` with copies of its last entry, or with zeros."""
    xp, shape = namespace_of(x), list(x.shape)
    shape[axis] = size - shape[axis]
    if shape[axis] == 0:
        return x
    edge = x[along(axis, slice(-1, None))]
    return xp.concat([x, xp.broadcast_to(xp.zeros_like(edge) if zeros else edge, tuple(shape))], axis=axis)
