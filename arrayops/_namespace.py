"""A library's Array API namespace, with our ops in it and with every function open to quantized arrays."""

from collections.abc import Callable, Mapping
from functools import cache, partial, wraps
from inspect import isfunction
from numbers import Integral
from operator import attrgetter
from types import ModuleType
from typing import Any

import arrayops as ao  # This module is part of the public API that it hands out.
from arrayops._arrays import FLOATS, Array, DType, Namespace, dtype_name, dtype_named
from arrayops._dispatch import Call
from arrayops._libraries import adapter_for, library_name, namespace_of
from arrayops._operands import beside, borrowed, holder
from arrayops._ops.decoding import dequantize
from arrayops._ops.shifting import copied
from arrayops._quantized import QuantizedArray

_EXTENSIONS = ("linalg", "fft")
_TAKE_NO_ARRAY = ("arange", "empty", "eye", "full", "isdtype", "linspace", "ones", "zeros")
_MAY_HOLD_QUANTIZED = frozenset({QuantizedArray, list, tuple})

_by_type: dict[type, Namespace] = {}


def array_namespace(*arrays: Array | complex | None) -> Namespace:
    """The Array API namespace of dense and quantized `arrays`, with the functions of arrayops in it.

    Ours take the place of the library's of the same name. Every other function takes a quantized array too,
    and decodes it, except that `asarray`, `astype` to a float and `matrix_transpose` keep it quantized.
    Python's numbers and None are passed over.

    Example:
        >>> xp = ao.array_namespace(x, q)
        >>> xp.argmax(xp.softmax(xp.matmul(x, q.mT)), axis=-1)
    """
    found = None
    for x in arrays:
        xp = _by_type.get(type(x._buffers[0] if type(x) is QuantizedArray else x))
        if xp is None or (found is not None and xp is not found):
            return _common(arrays)
        found = xp
    return found or _common(arrays)


def _common(operands: tuple[Any, ...]) -> Namespace:
    arrays = [x for x in operands if hasattr(x, "dtype") or not isinstance(x, int | float | complex | None)]
    if not arrays:
        raise TypeError("array_namespace needs at least one array")
    dense = list(map(holder, borrowed(*arrays)))
    _by_type.update({type(x): _extended(namespace_of(x)) for x in dense})
    xp, *others = dict.fromkeys(map(namespace_of, dense))
    if others:
        names = " and ".join(map(library_name, (xp, *others)))
        raise TypeError(f"the arrays are of different frameworks, {names}: move them with `to_device`")
    return _extended(xp)


@cache
def _extended(xp: Namespace) -> Namespace:
    ours = {name: getattr(ao, name) for name in ao.__all__}
    if adapter_for(xp).chunks:
        shared = [name for name in ours if isfunction(ours[name]) and hasattr(xp, name)]
        ours |= {name: _for_any_shape(ours[name], getattr(xp, name)) for name in shared}
    return _module(f"arrayops[{library_name(xp)}]", xp, xp, ours)


def _module(name: str, source: Any, xp: Namespace, ours: Mapping[str, Any]) -> ModuleType:
    """Members are found when they are first used, since some libraries import theirs only then."""
    module = ModuleType(name, f"{source.__name__}, for dense and quantized arrays.")

    def find(member: str) -> Any:
        if member == "__all__":
            return sorted({*ours, *(getattr(source, "__all__", None) or members())})
        if member.startswith("_") and not member.startswith("__array_"):
            raise AttributeError(f"module {name!r} has no attribute {member!r}")
        value = getattr(source, member)
        if member in _EXTENSIONS and isinstance(value, ModuleType):
            shared = {"matmul": ours["matmul"]} if member == "linalg" else {}
            value = _module(f"{name}.{member}", value, xp, shared)
        elif member in _SPECIAL or (
            callable(value) and not isinstance(value, type) and member not in _TAKE_NO_ARRAY
        ):
            value = _opened(value, _SPECIAL.get(member, _decoding), xp)
        setattr(module, member, value)
        return value

    def members() -> list[str]:
        return sorted({*ours, *(member for member in dir(source) if not member.startswith("_"))})

    vars(module).update(ours, __getattr__=find, __dir__=members, __wrapped__=source)
    return module


