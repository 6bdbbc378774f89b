"""Small things that every op needs from an Array API library: namespaces, dtypes, axes and constants."""

import importlib
import operator
from numbers import Real
from typing import Any, TypeAlias

import array_api_compat
import numpy as np

Array: TypeAlias = Any
DType: TypeAlias = Any
Namespace: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = (*FLOATS, *INTEGERS, "bool", "complex64", "complex128")

_namespaces: dict[type, Namespace] = {}


def is_number(x: object) -> bool:
    """Whether `x` is a real Python or NumPy scalar."""
    return isinstance(x, Real) or (isinstance(x, np.generic) and x.dtype.name == "bfloat16")


def namespace_of(x: Array, *_: Array) -> Namespace:
    """The namespace of dense arrays that are known to belong together."""
    if type(x) not in _namespaces:
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError("masked arrays are not supported: pass `x.filled(value)` or `x.data`")
        if not array_api_compat.is_array_api_obj(x):
            raise TypeError(f"expected an array, not {type(x).__name__}: pass `numpy.asarray(x)` or the like")
        _namespaces[type(x)] = array_api_compat.array_namespace(x)
    return _namespaces[type(x)]


def common_namespace(*arrays: Array) -> Namespace:
    """The namespace of dense `arrays`, which must be of one framework and on one device."""
    places = [(namespace_of(x), array_api_compat.device(x)) for x in arrays]
    for place in places:
        if place != places[0]:
            first, other = (
                f"{xp.__name__.rpartition('compat.')[2]} on {on}" for xp, on in (places[0], place)
            )
            error = ValueError if place[0] is places[0][0] else TypeError
            raise error(f"operands are in different places, {first} and {other}: move one with `to_device`")
    return places[0][0]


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


def dtype_named(name: str, xp: Namespace) -> DType:
    """The inverse of `dtype_name`."""
    if array_api_compat.is_numpy_namespace(xp):
        return np.dtype(importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)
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
    return xp.reshape(
        flat, (*x.shape[:-1], x.shape[-1] * itemsize(dtype_name(x.dtype, xp)) // itemsize(name))
    )


def itemsize(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip("abcdefghijklmnopqrstuvwxyz")) // 8


def normalize_axis(axis: int, ndim: int) -> int:
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim)
    return axis % ndim


def along(axis: int, key: object) -> tuple[Any, ...]:
    """An index that applies `key` to one axis."""
    if axis < 0:
        return (..., key, *[slice(None)] * (-1 - axis))
    return (*[slice(None)] * axis, key, ...)


def constant(values: Any, *, like: Array) -> Array:
    """Host `values` beside the array `like`."""
    return namespace_of(like).asarray(values, device=array_api_compat.device(like))


def gather(x: Array, indices: Array, axis: int) -> Array:
    """`take` with indices of any shape, which may be negative."""
    xp = namespace_of(x)
    flat = xp.reshape(indices, (-1,))
    if xp.isdtype(flat.dtype, "signed integer"):
        flat = xp.astype(flat, xp.result_type(flat.dtype, xp.int32), copy=False)
        flat = xp.where(flat < 0, flat + x.shape[axis], flat)
    return xp.reshape(xp.take(x, flat, axis=axis), (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def look_up(table: np.ndarray, indices: Array) -> Array:
    """`table[indices]` for a table on the host and indices that are not negative."""
    xp = namespace_of(indices)
    return xp.reshape(xp.take(constant(table, like=indices), xp.reshape(indices, (-1,))), indices.shape)


def pad(x: Array, size: int, *, axis: int, zeros: bool = False) -> Array:
    """`x`, grown to `size` along `axis` with copies of its last entry, or with zeros."""
    xp, shape = namespace_of(x), list(x.shape)
    shape[axis] = size - shape[axis]
    if shape[axis] == 0:
        return x
    edge = x[along(axis, slice(-1, None))]
    return xp.concat([x, xp.broadcast_to(xp.zeros_like(edge) if zeros else edge, tuple(shape))], axis=axis)


def check_indices(indices: Array | int, size: int) -> None:
    """Raise IndexError unless all of `indices` select from an axis of `size`."""
    extremes = [indices]
    if not is_number(indices):
        xp, array = namespace_of(indices), indices
        unread = array_api_compat.is_lazy_array(array) or 0 in getattr(array, "shape", ())
        extremes = [] if unread else [xp.min(array), xp.max(array)]
    for index in map(int, extremes):
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range for an axis of size {size}") from None
