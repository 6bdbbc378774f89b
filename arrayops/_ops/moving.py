"""Moving arrays between devices and frameworks."""

from typing import Any

import numpy as np
from array_api_compat import device as device_of

from arrayops._adapters import Array, Namespace
from arrayops._libraries import (
    adapter_for,
    adapter_of,
    adapters_in_use,
    library_name,
    namespace_of,
    unwrapped,
)
from arrayops._operands import beside, namespace_for
from arrayops._quantized import QuantizedArray


def to_device(x: Array, device: Any = None, /, *, xp: Namespace = None, layout: str | None = None) -> Array:
    """`x` on `device`, as an array of the namespace `xp`. A quantized array stays quantized.

    Without `xp`, the framework is the device's if its type tells, and otherwise stays. A JAX `Sharding`
    applies to the axes that `x` shows. The result may share memory with `x`. `layout` is one of
    `layouts(x.format)`, for a quantized array.

    Example:
        >>> on_jax = ao.to_device(q, xp=jax.numpy)
        >>> by_rows = ao.to_device(q, NamedSharding(mesh, P("model", None)))
        >>> back = ao.to_device(by_rows, xp=numpy)
    """
    source, xp = namespace_for(x), unwrapped(xp)
    if layout is not None and not isinstance(x, QuantizedArray):
        raise ValueError(f"only a quantized array has a layout, so it must be None, not {layout!r}")
    if layout is not None and layout != x._layout.name:
        raise ValueError(f"unknown layout {layout!r}; the layouts of {x.format} are {(x._layout.name,)}")
    owners = [] if xp or device is None else [known for known in adapters_in_use() if known.owns(device)]
    adapter = owners[0] if owners else adapter_for(xp or source)
    stays = library_name(xp) == library_name(source) if xp else adapter is adapter_for(source)

    def move(array: Array, device: Any) -> Array:
        if not stays:
            with beside(array):
                lent = adapter_of(array).export(array)
                shared = None if lent is None else adapter.borrow(lent)
            array = on_host(array) if shared is None else shared
        return adapter.put(array, xp or source, device)

    if isinstance(x, QuantizedArray):
        return x._with(list(map(move, x.buffers, adapter.buffer_devices(x, device))))
    return move(x, device)


def returned(result: Any, like: Array) -> Any:
    """A `result` from the host in the framework of `like`, and on its device unless that is several."""
    if isinstance(like, np.ndarray):
        return result
    place = adapter_of(like).place(like)
    placed = place is not None and not isinstance(place, frozenset)
    return to_device(result, device_of(like) if placed else None, xp=namespace_of(like))


def on_host(x: Array) -> np.ndarray:
    return np.asarray(x) if isinstance(x, np.ndarray | np.generic) else adapter_of(x).to_host(x)
