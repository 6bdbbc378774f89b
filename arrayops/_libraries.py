"""From an array to its library's namespace and adapter."""

import sys
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import array_api_compat
import numpy as np

from arrayops._adapters import Adapter, Array, Namespace
from arrayops._importing import after_import

_PORTABLE: Adapter[Any] = Adapter()

_namespaces: dict[type, Namespace] = {}
_adapters: dict[type, Adapter[Any]] = {}


class Encoded:
    """The base of our own array type, which has a namespace and yet belongs to no library."""

    __slots__ = ()


def namespace_of(x: Array, *_: Array) -> Namespace:
    """The namespace of dense arrays that are known to belong together."""
    if type(x) not in _namespaces:
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError("masked arrays are not supported: pass `x.filled(value)` or `x.data`")
        if isinstance(x, Encoded):
            raise TypeError("expected a dense array, not a quantized one: `dequantize` it first")
        if not array_api_compat.is_array_api_obj(x):
            raise TypeError(f"expected an array, not {type(x).__name__}: pass `numpy.asarray(x)` or the like")
        _namespaces[type(x)] = _repaired(array_api_compat.array_namespace(x))
    return _namespaces[type(x)]


@cache
def _repaired(xp: Namespace) -> Namespace:
    if not (repairs := adapter_for(xp).repairs()):
        return xp
    module = ModuleType(xp.__name__)
    vars(module).update(vars(xp) | repairs, __getattr__=partial(getattr, xp))
    return module


def unwrapped(xp: Namespace) -> Namespace:
    """The library's own namespace, if `xp` is one that `array_namespace` gave."""
    return getattr(xp, "__wrapped__", xp)


def library_name(xp: Namespace) -> str:
    return str(getattr(unwrapped(xp), "__name__", "").removeprefix("array_api_compat.").partition(".")[0])


def adapter_of(x: Array) -> Adapter[Any]:
    """The adapter for the dense array `x`."""
    if type(x) not in _adapters:
        _adapters[type(x)] = adapter_for(namespace_of(x))
    return _adapters[type(x)]


def adapter_for(xp: Namespace) -> Adapter[Any]:
    point = installed_adapters().get(library_name(xp))
    return point.load() if point else _PORTABLE


def adapters_in_use() -> list[Adapter[Any]]:
    return [point.load() for name, point in installed_adapters().items() if sys.modules.get(name)]


@cache
def installed_adapters() -> dict[str, Any]:
    """The entry points, each of which is loaded as soon as its framework is.

    A framework may meet our array type before we meet its own, as when a NumPy weight is passed to `jax.jit`.
    """
    from importlib.metadata import entry_points  # Slow to import, and the first array is soon enough.

    points = {point.name: point for point in entry_points(group="arrayops.adapters")}
    for name, point in points.items():
        after_import(name, partial(import_module, point.module))
    return points
