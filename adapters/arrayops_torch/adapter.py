"""What the core needs to know about tensors. It uses their methods, and so never imports PyTorch."""

from collections.abc import Sequence
from importlib import import_module
from numbers import Real
from typing import Any

import array_api_compat
import numpy as np

from arrayops.extend import Adapter, Array, numpy_dtype

_ALL = slice(None)


class TorchAdapter(Adapter[None]):
    def repairs(self) -> dict[str, Any]:
        return {"asarray": _asarray, "take_along_axis": _take_along_axis}

    def index(self, x: Array, key: Any) -> Array:
        runs, axes, rest = _forwards(x, key)
        return x[runs].flip(axes)[rest] if axes else x[key]

    def write(self, target: Array, key: Any, values: Any) -> Array:
        if isinstance(values, Real):
            if target.is_floating_point():  # PyTorch refuses a number that would round to infinity.
                values = array_api_compat.array_namespace(target).asarray(np.float64(values)).to(target.dtype)
        elif values.untyped_storage().data_ptr() == target.untyped_storage().data_ptr():
            values = values.clone()
        runs, axes, rest = _forwards(target, key)
        if axes:
            target[runs] = self.write(target[runs].flip(axes), rest, values).flip(axes)
        else:
            target[key] = values
        return target

    def known(self, x: Array, *, wait: bool = False) -> Array | None:
        return None if x.is_meta else x

    def devices(self) -> Sequence[str]:
        return ["any device, with PyTorch's own ops"]

    def constant(self, values: Any, xp: Any, like: Array) -> Array:
        return self.put(np.array(values), xp, like.device)

    def owns(self, device: Any) -> bool:
        return (type(device).__module__, type(device).__name__) == ("torch", "device")

    def to_host(self, x: Array) -> np.ndarray:
        xp = array_api_compat.array_namespace(x)
        narrow = x.dtype == xp.bfloat16
        host: np.ndarray = (x.detach().view(xp.int16) if narrow else x).numpy(force=True)
        return host.view(numpy_dtype("bfloat16")) if narrow else host

    def put(self, x: Array, xp: Any, device: Any) -> Array:
        if isinstance(x, np.ndarray):
            odd = any(stride < 0 or stride % x.itemsize for stride in x.strides)
            if odd or not (x.flags.writeable and x.flags.aligned and x.dtype.isnative):
                x = x.astype(x.dtype.newbyteorder("="), order="C")
            narrow, xp = x.dtype.name == "bfloat16", _namespace()  # The caller may have named only a device.
            x = xp.asarray(x.view(np.int16)).view(xp.bfloat16) if narrow else xp.asarray(x)
        return x if device is None else x.to(device)


def _namespace() -> Any:
    return import_module("array_api_compat.torch")


def _asarray(x: Any, /, **options: Any) -> Array:
    """A tensor stays in its graph of gradients, of which PyTorch warns unless it is asked to."""
    tracked = {"requires_grad": True} if getattr(x, "requires_grad", False) else {}
    return _namespace().asarray(x, **tracked | options)


def _take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    return array_api_compat.array_namespace(x).take_along_axis(x, indices.long(), axis=axis)


def _forwards(x: Array, key: Any) -> tuple[tuple[slice, ...], list[int], tuple[Any, ...]]:
    """PyTorch has no negative steps. `x[key]` is `x[runs].flip(axes)[rest]`."""
    rest, runs, axes = list(key if isinstance(key, tuple) else (key,)), [_ALL] * x.ndim, []
    places = [i for i, entry in enumerate(rest) if entry is not None]
    ellipsis = next((i for i in places if rest[i] is ...), len(rest))
    for position, i in enumerate(places):
        if isinstance(rest[i], slice) and (rest[i].step or 1) < 0:
            axis = position if i < ellipsis else x.ndim - len(places) + position
            entries = range(x.shape[axis])[rest[i]][::-1] or range(0)
            runs[axis], rest[i] = slice(entries.start, entries.stop, entries.step), _ALL
            axes.append(axis)
    return tuple(runs), axes, tuple(rest)
