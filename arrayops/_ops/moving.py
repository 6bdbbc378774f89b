"""Moving arrays between devices and frameworks."""

from typing import Any

import numpy as np

from arrayops._adapters import Array, Namespace
from arrayops._libraries import adapter_for, adapter_of, adapters_in_use, library_name
from arrayops._quantized import QuantizedArray, namespace_for


def to_device(x: Array, device: Any = None, /, *, xp: Namespace = None) -> Array:
    """`x` on `device`, as an array of the namespace `xp`. A quantized array stays quantized.

    Without `xp`, the framework is the device's if its type tells, and otherwise stays. A JAX `Sharding`
    applies to the axes that `x` shows. The result may share memory with `x`.

    Example:
        >>> on_jax = ao.to_device(q, xp=jax.numpy)
        >>> by_rows = ao.to_device(q, NamedSharding(mesh, PartitionSpec("x", None)))
        >>> back = ao.to_device(by_rows, xp=numpy)
    """
    source = namespace_for(x)
    owners = [] if xp or device is None else [known for known in adapters_in_use() if known.owns(device)]
    adapter = owners[0] if owners else adapter_for(xp or source)
    stays = library_name(xp) == library_name(source) if xp else adapter is adapter_for(source)

    def move(array: Array, device: Any) -> Array:
        return adapter.put(array if stays else on_host(array), xp or source, device)

    if isinstance(x, QuantizedArray):
        return x._with(list(map(move, x.buffers, adapter.buffer_devices(x, device))))
    return move(x, device)


def on_host(x: Array) -> np.ndarray:
    return np.asarray(x) if isinstance(x, np.ndarray | np.generic) else adapter_of(x).to_host(x)