def _opened(function: Call, handle: Call, xp: Namespace) -> Call:
    """`function`, but a call with a quantized array goes to `handle(xp, function, *args, **options)`."""

    @wraps(function, updated=())
    def call(*args: Any, **options: Any) -> Any:
        for x in (*args, *options.values()) if options else args:
            if type(x) in _MAY_HOLD_QUANTIZED and (
                type(x) is QuantizedArray or QuantizedArray in map(type, x)
            ):
                with beside(*args):
                    return handle(xp, function, *args, **options)
        return function(*args, **options) if options else function(*args)

    return call


def _for_any_shape(ours: Call, theirs: Call) -> Call:
    """A lazy array may not know its shape, which our plans need and the library's own function does not."""

    @wraps(ours)
    def call(*args: Any, **options: Any) -> Any:
        arrays = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else (arg,))]
        known = all(isinstance(n, Integral) for x in arrays for n in getattr(x, "shape", ()))
        return (ours if known else theirs)(*args, **options)

    return call


def _replacing(
    replace: Callable[[QuantizedArray], Any], xp: Namespace, function: Call, /, *args: Any, **options: Any
) -> Any:
    def swap(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(swap, x))
        return replace(x) if isinstance(x, QuantizedArray) else x

    return function(*map(swap, args), **{name: swap(x) for name, x in options.items()})


def _decoding(xp: Namespace, function: Call, /, *args: Any, **options: Any) -> Any:
    """A weight on the host first joins the arrays that it may meet."""
    operands = borrowed(*args, *options.values())
    named = dict(zip(options, operands[len(args) :], strict=True))
    return _replacing(dequantize, xp, function, *operands[: len(args)], **named)


def _like(name: str, xp: Namespace, _: Call, q: QuantizedArray, /, *args: Any, **options: Any) -> Array:
    """`zeros_like` and its kin need no values. A weight on the host has no device of another library's."""
    own = {"dtype": dtype_named(q._dtype, xp), "device": q.device if namespace_of(*q.buffers) is xp else None}
    given = {key: value for key, value in options.items() if value is not None}
    return getattr(xp, name)(q.shape, *args, **own | given)


def _transposed(xp: Namespace, _: Call, q: QuantizedArray, /) -> QuantizedArray:
    return q.mT


def _astype(
    xp: Namespace,
    function: Call,
    q: QuantizedArray,
    dtype: DType,
    /,
    *,
    copy: bool = True,
    device: Any = None,
) -> Array:
    if (name := dtype_name(dtype, xp)) not in FLOATS:
        return function(dequantize(q), dtype, device=device)
    moved = q if device is None else q.to_device(device)
    if name != q._dtype:
        return copied(moved)._with(dtype=name)
    return copied(moved) if copy else moved


def _asarray(
    xp: Namespace,
    function: Call,
    q: Any,
    /,
    *,
    dtype: DType = None,
    device: Any = None,
    copy: bool | None = None,
) -> Array:
    if not isinstance(q, QuantizedArray):
        return _decoding(xp, function, q, dtype=dtype, device=device, copy=copy)
    name, foreign = q._dtype if dtype is None else dtype_name(dtype, xp), namespace_of(*q.buffers) is not xp
    if copy is False and (name != q._dtype or foreign or device not in (None, q.device)):
        raise ValueError("a quantized array cannot change its dtype or its place without a copy")
    moved = ao.to_device(q, device, xp=xp) if foreign else q
    return _astype(
        xp, xp.astype, moved, moved.dtype if dtype is None else dtype, copy=bool(copy), device=device
    )


_SPECIAL: dict[str, Call] = {
    "asarray": _asarray,
    "astype": _astype,
    "matrix_transpose": _transposed,
    **{f"{name}_like": partial(_like, name) for name in ("empty", "full", "ones", "zeros")},
    **dict.fromkeys(("can_cast", "finfo", "iinfo", "result_type"), partial(_replacing, attrgetter("dtype"))),
}
