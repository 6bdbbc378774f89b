"""From an array to its library's namespace and adapter."""

import importlib.util
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import array_api_compat
import numpy as np

from arrayops._adapters import Adapter, Array, Namespace

_PORTABLE: Adapter[Any] = Adapter()

_namespaces: dict[type, Namespace] = {}
_adapters: dict[type, Adapter[Any]] = {}


def namespace_of(x: Array, *_: Array) -> Namespace:
    """The namespace of dense arrays that are known to belong together."""
    if type(x) not in _namespaces:
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError("masked arrays are not supported: pass `x.filled(value)` or `x.data`")
        if not array_api_compat.is_array_api_obj(x):
            raise TypeError(f"expected an array, not {type(x).__name__}: pass `numpy.asarray(x)` or the like")
        _namespaces[type(x)] = array_api_compat.array_namespace(x)
    return _namespaces[type(x)]


def library_name(xp: Namespace) -> str:
    return str(getattr(xp, "__name__", "").removeprefix("array_api_compat.").partition(".")[0])


def adapter_of(x: Array) -> Adapter[Any]:
    """The adapter for the dense array `x`."""
    if type(x) not in _adapters:
        _adapters[type(x)] = adapter_for(namespace_of(x))
    return _adapters[type(x)]


def adapter_for(xp: Namespace) -> Adapter[Any]:
    point = _installed().get(library_name(xp))
    return point.load() if point else _PORTABLE


def adapters_in_use() -> list[Adapter[Any]]:
    return [point.load() for name, point in _installed().items() if name in sys.modules]


@cache
def _installed() -> dict[str, Any]:
    """The entry points, each of which is loaded as soon as its framework is.

    A framework may meet our array type before we meet its own, as when a NumPy weight is passed to `jax.jit`.
    """
    from importlib.metadata import entry_points  # Slow to import, and the first array is soon enough.

    points = {point.name: point for point in entry_points(group="arrayops.adapters")}
    for name, point in points.items():
        if name in sys.modules:
            point.load()
        else:
            sys.meta_path.insert(0, _AfterImport(point))
    return points


class _AfterImport:
    """A finder that loads an entry point once the module of its name has been imported."""

    def __init__(self, point: Any) -> None:
        self._point, self._asking = point, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != self._point.name or self._asking:
            return None
        self._asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._point)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's own loader until the module runs."""

    def __init__(self, loader: Any, point: Any) -> None:
        self._loader, self._point = loader, point

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        importlib.import_module(self._point.module)  # It may be the one that is importing the framework.
